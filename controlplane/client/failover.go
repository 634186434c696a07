package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/internal/await"
)

// Values of [Error.ErrorCode] that an election can cause.
const (
	// CodeNoLeader comes with status 503. Nothing was done, and another node may do better.
	CodeNoLeader = "no_leader"
	// CodeUnknownOutcome comes with status 500. The call may or may not take effect.
	CodeUnknownOutcome = "unknown_outcome"
)

const (
	// connectTimeout is how long an endpoint gets to accept a connection, if there are others to try.
	connectTimeout = 3 * time.Second
	// electionWait is how long a call goes round the endpoints while they have no leader.
	electionWait = 10 * time.Second
	roundRest    = 250 * time.Millisecond
)

func parseEndpoints(list string) (endpoints []string, _ error) {
	for endpoint := range strings.SplitSeq(list, ",") {
		endpoint = strings.TrimSpace(endpoint)
		u, err := url.Parse(endpoint)
		if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" || u.RawQuery != "" || u.Fragment != "" {
			return nil, fmt.Errorf("the endpoint %q is not an address such as http://127.0.0.1:8000", endpoint)
		}
		endpoints = append(endpoints, strings.TrimRight(endpoint, "/"))
	}
	return endpoints, nil
}

// endpoint returns the one that calls go to first. It stays until it fails.
func (c *Client) endpoint() string { return c.endpoints[c.current.Load()] }

// open returns the reply of the first endpoint that serves the request. A request goes to another
// only if the first did nothing, or if it is harmless for both to serve it. body, which may be nil,
// is called for each try, and returns nil if the body cannot be sent again.
func (c *Client) open(ctx context.Context, method string, r route, contentType string, body func() io.Reader) (*http.Response, error) {
	repeatable := method == http.MethodGet || r.idempotencyKey != ""
	count, giveUp := int32(len(c.endpoints)), time.Now().Add(electionWait)
	var failure error
	var electing, unknown bool
	for try, first := int32(0), c.current.Load(); ; try++ {
		if try > 0 && try%count == 0 {
			if !electing || count == 1 && !r.awaitLeader || time.Now().After(giveUp) {
				return nil, failure
			}
			if electing = false; !await.Sleep(ctx, roundRest) {
				return nil, fmt.Errorf("%w while waiting for a leader: %w", ctx.Err(), failure)
			}
		}
		var content io.Reader
		if body != nil {
			if content = body(); content == nil {
				return nil, failure
			}
		}
		index := (first + try) % count
		res, sent, err := c.try(ctx, method, c.endpoints[index], r, contentType, content)
		if err == nil {
			c.current.Store(index)
			return res, nil
		}
		if !errors.Is(ctx.Err(), context.Canceled) {
			c.current.CompareAndSwap(index, (index+1)%count)
		}
		// What says most is kept: that the call may have taken effect, and then that a node answered.
		refusal, answered := errors.AsType[*Error](err)
		if electing = electing || answered; !unknown && (answered || !electing || sent) {
			failure = err
		}
		if sent && (!answered || refusal.ErrorCode == CodeUnknownOutcome) {
			if !repeatable {
				return nil, err
			}
			unknown = method != http.MethodGet
		}
		if ctx.Err() != nil {
			return nil, err
		}
	}
}

// try sends a request to one endpoint. The error is an *Error only for the codes of an election.
// Unless sent is set, the endpoint has not seen the request.
func (c *Client) try(ctx context.Context, method, endpoint string, r route, contentType string, body io.Reader) (_ *http.Response, sent bool, _ error) {
	target := endpoint + r.path
	if len(r.query) > 0 {
		target += "?" + r.query.Encode()
	}
	// A RoundTripper that reports nothing to the trace may have sent anything.
	var traced, connected atomic.Bool
	ctx, cancel := context.WithCancelCause(ctx)
	if len(c.endpoints) > 1 {
		defer time.AfterFunc(connectTimeout, func() {
			if traced.Load() && !connected.Load() {
				cancel(fmt.Errorf("no connection within %v", connectTimeout))
			}
		}).Stop()
	}
	trace := &httptrace.ClientTrace{GetConn: func(string) { traced.Store(true) }, GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }}
	req, err := http.NewRequestWithContext(httptrace.WithClientTrace(ctx, trace), method, target, body)
	if err != nil {
		cancel(nil)
		return nil, false, fmt.Errorf("%s %s: %w", method, r.path, err)
	}
	req.Header.Set("X-API-Key", c.cfg.APIKey)
	req.Header.Set("User-Agent", c.cfg.UserAgent)
	if contentType != "" {
		req.Header.Set("Content-Type", contentType)
	}
	if r.idempotencyKey != "" {
		req.Header.Set("Idempotency-Key", r.idempotencyKey)
	}
	res, err := c.cfg.HTTPClient.Do(req)
	if err != nil {
		cancel(nil)
		return nil, connected.Load() || !traced.Load(), err
	}
	reply := &replyBody{Reader: res.Body, source: res.Body, cancel: cancel}
	if res.Body = reply; res.StatusCode >= http.StatusInternalServerError {
		text, _ := io.ReadAll(io.LimitReader(reply, maxReplyBytes)) // a cut reply is reported by its status
		if e := decodeError(res.StatusCode, text); e.ErrorCode == CodeNoLeader || e.ErrorCode == CodeUnknownOutcome {
			_ = reply.Close()
			return nil, true, e
		}
		reply.Reader = strings.NewReader(string(text))
	}
	return res, true, nil
}

// replyBody ends a request's context when it is closed.
type replyBody struct {
	io.Reader
	source io.Closer
	cancel context.CancelCauseFunc
}

func (b *replyBody) Close() error {
	defer b.cancel(nil)
	return b.source.Close()
}

// stream makes a call whose request or reply is not JSON. The caller closes the reply's body.
func (c *Client) stream(ctx context.Context, method string, r route, body io.Reader) (*http.Response, error) {
	if r.err != nil {
		return nil, r.err
	}
	var open func() io.Reader
	if body != nil {
		var last *onceReader
		open = func() io.Reader {
			if last != nil && !last.state.CompareAndSwap(untouched, withdrawn) {
				return nil
			}
			last = &onceReader{source: body}
			return last
		}
	}
	res, err := c.open(ctx, method, r, "", open)
	if err != nil || res.StatusCode/100 == 2 {
		return res, err
	}
	defer res.Body.Close()
	reply, _ := io.ReadAll(io.LimitReader(res.Body, maxReplyBytes)) // a cut reply is reported by its status
	return nil, decodeError(res.StatusCode, reply)
}

// The states of a onceReader.
const (
	untouched int32 = iota
	touched
	withdrawn
)

// onceReader lends a stream to one try, and can take it back if that has read nothing.
type onceReader struct {
	source io.Reader
	state  atomic.Int32
}

func (r *onceReader) Read(p []byte) (int, error) {
	if r.state.CompareAndSwap(untouched, touched); r.state.Load() == withdrawn {
		return 0, io.ErrClosedPipe
	}
	return r.source.Read(p)
}
