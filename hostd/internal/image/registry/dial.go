package registry

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"syscall"
	"time"
)

const (
	dialTimeout = 10 * time.Second
	// stallTimeout ends a request that has received nothing for this long.
	stallTimeout = time.Minute
	// maxHandshakeBytes bounds the replies that the library reads: challenges, tokens and errors.
	maxHandshakeBytes = 1 << 20
)

// route is what a dial needs to know about its request. It travels in the request's context.
type route struct {
	target
	// proxy is the operator's, if the request goes through it.
	proxy *url.URL
}

type routeKey struct{}

func routeOf(ctx context.Context) route {
	r, _ := ctx.Value(routeKey{}).(route)
	return r
}

// dial checks each address after it is resolved, so that DNS cannot lead around the check.
func (r addressRules) dial(ctx context.Context, network, address string) (net.Conn, error) {
	to := routeOf(ctx)
	if to.proxy != nil {
		if err := r.checkBehindProxy(ctx, to.target); err != nil {
			return nil, err
		}
		r.trusted = true // what is dialled is the proxy
	}
	dialer := &net.Dialer{Timeout: dialTimeout, Control: func(_, address string, _ syscall.RawConn) error {
		resolved, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		return r.check(to.target, resolved.Addr())
	}}
	return dialer.DialContext(ctx, network, address)
}

// checkBehindProxy resolves and checks a name that the proxy will dial. The proxy may choose any of its addresses, so all
// must pass.
func (r addressRules) checkBehindProxy(ctx context.Context, t target) error {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if _, err := netip.ParseAddr(t.host); err != nil && (r.unscreened || r.allowsName(t)) {
		return nil
	}
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", t.host)
	if err != nil {
		const format = "the host cannot look up %.200s, and gives its proxy such a name only if warren-hostd's --allow-registry lists it"
		if lookup, ok := errors.AsType[*net.DNSError](err); ok && lookup.IsNotFound {
			return refuseAddress(format, t.host)
		}
		return refuse(ErrUnavailable, format, t.host)
	}
	for _, ip := range addresses {
		if err := r.check(t, ip); err != nil {
			return err
		}
	}
	return nil
}

// newTransport returns a transport for guard. Its connections are reused, so it has one set of rules.
func newTransport(rules addressRules) *http.Transport {
	return &http.Transport{
		Proxy:       func(req *http.Request) (*url.URL, error) { return routeOf(req.Context()).proxy, nil },
		DialContext: rules.dial, TLSHandshakeTimeout: dialTimeout,
		DisableCompression: true, MaxIdleConns: 64, MaxIdleConnsPerHost: parallelChecks, IdleConnTimeout: 30 * time.Second,
		MaxResponseHeaderBytes: 256 << 10,
	}
}

// guard sees every request for an endpoint, redirects and token requests included.
type guard struct {
	client   *Client
	endpoint endpoint
}

var errStalled = errors.New("it sent nothing for " + stallTimeout.String())

// transportFor returns the transport whose rules apply to the URL, or refuses it.
func (g guard) transportFor(u *url.URL) (*http.Transport, error) {
	own := u.Host == g.endpoint.host
	switch {
	case u.Scheme != "https" && !isLoopbackHost(u.Host) && (!g.endpoint.plain || !own):
		return nil, refuse(ErrAddress, "%.200s needs HTTPS, since it is not on loopback", u.Host)
	case own && g.endpoint.mirror:
		return g.client.trusted, nil
	case isLoopbackHost(g.endpoint.host):
		return g.client.local, nil
	case isLoopbackHost(u.Host):
		return nil, refuse(ErrAddress, "%.200s is on loopback, and the image's name does not say so", u.Host)
	}
	return g.client.remote, nil
}

func (g guard) RoundTrip(req *http.Request) (*http.Response, error) {
	next, err := g.transportFor(req.URL)
	if err != nil {
		return nil, err
	}
	proxy, err := g.client.proxy(req)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(context.WithValue(req.Context(), routeKey{}, route{targetOf(req.URL), proxy}))
	stall := time.AfterFunc(stallTimeout, func() { cancel(errStalled) })
	res, err := next.RoundTrip(req.WithContext(ctx))
	stall.Stop()
	if err != nil {
		cancel(nil)
		return nil, err
	}
	body := &watchedBody{Reader: res.Body, body: res.Body, stall: stall, cancel: cancel}
	if res.StatusCode >= http.StatusMultipleChoices || !isContent(req) {
		body.Reader = io.LimitReader(res.Body, maxHandshakeBytes)
	}
	res.Body = body
	return res, nil
}

// isContent reports whether a request began as one for a blob or a manifest.
func isContent(req *http.Request) bool {
	for req.Response != nil {
		req = req.Response.Request
	}
	return req.Header.Get("Accept") != "" && strings.HasPrefix(req.URL.Path, "/v2/")
}

// watchedBody ends its request when a read stalls.
type watchedBody struct {
	io.Reader
	body   io.Closer
	stall  *time.Timer
	cancel context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.stall.Reset(stallTimeout)
	defer b.stall.Stop()
	return b.Reader.Read(p)
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.body.Close()
}
