package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/relay"
)

// forwarder passes on the requests of one session. It follows no redirect: the guest gets it, and the
// connection that it then makes is judged like any other.
type forwarder struct {
	*session
	upstream *upstream
	scheme   string
}

// refusedMethods would open a tunnel to another name, or have the server repeat the request's headers.
var refusedMethods = []string{http.MethodConnect, http.MethodTrace, "TRACK"}

// methodHeaders are those by which some servers let a request change its method.
var methodHeaders = []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

// forwardingHeaders are the guest's own here, but httputil.ReverseProxy removes them.
var forwardingHeaders = []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"}

func hasRefusedMethod(r *http.Request) bool {
	methods := []string{r.Method}
	for _, header := range methodHeaders {
		methods = append(methods, r.Header[header]...)
	}
	return slices.ContainsFunc(methods, func(m string) bool { return slices.Contains(refusedMethods, strings.ToUpper(m)) })
}

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	g := f.guest
	defer g.requests.Add(-1)
	switch busy := g.requests.Add(1) > maxRequests; {
	case !busy && !g.requestPace.wait(r.Context(), maxRequestRate):
		panic(http.ErrAbortHandler)
	case busy:
		f.refuse(w, errTooManyRequests)
	case hostOf(r) != f.name:
		g.cfg.Log.Note(hostrpc.EgressLine{Protocol: f.protocol, Name: hostOf(r), Port: int(f.meant.Port()), Denied: true, Reason: errOtherHost.reason})
		http.Error(w, "Warren's egress proxy: "+errOtherHost.reason, errOtherHost.status)
	case hasRefusedMethod(r) || r.URL.Opaque != "": // an opaque target would be sent as it is, and could name another host
		f.refuse(w, errMethod)
	default:
		f.forward(w, r)
	}
}

// refuse logs an error and answers with it.
func (f *forwarder) refuse(w http.ResponseWriter, err error) {
	why := failureOf(err)
	f.noteFailure(why)
	text := why.reason
	if why == errSecret {
		text = err.Error() // it names the secret
	}
	http.Error(w, "Warren's egress proxy: "+text, why.status)
}

// setHeaders applies the header rules, and returns the values of the secrets that they used.
func (f *forwarder) setHeaders(ctx context.Context, h http.Header) (values []string, _ error) {
	forwarding := f.guest.rules.Load().Forwarding
	if f.scheme != "https" || forwarding == nil {
		return nil, nil
	}
	err := forwarding.SetHeaders(f.name, h, func(name string) (hostrpc.Secret, error) {
		secret, err := f.guest.cfg.Keys.secret(ctx, hostrpc.SecretRef{Team: forwarding.Team, Name: name})
		values = append(values, secret.Value)
		return secret, err
	})
	if err != nil && !errors.Is(err, errNotGiven) {
		err = fmt.Errorf("%w: %w", errSecret, err)
	}
	return values, err
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func (f *forwarder) forward(w http.ResponseWriter, r *http.Request) {
	r, body := relay.TakeBody(w, r)
	defer body.Close()
	if !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		r.Header.Del("Upgrade") // after h2c, say, the guest could name any host
	}
	reply, buffers := &maskingWriter{ResponseWriter: w}, &bodyBuffers{}
	defer reply.stop()
	(&httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery, p.Out.URL.User = f.scheme, f.name, p.In.URL.RawQuery, nil
			p.Out.Trailer = p.In.Trailer
			for _, header := range forwardingHeaders {
				if values, ok := p.In.Header[header]; ok {
					p.Out.Header[header] = values
				}
			}
		},
		Transport: roundTripper(func(out *http.Request) (*http.Response, error) {
			values, err := f.setHeaders(out.Context(), out.Header)
			if err != nil {
				return nil, err
			} else if hasRefusedMethod(out) { // by a header that a rule has set
				return nil, errMethod
			}
			if reply.hide(values) {
				out.Header.Set("Accept-Encoding", "identity")
			}
			if err := body.Attach(out); err != nil {
				return nil, err
			}
			return f.upstream.roundTrip(out)
		}),
		ModifyResponse: func(res *http.Response) error {
			if res.StatusCode != http.StatusSwitchingProtocols {
				body.BeforeReply()
			}
			if _, ok := res.Header["Content-Type"]; !ok {
				w.Header()["Content-Type"] = nil // or net/http would guess one
			}
			if len(res.Trailer) > 0 {
				res.Header.Del("Content-Length") // HTTP/1 has trailers only after chunks
			}
			reply.expect(res)
			buffers.length = res.ContentLength
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if r.Context().Err() != nil {
				panic(http.ErrAbortHandler)
			}
			body.BeforeReply()
			f.refuse(w, err)
		},
		FlushInterval: -1,
		BufferPool:    buffers,
		ErrorLog:      silent,
	}).ServeHTTP(reply, r)
	reply.finish()
}
