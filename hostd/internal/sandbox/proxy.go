package sandbox

import (
	"context"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/relay"
)

// ServeHTTP passes a request with hostrpc's traffic headers to its guest.
func (m *Manager) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	epoch, badEpoch := strconv.ParseUint(r.Header.Get(hostrpc.HeaderEpoch), 10, 64)
	port, badPort := strconv.ParseUint(r.Header.Get(hostrpc.HeaderPort), 10, 16)
	if badEpoch != nil || badPort != nil || port == 0 {
		http.Error(w, "the request names no epoch or no port", http.StatusBadRequest)
		return
	}
	r, body := relay.TakeBody(w, r)
	defer body.Close()
	refuse := func(why string) {
		body.BeforeReply()
		w.Header().Set(hostrpc.HeaderRefusal, why)
		w.WriteHeader(http.StatusBadGateway)
	}
	in := m.find(hostrpc.VM{Sandbox: r.Header.Get(hostrpc.HeaderSandbox), Epoch: epoch})
	if in == nil {
		refuse(hostrpc.RefusalNoVM)
		return
	}
	if vm := in.running(); vm != nil && !in.lease.await(r.Context(), vm, thawWait) {
		refuse(hostrpc.RefusalFrozen)
		return
	}
	vm := in.enter(r.Context())
	defer in.leave()
	if vm == nil {
		refuse(hostrpc.RefusalNoVM)
		return
	}
	defer vm.Answered()
	relay.Accept(w, r)

	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	interrupted := make(chan struct{})
	stop := context.AfterFunc(vm.Life(), func() {
		defer close(interrupted)
		cancel()
		body.Interrupt() // the transport waits for its read of the body
	})
	defer func() {
		if !stop() {
			<-interrupted
		}
	}()
	target, _ := url.Parse(microvm.URL(int(port)))
	if r.Header.Get(hostrpc.HeaderTLS) != "" {
		target.Scheme = "https"
	}
	proxy := httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			rewrite(p, target)
			_ = body.Attach(p.Out) // only a second attempt can fail
		},
		Transport:     vm.Transport(),
		FlushInterval: -1,
		BufferPool:    relay.Buffers{},
		ErrorLog:      quiet,
		ModifyResponse: func(res *http.Response) error {
			body.BeforeReply()
			res.Header.Del(hostrpc.HeaderRefusal)
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if errors.Is(err, microvm.ErrPortClosed) {
				refuse(hostrpc.RefusalPortClosed)
			} else {
				refuse(hostrpc.RefusalBroken)
			}
		},
	}
	proxy.ServeHTTP(w, r.WithContext(ctx))
}

// rewrite leaves the request as the gateway sent it, less what is meant for hostd or the agent.
func rewrite(p *httputil.ProxyRequest, target *url.URL) {
	p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery = target.Scheme, target.Host, p.In.URL.RawQuery
	for name, values := range p.In.Header {
		if name == "Forwarded" || strings.HasPrefix(name, "X-Forwarded-") {
			p.Out.Header[name] = values
		}
	}
	for _, name := range []string{hostrpc.HeaderSandbox, hostrpc.HeaderEpoch, hostrpc.HeaderPort, hostrpc.HeaderTLS, agentapi.ControlHeader} {
		p.Out.Header.Del(name)
	}
}

// quiet drops the proxy's complaints about broken streams, which a guest can cause at will.
var quiet = log.New(io.Discard, "", 0)
