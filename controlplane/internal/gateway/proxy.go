package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/relay"
)

// maxReroutes bounds how often one request follows a sandbox to a newer VM.
const maxReroutes = 8

// exchange is one admitted request on its way to a guest.
type exchange struct {
	*gateway
	to      target
	sandbox Sandbox
	route   Route
	wake    bool
	body    *relay.Body
	// commandLives says that a stream has broken although its sandbox has not stopped.
	commandLives bool
}

// run proxies the request. If the reply breaks off, and is not a stream that can end with the reason,
// it aborts the client's connection by panicking with http.ErrAbortHandler.
func (e *exchange) run(w http.ResponseWriter, r *http.Request) (err error) {
	caller := r.Context()
	ctx, cancel := context.WithCancel(caller)
	defer cancel()
	r, e.body = relay.TakeBody(w, r.WithContext(ctx))
	defer func() {
		if e.body.Close(); e.commandLives {
			resetConnection(w)
		}
	}()
	proxy := httputil.ReverseProxy{
		Rewrite:       e.rewrite,
		Transport:     e,
		FlushInterval: -1,
		BufferPool:    relay.Buffers{},
		ErrorLog:      e.proxyLog,
		ModifyResponse: func(res *http.Response) error {
			e.body.BeforeReply()
			confine(res.Header, e.to)
			if e.to.agent() {
				res.Header.Set("Access-Control-Allow-Origin", "*")
			}
			if e.isAgentStream(res) {
				res.Body = &wholeFrames{ReadCloser: res.Body, lastFrame: func() []byte { return e.lastFrame(caller) }}
				if e.route.Over != nil {
					cancelWhenOver(ctx, cancel, e.route.Over, false)
				}
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) {
			e.body.BeforeReply()
			err = cause
		},
	}
	proxy.ServeHTTP(w, r)
	return err
}

// rewrite removes what the guest must not see and what a client must not tell hostd.
func (e *exchange) rewrite(p *httputil.ProxyRequest) {
	h := p.Out.Header
	for name := range h {
		if strings.HasPrefix(name, "Warren-") && name != envd.HeaderOffset {
			delete(h, name)
		}
	}
	// A guest's own server may have keys of its own in this header.
	h[headerAPIKey] = slices.DeleteFunc(h[headerAPIKey], func(key string) bool {
		return e.to.agent() || strings.HasPrefix(key, "e2b_")
	})
	h.Del(headerTrafficToken)
	// This server answers the expectation when the body is first read.
	h.Del("Expect")
	h.Set(hostrpc.HeaderSandbox, e.to.sandbox)
	h.Set(hostrpc.HeaderPort, strconv.Itoa(e.to.port))

	if e.to.agent() {
		h.Del(headerAccessToken)
		if !e.to.owner {
			h.Del("Authorization") // selects a user, whom the signature has fixed
		}
		return
	}
	// The proxy drops parameters that Go cannot parse, but they are the guest's business.
	p.Out.URL.RawQuery = p.In.URL.RawQuery
	p.SetXForwarded()
	if slices.Contains(e.sandbox.HTTPSPorts, e.to.port) {
		h.Set(hostrpc.HeaderTLS, "1")
	}
	if e.sandbox.MaskHost != "" {
		p.Out.Host = strings.ReplaceAll(e.sandbox.MaskHost, "${PORT}", strconv.Itoa(e.to.port))
	}
}

// RoundTrip sends the request to hostd. It follows a sandbox that a pause or a rollback has just
// moved to another VM, which is safe because RefusalNoVM promises that no guest saw the request.
func (e *exchange) RoundTrip(r *http.Request) (*http.Response, error) {
	for range maxReroutes {
		res, err := e.send(r)
		if err != nil {
			return nil, err
		}
		why := res.Header.Get(hostrpc.HeaderRefusal)
		if why == "" {
			return res, nil
		}
		_ = res.Body.Close()
		if why == hostrpc.RefusalFrozen {
			return nil, errors.New("it is frozen until its host hears from the control plane")
		}
		again := RouteOptions{Wake: e.wake, Refused: e.route.Epoch}
		if why == hostrpc.RefusalUnconfirmed {
			again = RouteOptions{Wake: e.wake, Confirm: true}
		} else if why != hostrpc.RefusalNoVM {
			reply := refusal{Code: http.StatusBadGateway, Message: messagePortClosed, Sandbox: e.to.sandbox, Port: e.to.port}
			if why != hostrpc.RefusalPortClosed {
				reply.Message = cmp.Or(e.explainBreak(r.Context()), "The sandbox closed the connection without a reply")
			}
			return nil, reply
		}
		if e.route, err = e.directory.Route(r.Context(), e.to.sandbox, again); err != nil {
			return nil, err
		}
	}
	return nil, fmt.Errorf("its host refused the request %d times", maxReroutes)
}

func (e *exchange) send(r *http.Request) (res *http.Response, err error) {
	r = r.Clone(r.Context())
	r.URL.Scheme, r.URL.Host = "https", e.route.Address
	r.Header.Set(hostrpc.HeaderEpoch, strconv.FormatUint(e.route.Epoch, 10))
	if e.route.Unconfirmed {
		r.Header.Set(hostrpc.HeaderUnconfirmed, "1")
	}
	if e.route.AskFirst {
		relay.AskFirst(r)
	}
	if err := e.body.Attach(r); err != nil {
		return nil, err
	}
	if res, err = e.route.Transport.RoundTrip(r); err != nil {
		return nil, fmt.Errorf("call its host: %w", err)
	}
	return res, nil
}
