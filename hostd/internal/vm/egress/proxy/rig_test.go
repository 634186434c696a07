package proxy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/connlog"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

// The addresses exist only in the rig, whose Dial leads each to one of the test's own listeners on loopback.
const (
	allowed, other = "a.web.test", "b.web.test"
	sharedIP       = "198.51.100.10" // of every name
	elsewhereIP    = "203.0.113.10"
	privateIP      = "10.99.0.10"
	value          = "sk-0123456789abcdefghij"
	patience       = time.Minute
)

var all = []string{"0.0.0.0/0"}

// world is what the guests of one test share.
type world struct {
	t           *testing.T
	certificate testnet.Certificate
	keys        *Keyring
	authority   []byte
	mux         *http.ServeMux

	mu      sync.Mutex
	ports   map[uint16]string // where each port of every address leads
	address string            // of every name
	lookups []string
	dialed  []string
	// seen has the Host and the Authorization of each request that a server got.
	seen []string
}

func listen(t *testing.T) *net.TCPListener {
	l := ensure.Value(net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func newWorld(t *testing.T) *world {
	w := &world{t: t, certificate: testnet.NewCertificate(), keys: ensure.Value(NewKeyring()), mux: http.NewServeMux(), ports: map[uint16]string{}, address: sharedIP}
	issuer, authority, err := ensure.Value(pki.NewProxyAuthority("test")).SignProxy("host", w.keys.Key().PublicKey)
	ensure.NoError(t, err, w.keys.SetCertificate(hostrpc.ProxyCertificate{Certificate: issuer, Authority: authority}))
	w.authority = authority
	w.setSecret("key", value)
	w.mux.HandleFunc("/", func(rw http.ResponseWriter, r *http.Request) { _, _ = fmt.Fprint(rw, r.Host, " ", r.Proto) })
	site := http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		w.add(&w.seen, strings.TrimSpace(r.Host+" "+r.Header.Get("Authorization")))
		w.mux.ServeHTTP(rw, r)
	})
	w.certificate.Serve(t, w.listen(443), site)
	plain := w.listen(80)
	go func() { _ = http.Serve(plain, site) }()
	return w
}

func (w *world) listen(port uint16) net.Listener {
	l := listen(w.t)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ports[port] = l.Addr().String()
	return l
}

func (w *world) moveNamesTo(address string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.address = address
}

func (w *world) setSecret(name, value string, domains ...string) {
	w.keys.SetSecret(hostrpc.Secret{
		SecretRef: hostrpc.SecretRef{Team: "team", Name: name}, Revision: value, Value: value,
		Binding: hostrpc.Binding{Domains: domains, Headers: []string{"Authorization"}},
	})
}

func (w *world) add(list *[]string, entry string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	*list = append(*list, entry)
}

// want compares what a list has gained since the last call.
func (w *world) want(list *[]string, want ...string) {
	w.t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Equal(*list, want) {
		w.t.Errorf("got %q, want %q", *list, want)
	}
	*list = nil
}

func (w *world) connect(port uint16) (net.Conn, error) {
	w.mu.Lock()
	to, ok := w.ports[port]
	w.mu.Unlock()
	if !ok {
		return nil, errors.New("connection refused")
	}
	return net.Dial("tcp4", to)
}

// withKey adds a rule that gives requests to the allowed name the secret.
func (w *world) withKey(e hostrpc.Egress) hostrpc.Egress {
	e.Forwarding = &hostrpc.Forwarding{
		Team: "team", Authority: w.authority, Rules: []hostrpc.HeaderRules{{allowed: {"Authorization": "Bearer " + hostrpc.Placeholder("key")}}},
	}
	return e
}

func only(entries ...string) hostrpc.Egress { return hostrpc.Egress{Allow: entries, Deny: all} }

type guest struct {
	*world
	*Guest
	log connlog.Log
	// meant gives Destination each connection's address, as the kernel would.
	meant   chan netip.AddrPort
	dialing sync.Mutex
	roots   *x509.CertPool
}

func rulesOf(e hostrpc.Egress) Rules {
	return Rules{Policy: ensure.Value(policy.Parse(e)), Forwarding: e.Forwarding, Closed: policy.SpansOf(netip.MustParsePrefix("10.0.0.0/8"))}
}

func (w *world) start(e hostrpc.Egress) *guest {
	g := &guest{world: w, meant: make(chan netip.AddrPort), roots: w.certificate.Roots.Clone()}
	g.roots.AddCert(ensure.Value(x509.ParseCertificate(w.authority)))
	g.Guest = Serve(listen(w.t), Config{
		Destination: func(*net.TCPConn) (netip.AddrPort, error) { return <-g.meant, nil },
		Dial: func(_ context.Context, to netip.AddrPort) (net.Conn, error) {
			w.add(&w.dialed, to.String())
			return w.connect(to.Port())
		},
		Lookup: func(_ context.Context, name string) ([]netip.Addr, error) {
			w.add(&w.lookups, name)
			w.mu.Lock()
			defer w.mu.Unlock()
			return []netip.Addr{netip.MustParseAddr(w.address)}, nil
		},
		Roots: w.certificate.Roots, Keys: w.keys, Log: &g.log,
	}, rulesOf(e))
	w.t.Cleanup(g.Close)
	return g
}

// open makes a connection of the guest.
func (g *guest) open(ip, port string) net.Conn {
	g.dialing.Lock()
	defer g.dialing.Unlock()
	conn := ensure.Value(net.Dial("tcp4", g.listener.Addr().String()))
	g.meant <- netip.MustParseAddrPort(ip + ":" + port)
	g.t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return conn
}

// client takes every name to be at ip.
func (g *guest) client(ip string, http2 bool) *http.Client {
	return &http.Client{Transport: &http.Transport{
		DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			_, port, _ := net.SplitHostPort(address)
			return g.open(ip, port), nil
		},
		TLSClientConfig: &tls.Config{RootCAs: g.roots}, ForceAttemptHTTP2: http2,
	}}
}

// fetch returns the status and the body, or "failed".
func fetch(c *http.Client, url string, changes ...func(*http.Request)) string {
	r := ensure.Value(http.NewRequest(http.MethodGet, url, nil))
	for _, change := range changes {
		change(r)
	}
	res, err := c.Do(r)
	if err != nil {
		return "failed"
	}
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	if err != nil {
		return "failed"
	}
	return fmt.Sprint(res.StatusCode, " ", string(body))
}

func host(name string) func(*http.Request) { return func(r *http.Request) { r.Host = name } }

func wantPrefix(t *testing.T, got, want string) {
	t.Helper()
	if !strings.HasPrefix(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

// wantLine waits for a line of the log that has all the parts.
func (g *guest) wantLine(parts ...string) {
	g.t.Helper()
	ensure.Eventually(g.t, fmt.Sprintf("a line with %q", parts), func() bool {
		return slices.ContainsFunc(g.log.Lines(), func(l hostrpc.EgressLine) bool {
			return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(l.String(), part) })
		})
	})
}

// echoOn serves a port that greets, and then sends back what it gets.
func (w *world) echoOn(port uint16, greeting string) {
	l := w.listen(port)
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, io.MultiReader(strings.NewReader(greeting), conn))
			}()
		}
	}()
}

func echoes(conn net.Conn, text string) bool {
	_, _ = io.WriteString(conn, text)
	reply := make([]byte, len(text))
	_, err := io.ReadFull(conn, reply)
	return err == nil && string(reply) == text
}

func bothProtocols(t *testing.T, f func(t *testing.T, http2 bool)) {
	t.Run("HTTP1", func(t *testing.T) { f(t, false) })
	t.Run("HTTP2", func(t *testing.T) { f(t, true) })
}
