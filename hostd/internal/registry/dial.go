package registry

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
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

// closedRanges hold clouds' metadata services that are not link-local.
var closedRanges = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("100.100.100.200/32"),
	netip.MustParsePrefix("168.63.129.16/32"),
	netip.MustParsePrefix("fd00:ec2::/32"),
	netip.MustParsePrefix("fd20:ce::254/128"),
}

// checkAddress says whether hostd may connect to ip. Loopback is open only on behalf of a registry
// that is itself named by a loopback address, so that no other can redirect to it.
func checkAddress(ip netip.Addr, loopback bool) error {
	switch ip = ip.Unmap().WithZone(""); {
	case ip.IsLoopback() && loopback:
		return nil
	case ip.IsLoopback():
		return refuse(ErrAddress, "%s is on loopback, and the image's name does not say so", ip)
	case !ip.IsGlobalUnicast() || slices.ContainsFunc(closedRanges, func(p netip.Prefix) bool { return p.Contains(ip) }):
		return refuse(ErrAddress, "%s is link-local, reserved or a metadata service", ip)
	}
	return nil
}

func isLoopbackHost(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	ip, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && ip.Unmap().IsLoopback()
}

// viaProxy marks the context of a request that goes through the operator's proxy.
type viaProxy struct{}

// newTransport checks each address after it is resolved, so that DNS cannot lead around the check.
func newTransport(loopback bool) *http.Transport {
	dialer := &net.Dialer{Timeout: dialTimeout, ControlContext: func(ctx context.Context, _, address string, _ syscall.RawConn) error {
		to, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		return checkAddress(to.Addr(), loopback || ctx.Value(viaProxy{}) != nil)
	}}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: dialer.DialContext, TLSHandshakeTimeout: dialTimeout,
		DisableCompression: true, MaxIdleConns: 64, MaxIdleConnsPerHost: parallelChecks, IdleConnTimeout: 30 * time.Second,
		MaxResponseHeaderBytes: 256 << 10,
	}
}

// guard sees every request, redirects and token requests included.
type guard struct {
	next     http.RoundTripper
	endpoint endpoint
	loopback bool
}

var errStalled = errors.New("it sent nothing for " + stallTimeout.String())

func (g guard) check(u *url.URL) error {
	// Behind a proxy, this is the only check.
	if ip, err := netip.ParseAddr(u.Hostname()); err == nil {
		if err := checkAddress(ip, g.loopback); err != nil {
			return err
		}
	}
	if u.Scheme != "https" && !isLoopbackHost(u.Host) && (!g.endpoint.plain || u.Host != g.endpoint.host) {
		return refuse(ErrAddress, "%.200s needs HTTPS, since it is not on loopback", u.Host)
	}
	return nil
}

func (g guard) RoundTrip(req *http.Request) (*http.Response, error) {
	if err := g.check(req.URL); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(req.Context())
	if proxy, _ := http.ProxyFromEnvironment(req); proxy != nil {
		ctx = context.WithValue(ctx, viaProxy{}, true)
	}
	stall := time.AfterFunc(stallTimeout, func() { cancel(errStalled) })
	res, err := g.next.RoundTrip(req.WithContext(ctx))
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
