package network

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/dns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/proxy"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/machine/nsexec"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/internal/unixsocket"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

const (
	subName  = "a.b." + testnet.WebName
	wildcard = "*." + testnet.WebName
)

func only(allowed ...string) hostrpc.Egress {
	return hostrpc.Egress{Allow: allowed, Deny: []string{"0.0.0.0/0"}}
}

func within(e, limit hostrpc.Egress) hostrpc.Egress {
	e.Within = &limit
	return e
}

// hostd stands in for one run of hostd. Call run once its guests are adopted.
type hostd struct {
	*Host
	dir  string
	stop func()
}

func startHostd(t *testing.T, dir string) *hostd {
	testnet.Require(t)
	client, err := egress.Open(t.Context(), egress.Config{Dir: dir, Logger: slog.New(slog.DiscardHandler)})
	ensure.NoError(t, err)
	t.Cleanup(func() { ensure.NoError(t, ensure.ErrorOf(client.Close())) })
	return &hostd{Host: openHost(t, Config{Proxy: client}), dir: dir}
}

func (h *hostd) run(t *testing.T, nodes rpc.Client) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { h.cfg.Proxy.Run(ctx, nodes) })
	h.stop = func() { cancel(); running.Wait() }
	t.Cleanup(h.stop)
}

// killProxy kills the process that this test's hostd started, which is the one at the other end of its socket.
func (h *hostd) killProxy(t *testing.T) {
	conn, err := unixsocket.Dial(t.Context(), filepath.Join(h.dir, "egress.sock"))
	ensure.NoError(t, err)
	defer conn.Close()
	ensure.NoError(t, ensure.Value(conn.SyscallConn()).Control(func(fd uintptr) {
		err = unix.Kill(int(ensure.Value(unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)).Pid), unix.SIGKILL)
	}), err)
	_, _ = conn.Read(make([]byte, 1)) // until it has gone
}

func (g *guest) wantLookup(t *testing.T, transport, name string, answered bool) {
	t.Helper()
	resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return g.dial(ctx, transport, at(agentapi.GatewayIP, dns.Port))
	}}
	if ips, err := resolver.LookupNetIP(t.Context(), "ip4", name+"."); (err == nil) != answered {
		t.Errorf("%s over %s: got %v, %v, want it answered = %t", name, transport, ips, err, answered)
	}
}

// get fetches a URL from ip, without a lookup. It returns nothing if that fails.
func (g *guest) get(ip, url string, roots *x509.CertPool) string {
	res, err := (&http.Client{Timeout: patience, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			_, port, _ := net.SplitHostPort(address)
			return g.dial(ctx, "tcp", ip+":"+port)
		},
	}}).Get(url)
	if err != nil {
		return ""
	}
	defer res.Body.Close()
	body, _ := io.ReadAll(res.Body)
	return string(body)
}

func (g *guest) wantSites(t *testing.T, web, sub bool) {
	t.Helper()
	gotWeb, gotSub := g.get(testnet.WebIP, "http://"+testnet.WebName, nil), g.get(testnet.OtherWebIP, "http://"+subName, nil)
	if (gotWeb == testnet.Greeting) != web || (gotSub == testnet.Greeting) != sub {
		t.Errorf("got %q and %q, want them answered = %t and %t", gotWeb, gotSub, web, sub)
	}
}

func (g *guest) wantLog(t *testing.T, prefixes ...string) {
	t.Helper()
	lines, err := g.sandbox.EgressLog(t.Context())
	ensure.NoError(t, err)
	for _, prefix := range prefixes {
		if !slices.ContainsFunc(lines, func(l hostrpc.EgressLine) bool {
			return strings.HasPrefix(l.String(), prefix) && time.Since(l.At).Abs() < time.Hour
		}) {
			t.Errorf("no line of the last hour begins with %q: %q", prefix, lines)
		}
	}
}

func TestDomainRulesAllowAndDeny(t *testing.T) {
	g := startGuest(t, startHostd(t, t.TempDir()).Host)
	for _, step := range []struct {
		name                       string
		egress                     hostrpc.Egress
		webName, subName, web, sub bool
	}{
		{"a domain", only(testnet.WebName), true, false, true, false},
		{"another spelling", only("WEB.Test."), true, false, true, false},
		{"a wildcard", only(wildcard), false, true, false, true},
		{"a suffix that is no parent", only("*.eb.test", "eb.test", "test"), false, false, false, false},
		{"a domain and an address", only(testnet.WebName, testnet.OtherWebIP), true, false, true, true},
		{"a domain and all lookups", only(testnet.WebName, agentapi.GatewayIP), true, true, true, false},
		{"a pool's domain", within(hostrpc.Egress{}, only(testnet.WebName)), true, false, true, false},
		{"everything, within a domain", within(only("0.0.0.0/0", wildcard), only(testnet.WebName)), true, false, true, false},
		{"no rules", hostrpc.Egress{}, true, true, true, true},
		{"a narrower domain", within(only(subName), only(wildcard, testnet.WebName)), false, true, false, true},
		{"a domain, within a denied address", within(only(wildcard), hostrpc.Egress{Deny: []string{testnet.OtherWebIP}}), false, true, false, false},
		{"a domain, within nothing", within(only(wildcard), only()), false, false, false, false},
		{"nothing", only(), false, false, false, false},
		{"nothing, within a domain", within(only(), only(wildcard)), false, false, false, false},
	} {
		t.Run(step.name, func(t *testing.T) {
			ensure.NoError(t, g.sandbox.SetEgress(step.egress))
			g.wantSites(t, step.web, step.sub) // before any lookup, as a fork would
			for _, transport := range []string{"udp", "tcp"} {
				g.wantLookup(t, transport, testnet.WebName, step.webName)
				g.wantLookup(t, transport, "A.b."+testnet.WebName, step.subName)
			}
		})
	}
}

func TestADomainOpensNoPrivateAddressAndNoOtherProtocol(t *testing.T) {
	g := startGuest(t, startHostd(t, t.TempDir()).Host)
	before, err := g.dial(t.Context(), "tcp", webEcho)
	ensure.NoError(t, err, g.sandbox.SetEgress(only(testnet.PrivateName, testnet.WebName, testnet.OtherWebIP)))
	defer before.Close()
	g.wantLookup(t, "udp", testnet.PrivateName, true)
	g.wantRefused(t, "tcp", at(testnet.PrivateIPs[0], testnet.EchoPort))
	g.wantRefused(t, "udp", webEcho)
	g.wantOpen(t, "udp", otherEcho)
	if got := g.get(testnet.WebIP, "http://"+testnet.PrivateName, nil); got != "" {
		t.Errorf("a name with a private address answered %q", got)
	}
	if _, err := g.dial(t.Context(), "tcp", at(agentapi.GatewayIP, egress.Port)); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("the proxy's own port: got %v, want a refusal", err)
	}
	during, err := g.dial(t.Context(), "tcp", otherEcho)
	ensure.NoError(t, err)
	defer during.Close()
	ensure.NoError(t, roundTrip(during), g.sandbox.SetEgress(only()))
	for what, err := range map[string]error{
		"an echo":                   dialer(g.dial).echoes("tcp", otherEcho),
		"a direct connection":       roundTrip(before),
		"a connection by the proxy": roundTrip(during),
	} {
		if !errors.Is(err, unix.ECONNRESET) && !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("%s: got %v, want a reset", what, err)
		}
	}
	g.wantLog(t, "denied http "+testnet.PrivateName+":80: the name has only private", "allowed tcp "+otherEcho+", 4 bytes sent, 4 received",
		"denied udp "+webEcho, "denied tcp "+testnet.PrivateIPs[0], "allowed udp "+otherEcho+", 32 bytes sent, 32 received")
}

func TestQUICReachesNoNameThatTheProxyMustJudge(t *testing.T) {
	g := startGuest(t, startHostd(t, t.TempDir()).Host)
	quic := at(testnet.WebIP, 443)
	var server net.PacketConn
	ensure.NoError(t, testnet.Internet().Do(func() (err error) { server, err = net.ListenPacket("udp4", quic); return err }))
	defer server.Close()
	go func() {
		buf := make([]byte, 512)
		for n, peer, err := server.ReadFrom(buf); err == nil; n, peer, err = server.ReadFrom(buf) {
			_, _ = server.WriteTo(buf[:n], peer)
		}
	}()
	g.wantOpen(t, "udp", quic)
	ensure.NoError(t, g.sandbox.SetEgress(only(testnet.WebName)))
	g.wantRefused(t, "udp", quic)
	ensure.NoError(t, g.sandbox.SetEgress(hostrpc.Egress{Forwarding: &hostrpc.Forwarding{Rules: []hostrpc.HeaderRules{{testnet.WebName: {}}}}}))
	g.wantRefused(t, "udp", quic)
	g.wantOpen(t, "udp", webEcho)
}

func TestUnderASOCKSProxyTheKernelForwardsOnlyLookups(t *testing.T) {
	g := startGuest(t, startHostd(t, t.TempDir()).Host)
	before, err := g.dial(t.Context(), "tcp", webEcho)
	ensure.NoError(t, err)
	defer before.Close()
	down := &hostrpc.SOCKSProxy{Address: at(testnet.OtherWebIP, 1080)}
	ensure.NoError(t, g.sandbox.SetEgress(hostrpc.Egress{Forwarding: &hostrpc.Forwarding{Proxy: down}}))
	g.wantSites(t, false, false)
	g.wantRefused(t, "udp", webEcho)
	g.wantDNS(t, true)
	if err := roundTrip(before); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("a connection from before the proxy: got %v, want a reset", err)
	}
}

// controlPlane gives one secret and signs for one authority.
func controlPlane(t *testing.T, value string) (_ rpc.Client, authority []byte) {
	ca, mux := ensure.Value(pki.NewProxyAuthority("test")), http.NewServeMux()
	hostrpc.SignProxy.Handle(mux, func(_ context.Context, key hostrpc.ProxyKey) (c hostrpc.ProxyCertificate, err error) {
		c.Certificate, c.Authority, err = ca.SignProxy("host", key.PublicKey)
		return c, err
	})
	hostrpc.WatchSecrets.Handle(mux, func(ctx context.Context, req hostrpc.WantedSecrets) (list hostrpc.SecretList, _ error) {
		if wanted := req.Wanted[0]; wanted.Revision == "" && wanted.Sandbox == "sandbox" {
			return hostrpc.SecretList{Secrets: []hostrpc.Secret{{SecretRef: wanted.SecretRef, Revision: "1", Value: value}}}, nil
		}
		await.Sleep(ctx, hostrpc.WatchSecretsFor)
		return list, nil
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	_, authority, err := ca.SignProxy("host", ensure.Value(proxy.NewKeyring()).Key().PublicKey)
	ensure.NoError(t, err)
	return rpc.Client{HTTP: server.Client(), Base: server.URL}, authority
}

func TestTheProxyOutlivesHostdAndItsDeathClosesTheWayOut(t *testing.T) {
	const value = "a value for the server alone"
	dir, certificate := t.TempDir(), testnet.NewCertificate()
	h := startHostd(t, dir)
	t.Setenv("SSL_CERT_FILE", filepath.Join(dir, "roots.pem"))
	ensure.NoError(t, os.WriteFile(os.Getenv("SSL_CERT_FILE"), certificate.PEM, 0o600))
	certificate.Serve(t, testnet.Internet().Listen(t, at(testnet.WebIP, 443)), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.Header.Get("Key") == value)
	}))
	nodes, authority := controlPlane(t, value)
	roots := x509.NewCertPool()
	roots.AddCert(ensure.Value(x509.ParseCertificate(authority)))
	rules := only(testnet.WebName)
	rules.Forwarding = &hostrpc.Forwarding{Authority: authority, Rules: []hostrpc.HeaderRules{{testnet.WebName: {"Key": hostrpc.Placeholder("key")}}}}

	g := startGuest(t, h.Host)
	vmm := exec.Command("sleep", "600")
	ensure.NoError(t, nsexec.Do(func() error { return errors.Join(g.sandbox.Enter(), vmm.Start()) }))
	defer func() { _ = vmm.Process.Kill(); _ = vmm.Wait() }()
	hasKey := func() bool { return g.get(testnet.WebIP, "https://"+testnet.WebName, roots) == "true" }
	wantRules := func(when string) {
		t.Helper()
		g.wantSites(t, true, false)
		g.wantLookup(t, "udp", testnet.WebName, true)
		g.wantLookup(t, "udp", subName, false)
		if !hasKey() {
			t.Errorf("%s, the server did not get the key", when)
		}
	}
	stopHostd := func() { h.stop(); ensure.NoError(t, g.sandbox.Close()) }
	startAgain := func() {
		h = startHostd(t, dir)
		g.sandbox = ensure.Value(h.Adopt(g.index, vmm.Process.Pid))
		g.sandbox.SetSandbox("sandbox")
		ensure.NoError(t, g.sandbox.Recall(&rules))
		h.run(t, nodes)
	}
	h.run(t, nodes)
	g.sandbox.SetSandbox("sandbox")
	ensure.NoError(t, g.sandbox.SetEgress(rules))
	wantRules("at first")

	stopHostd()
	wantRules("while hostd is down")
	startAgain()
	g.wantLog(t, "allowed tls "+testnet.WebName+":443, 2 times")

	h.killProxy(t)
	ensure.Eventually(t, "hostd starts the proxy again", hasKey)
	g.wantLog(t, "the egress proxy was restarted")

	stopHostd()
	h.killProxy(t)
	g.wantSites(t, false, false)
	g.wantLookup(t, "udp", subName, false)
	startAgain()
	wantRules("after both have died")
	g.wantLog(t, "the egress proxy was restarted")

	h.stop()
	ensure.NoError(t, g.sandbox.Remove())
	if ended, err := h.cfg.Proxy.Close(); !ended || err != nil {
		t.Errorf("the proxy did not end with its last guest: %v", err)
	}
}
