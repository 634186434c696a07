package registry

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

// site is a registry with app:1 that serves HTTPS in the tests' closed network.
type site struct {
	*httptest.Server
	port        string
	connections atomic.Int32
}

// startSite serves at an address of the tests' internet, or at the host's. intercept is as in serve.
func startSite(t *testing.T, ip string, intercept func(http.ResponseWriter, *http.Request) bool) *site {
	testnet.Require(t)
	memory, s := new(it.Memory), &site{}
	memory.Put("app:1", image.Manifest())
	s.Server = &httptest.Server{Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if intercept == nil || !intercept(w, r) {
				memory.ServeHTTP(w, r)
			}
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				s.connections.Add(1)
			}
		},
	}}
	listen := func() (err error) { s.Listener, err = net.Listen("tcp4", ip+":0"); return err }
	if ip == testnet.HostIP || ip == "127.0.0.1" {
		ensure.NoError(t, listen())
	} else {
		ensure.NoError(t, testnet.Internet().Do(listen))
	}
	s.StartTLS()
	t.Cleanup(s.Close)
	_, s.port, _ = net.SplitHostPort(s.Listener.Addr().String())
	return s
}

func (s *site) client(entries []string, mirrors ...Mirror) *Client {
	return s.trustedBy(newClientAllowing(entries, mirrors...))
}

// trustedBy makes c accept the certificate that all sites have, under any name.
func (s *site) trustedBy(c *Client) *Client {
	roots := x509.NewCertPool()
	roots.AddCert(s.Certificate())
	for _, transport := range []*http.Transport{c.local, c.trusted, c.remote} {
		transport.TLSClientConfig = &tls.Config{RootCAs: roots, ServerName: "example.com"}
	}
	return c
}

// wantRefusal checks that a pull from host fails, names the flag, and makes no connection to the site.
func (s *site) wantRefusal(t *testing.T, c *Client, host string) {
	t.Helper()
	before := s.connections.Load()
	_, err := pull(t, c, host+"/app:1", hostrpc.RegistryLogin{})
	if !errors.Is(err, ErrAddress) || !strings.HasPrefix(err.Error(), "address not allowed") || !strings.Contains(err.Error(), "--allow-registry") {
		t.Errorf("%s: got %v, want a refusal that names the flag", host, err)
	}
	if s.connections.Load() != before {
		t.Errorf("%s: the server got a connection", host)
	}
}

func TestARegistryThatIsNotPublicMustBeListed(t *testing.T) {
	private := testnet.PrivateIPs[0]
	for _, c := range []struct {
		ip, name     string
		opens, other []string
	}{
		{private, private, []string{private, private + ":PORT", "10.0.0.0/8"}, []string{private + ":1", "10.0.0.0/16", testnet.PrivateName}},
		{private, testnet.PrivateName, []string{private, "Private.Web.Test:PORT", "*.test"}, []string{testnet.PrivateName + ":1", testnet.WebName, "*." + testnet.PrivateName}},
		{testnet.PrivateIPs[3], testnet.PrivateIPs[3], []string{"100.64.0.0/10"}, []string{"10.0.0.0/8"}},
		{testnet.HostIP, testnet.HostIP, []string{testnet.HostIP}, []string{"127.0.0.0/8"}},
		{"127.0.0.1", "127.0.0.1", []string{"127.0.0.0/8", "127.0.0.1:PORT"}, []string{"127.0.0.1:1"}},
		{"127.0.0.1", "localhost", []string{"127.0.0.1", "localhost:PORT"}, []string{"localhost:1"}},
	} {
		s := startSite(t, c.ip, nil)
		host := c.name + ":" + s.port
		s.wantRefusal(t, s.client(nil), host)
		s.wantRefusal(t, s.client(c.other), host)
		for _, entry := range c.opens {
			wantPull(t, s.client([]string{strings.Replace(entry, "PORT", s.port, 1)}), host+"/app:1", login, nil)
		}
	}
	public := startSite(t, testnet.WebIP, nil)
	wantPull(t, public.client(nil), testnet.WebName+":"+public.port+"/app:1", login, nil)
}

func redirectBlobs(to string) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, r *http.Request) bool {
		isBlob := strings.Contains(r.URL.Path, "/blobs/")
		if isBlob {
			http.Redirect(w, r, "https://"+to+r.URL.Path, http.StatusTemporaryRedirect)
		}
		return isBlob
	}
}

func TestRedirectsAndTokenServicesMustBeListedToo(t *testing.T) {
	inner := startSite(t, testnet.PrivateIPs[0], func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path == "/token" {
			fmt.Fprint(w, `{"token":"granted"}`)
		}
		return r.URL.Path == "/token"
	})
	name := testnet.PrivateName + ":" + inner.port
	challenge := func(w http.ResponseWriter, r *http.Request) bool {
		if r.Header.Get("Authorization") == "Bearer granted" {
			return false
		}
		w.Header().Set("WWW-Authenticate", `Bearer realm="https://`+name+`/token"`)
		w.WriteHeader(http.StatusUnauthorized)
		return true
	}
	for _, leadOn := range []func(http.ResponseWriter, *http.Request) bool{redirectBlobs(name), redirectBlobs(inner.Listener.Addr().String()), challenge} {
		host := startSite(t, testnet.WebIP, leadOn).Listener.Addr().String()
		inner.wantRefusal(t, inner.client(nil), host)
		wantPull(t, inner.trustedBy(NewUnscreened(nil, slog.Default())), host+"/app:1", login, nil)
		wantPull(t, inner.client([]string{inner.Listener.Addr().String()}), host+"/app:1", login, nil)
	}
}

func TestARemoteRegistryCannotLeadToLoopback(t *testing.T) {
	local := startSite(t, "127.0.0.1", nil)
	remote := startSite(t, testnet.WebIP, redirectBlobs("localhost:"+local.port))
	wantPull(t, local.client([]string{"127.0.0.0/8", "localhost"}), remote.Listener.Addr().String()+"/app:1", login, ErrAddress)
	if local.connections.Load() > 0 {
		t.Error("the server on loopback got a connection")
	}
}

func TestAMirrorNeedsNoEntryAndOpensNothingElse(t *testing.T) {
	s := startSite(t, testnet.PrivateIPs[0], nil)
	c := s.client(nil, ensure.Value(ParseMirror("origin.test="+s.URL)))
	wantPull(t, c, "origin.test/app:1", login, nil)
	s.wantRefusal(t, c, s.Listener.Addr().String()) // although the client has a connection there
}

func TestAProxyIsGivenOnlyWhatTheRulesAllow(t *testing.T) {
	s := startSite(t, testnet.PrivateIPs[0], nil)
	// The proxy takes every name to the site.
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		server := ensure.Value(net.Dial("tcp", s.Listener.Addr().String()))
		client, _, err := http.NewResponseController(w).Hijack()
		ensure.NoError(t, err)
		defer client.Close()
		_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(server, client); _ = server.Close() }()
		_, _ = io.Copy(client, server)
	}))
	defer proxy.Close()
	client := func(entries ...string) *Client {
		c := s.client(entries)
		c.proxy = http.ProxyURL(ensure.Value(url.Parse(proxy.URL)))
		return c
	}
	for _, host := range []string{testnet.PrivateIPs[0], testnet.PrivateName, "known-to-the-proxy.test"} {
		s.wantRefusal(t, client(), host)
		wantPull(t, client(host), host+"/app:1", login, nil)
	}
	wantPull(t, client(), testnet.WebName+"/app:1", login, nil)
}

// These rules are checked as functions, so that no test dials such an address if they are wrong.
func TestAddressesByKind(t *testing.T) {
	const public, private, closed = "public", "private", "closed"
	kinds := map[string]string{
		"192.0.2.1": public, "2001:db8::1": public, "64:ff9b::192.0.2.1": public,
		"10.1.2.3": private, "::ffff:10.1.2.3": private, "64:ff9b::10.1.2.3": private, "fd12::1": private, "198.18.0.1": private, "::1": private,
		"169.254.0.7": closed, "::ffff:169.254.0.7": closed, "fe80::7%eth0": closed, "::": closed, "224.0.0.7": closed,
	}
	for _, r := range closedRanges {
		kinds[r.Addr().String()] = closed
	}
	for address, kind := range kinds {
		to, ip := target{"registry.example", 443}, netip.MustParseAddr(address)
		listed := addressRules{allowed: []Allowed{ensure.Value(ParseAllowed(to.host)), ensure.Value(ParseAllowed(address))}}
		if err := (addressRules{}).check(to, ip); (err == nil) != (kind == public) {
			t.Errorf("%s by default: got %v", address, err)
		}
		if err := listed.check(to, ip); (err == nil) != (kind != closed) {
			t.Errorf("%s when listed: got %v", address, err)
		}
	}
	loopback := addressRules{allowed: []Allowed{ensure.Value(ParseAllowed("127.0.0.0/8"))}}
	if loopback.check(target{"registry.example", 443}, netip.MustParseAddr("127.0.0.1")) == nil {
		t.Error("a name that is not listed may lead to loopback")
	}
	for address, open := range map[string]bool{"https://host.example": true, "http://host.example": false, "http://10.1.2.3": false, "https://[::1]": false} {
		if _, err := (guard{client: newClient()}).transportFor(ensure.Value(url.Parse(address))); (err == nil) != open {
			t.Errorf("%s: got %v", address, err)
		}
	}
}

func TestMalformedEntriesAreRefused(t *testing.T) {
	for _, entry := range []string{"", "*", "https://registry.example", "registry.example/team", "a:0", "a:70000", "10.0.0.1:x", "10.0.0.0/33", "10.0.0.0/8:443", "10.0.0", "a*.example"} {
		if _, err := ParseAllowed(entry); err == nil {
			t.Errorf("%q is accepted", entry)
		}
	}
}
