package controlplane

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"strings"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/relay"
	"github.com/warren-vm/warren/internal/trace"
)

// Headers of a request that a node sends to the leader. They count only with a node's certificate.
const (
	// headerCaller says whose request it is: callerUser, callerStranger, callerNode or a host's ID.
	headerCaller = "Warren-Caller"
	// headerCallerAddress is where the request came from.
	headerCallerAddress = "Warren-Caller-Address"

	callerUser     = "user"
	callerStranger = "stranger"
	callerNode     = "node"
)

const (
	// forwardRetryDelay spaces the tries to reach a leader that is dead, and not yet replaced.
	forwardRetryDelay = 100 * time.Millisecond
	// deposedGrace is how long a leader that has been replaced gets to send its last replies.
	deposedGrace = 500 * time.Millisecond
)

// anywhere lets this node serve the whole API, whichever node leads.
func (n *node) anywhere(api http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := n.atLeader(w, r, callerUser, api); err != nil {
			failForwarding(w, err)
		}
	})
}

// errNoLeader tells a user that nothing was done. Once a leader has begun with a request, it is too
// late to say that.
var errNoLeader = &client.Error{Code: http.StatusServiceUnavailable, ErrorCode: client.CodeNoLeader, Message: consensus.ErrNotLeader.Error()}

func failForwarding(w http.ResponseWriter, err error) {
	e := errNoLeader
	if !errors.Is(err, consensus.ErrNotLeader) {
		e = &client.Error{Code: http.StatusInternalServerError, ErrorCode: client.CodeUnknownOutcome, Message: err.Error()}
		w.Header().Set("Should-Retry", "false")
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(e.Code)
	_ = json.NewEncoder(w).Encode(e) // fails only if the caller has gone
}

// atLeader has the request served by h on the leader. That has confirmed its leadership since the
// request came, so whatever h reads is linearizable. After an error nothing has been written, and
// after consensus.ErrNotLeader nothing has been done.
func (n *node) atLeader(w http.ResponseWriter, r *http.Request, caller string, h http.Handler) error {
	deadline, traced := time.Now().Add(electionWait), trace.Start(r.Context())
	l, _, err := n.findLeader(r.Context(), deadline)
	if err != nil {
		return err
	}
	if l != nil {
		trace.Mark(traced, "confirm")
		h.ServeHTTP(w, r.WithContext(traced))
		return nil
	}
	r, body := relay.TakeBody(w, r)
	defer body.Close()
	proxy := httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.RawQuery = p.In.URL.RawQuery
			p.Out.Header.Del("Expect") // this server answers it when the body is first read
			p.Out.Header.Set(headerCallerAddress, r.RemoteAddr)
			passCertificate(p.Out)
			if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
				p.Out.Header.Set("X-Forwarded-Proto", "https")
			}
			_ = body.Attach(p.Out) // only a second attempt can fail
		},
		Transport:  toLeader{n, caller, deadline},
		BufferPool: relay.Buffers{},
		ErrorLog:   slog.NewLogLogger(n.cfg.Logger.Handler(), slog.LevelDebug),
		ModifyResponse: func(*http.Response) error {
			body.BeforeReply()
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) {
			body.BeforeReply()
			err = cause
		},
	}
	proxy.ServeHTTP(w, r)
	return err
}

// asLeader is the other end of atLeader. It never passes a request on, so none can go round.
func (n *node) asLeader(w http.ResponseWriter, r *http.Request, h http.Handler) {
	traced := trace.Start(r.Context())
	if l, _, _ := n.findLeader(r.Context(), time.Now().Add(electionWait)); l == nil || n.stopping.Load() && r.Header.Get(headerCaller) == callerUser {
		w.WriteHeader(http.StatusMisdirectedRequest)
		return
	}
	trace.Mark(traced, "confirm")
	relay.Accept(w, r)
	r = r.WithContext(traced)
	r.TLS, r.RemoteAddr = nil, r.Header.Get(headerCallerAddress)
	h.ServeHTTP(w, r)
}

// askLeader calls one of the methods that nodes serve to each other. If this node leads, it calls
// serve instead, which is the method's handler.
func askLeader[Req, Resp any](ctx context.Context, n *node, m rpc.Method[Req, Resp], serve func(context.Context, *leader.Leader, Req) (Resp, error), req Req) (resp Resp, err error) {
	deadline := time.Now().Add(electionWait)
	l, _, err := n.findLeader(ctx, deadline)
	switch {
	case err != nil:
		return resp, err
	case l != nil:
		return serve(ctx, l, req)
	}
	return m.Call(ctx, rpc.Client{HTTP: &http.Client{Transport: toLeader{n, callerNode, deadline}}, Base: "https://leader"}, req)
}

// toLeader sends a request to whichever node leads, and follows an election until the deadline.
type toLeader struct {
	*node
	caller   string
	deadline time.Time
}

// repeatable reports whether it is harmless if two leaders both serve the request.
func (t toLeader) repeatable(r *http.Request) bool {
	return t.caller == callerNode || r.Method == http.MethodGet || r.Method == http.MethodHead ||
		r.Method == http.MethodPost && strings.HasSuffix(r.URL.Path, "/sandboxes") && r.Header.Get("Idempotency-Key") != ""
}

func (t toLeader) RoundTrip(r *http.Request) (*http.Response, error) {
	// failure is what the caller hears if no later try succeeds.
	failure := consensus.ErrNotLeader
	relay.AskFirst(r)
	for body, extended := r.Body, false; ; {
		_, led, err := t.findLeader(r.Context(), t.deadline)
		if err != nil {
			return nil, failure
		}
		res, sent, err := t.send(r, body, led)
		switch {
		case err == nil && res.StatusCode != http.StatusMisdirectedRequest:
			return res, nil
		case err == nil:
			_ = res.Body.Close()
		case sent:
			if r.Method != http.MethodGet && r.Method != http.MethodHead {
				failure = fmt.Errorf("%w: the leader at %s did not answer: %w", consensus.ErrUnknownOutcome, led.Address, err)
			}
			if !t.repeatable(r) {
				return nil, failure
			}
			// A long poll may have used up its wait long before the election.
			if !extended {
				t.deadline, extended = time.Now().Add(electionWait), true
			}
		}
		if r.GetBody != nil {
			if body, err = r.GetBody(); err != nil {
				return nil, failure
			}
		}
		select {
		case <-led.Changed:
		case <-time.After(forwardRetryDelay):
		}
		if r.Context().Err() != nil || time.Now().After(t.deadline) {
			return nil, failure
		}
	}
}

// send makes one try. It gives up on a leader that has been replaced, which may never answer.
func (t toLeader) send(r *http.Request, body io.ReadCloser, led consensus.Leadership) (_ *http.Response, sent bool, _ error) {
	ctx, cancel := context.WithCancelCause(r.Context())
	var wrote atomic.Bool
	r = r.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteHeaders: func() { wrote.Store(true) }}))
	r.Body, r.URL.Scheme, r.URL.Host = body, "https", led.Address
	r.Header.Set(headerCaller, t.caller)
	go func() {
		if t.awaitDeposal(ctx, led) {
			cancel(errors.New("it is no longer the leader"))
		}
	}()
	res, err := t.peers.RoundTrip(r)
	if err != nil {
		cancel(nil)
		return nil, wrote.Load(), err
	}
	res.Body = cancelOnClose{res.Body, cancel}
	return res, true, nil
}

// awaitDeposal returns true once another node leads or none has for long, and false when ctx ends.
func (n *node) awaitDeposal(ctx context.Context, was consensus.Leadership) bool {
	for led := was; ; led = n.raft.Leader() {
		var deposed <-chan time.Time
		if led.ID == "" {
			deposed = time.After(electionWait)
		} else if led.ID != was.ID {
			deposed = time.After(deposedGrace)
		}
		select {
		case <-led.Changed:
		case <-deposed:
			return true
		case <-ctx.Done():
			return false
		}
	}
}

type cancelOnClose struct {
	io.ReadCloser
	cancel context.CancelCauseFunc
}

func (c cancelOnClose) Close() error {
	defer c.cancel(nil)
	return c.ReadCloser.Close()
}
