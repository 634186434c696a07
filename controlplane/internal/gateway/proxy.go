package gateway

import (
	"fmt"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/envd"
	"github.com/warren-vm/warren/internal/hostrpc"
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
	// body is nil if the request has none.
	body *replayBody
}

// run proxies the request. If the reply breaks off, it aborts the client's connection by panicking
// with http.ErrAbortHandler: SDKs take only that as a sign that the sandbox may have died.
func (e *exchange) run(w http.ResponseWriter, r *http.Request) (err error) {
	if r.ContentLength != 0 {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex() // HTTP/2 always is
		e.body = newReplayBody(r.Body)
		// The server reads on in an unfinished body before it closes the connection, even to abort.
		defer e.body.abandon(func() { _ = control.SetReadDeadline(time.Now()) })
		r = r.WithContext(r.Context())
		// The proxy would close the real body, which waits for a client that is still sending.
		r.Body = http.NoBody
	}
	// What is left of an unfinished body must not be read as the connection's next request.
	closeIfUnfinished := func() {
		if e.body != nil && r.ProtoMajor == 1 && !e.body.finished() {
			w.Header().Set("Connection", "close")
		}
	}
	proxy := httputil.ReverseProxy{
		Rewrite:       e.rewrite,
		Transport:     e,
		FlushInterval: -1,
		BufferPool:    copyBuffers{},
		ErrorLog:      e.proxyLog,
		ModifyResponse: func(res *http.Response) error {
			closeIfUnfinished()
			if e.to.agent() {
				res.Header.Set("Access-Control-Allow-Origin", "*")
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) {
			closeIfUnfinished()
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
		if why != hostrpc.RefusalNoVM {
			reply := refusal{Code: http.StatusBadGateway, Message: messagePortClosed, Sandbox: e.to.sandbox, Port: e.to.port}
			if why != hostrpc.RefusalPortClosed {
				reply.Message = "The sandbox closed the connection without a reply"
			}
			return nil, reply
		}
		refused := e.route.Epoch
		if e.route, err = e.directory.Route(r.Context(), e.to.sandbox, RouteOptions{Wake: e.wake, Refused: refused}); err != nil {
			return nil, err
		}
		if e.route.Epoch == refused {
			return nil, &NotRunningError{}
		}
	}
	return nil, fmt.Errorf("it moved to another VM %d times during the request", maxReroutes)
}

func (e *exchange) send(r *http.Request) (res *http.Response, err error) {
	r = r.Clone(r.Context())
	r.URL.Scheme, r.URL.Host = "https", e.route.Address
	r.Header.Set(hostrpc.HeaderEpoch, strconv.FormatUint(e.route.Epoch, 10))
	if e.body != nil {
		// With GetBody the transport can retry when a pooled connection turns out to be closed.
		r.GetBody = e.body.open
		if r.Body, err = e.body.open(); err != nil {
			return nil, err
		}
	}
	if res, err = e.route.Transport.RoundTrip(r); err != nil {
		return nil, fmt.Errorf("call its host: %w", err)
	}
	return res, nil
}

// copyBuffers spares each request the allocation of a buffer.
type copyBuffers struct{}

type copyBuffer = [32 << 10]byte

var copyBufferPool = sync.Pool{New: func() any { return new(copyBuffer) }}

func (copyBuffers) Get() []byte  { return copyBufferPool.Get().(*copyBuffer)[:] }
func (copyBuffers) Put(b []byte) { copyBufferPool.Put((*copyBuffer)(b)) }
