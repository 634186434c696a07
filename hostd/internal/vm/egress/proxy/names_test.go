package proxy

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestOfTwoNamesOnOneAddressOnlyTheAllowedOneAnswers(t *testing.T) {
	g := newWorld(t).start(only(allowed))
	c := g.client(sharedIP, true)
	for _, scheme := range []string{"http://", "https://"} {
		wantPrefix(t, fetch(c, scheme+allowed), "200 "+allowed)
		wantPrefix(t, fetch(c, scheme+other), "failed")
		wantPrefix(t, fetch(c, scheme+sharedIP), "failed")
	}
	wantPrefix(t, fetch(c, "http://"+allowed, host(other)), "421") // on the open connection
	g.want(&g.seen, allowed, allowed)
	g.want(&g.lookups, allowed, allowed)
	g.wantLine("allowed tls a.web.test:443", "bytes sent")
	g.wantLine("denied tls b.web.test:443", errName.reason)
	g.wantLine("denied http b.web.test:80", errOtherHost.reason)
	g.wantLine("denied http "+sharedIP+":80", errNoName.reason)
}

func TestANameLeadsOnlyToItsOwnPublicAddress(t *testing.T) {
	g := newWorld(t).start(only(allowed))
	wantPrefix(t, fetch(g.client(elsewhereIP, false), "https://"+allowed), "200")
	g.want(&g.dialed, sharedIP+":443")

	g.moveNamesTo(privateIP)
	wantPrefix(t, fetch(g.client(sharedIP, false), "https://"+allowed), "failed")
	g.moveNamesTo(sharedIP)
	e := only(allowed)
	e.Within = &hostrpc.Egress{Deny: []string{sharedIP}}
	g.SetRules(rulesOf(e))
	wantPrefix(t, fetch(g.client(elsewhereIP, false), "https://"+allowed), "failed")
	g.want(&g.dialed)
	g.wantLine("2 times", errClosedAddress.reason)
}

func TestOtherProtocolsNeedARuleOnTheAddress(t *testing.T) {
	g := newWorld(t).start(only(allowed, elsewhereIP))
	g.echoOn(22, "")
	g.echoOn(25, "220 ready\r\n")
	for _, text := range []string{"SSH-2.0-x\r\n", "\x00\x00\x00\x08", "\r\nGET / HTTP/1.1\r\nHost: a.web.test\r\n\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"} {
		if echoes(g.open(sharedIP, "22"), text) || !echoes(g.open(elsewhereIP, "22"), text) {
			t.Errorf("%q should reach only the allowed address", text)
		}
	}
	conn := g.open(elsewhereIP, "25")
	if greeting, _ := bufio.NewReader(conn).ReadString('\n'); greeting != "220 ready\r\n" {
		t.Errorf("a server that speaks first: got %q", greeting)
	}
	large := bytes.Repeat([]byte("0123456789"), 300_000)
	go func() { _, _ = conn.Write(large); _ = conn.(*net.TCPConn).CloseWrite() }()
	if back, err := io.ReadAll(conn); err != nil || !bytes.Equal(back, large) {
		t.Errorf("after closing one way: got %d bytes (%v), want %d", len(back), err, len(large))
	}
	g.wantLine("allowed tcp "+elsewhereIP+":25", "3000000 bytes sent, 3000011 received")
}

func TestAChangeResetsOnlyTheConnectionsThatItAffects(t *testing.T) {
	w := newWorld(t)
	g := w.start(only(allowed, other, elsewhereIP))
	g.echoOn(22, "")
	secured := func(name string) net.Conn {
		conn := tls.Client(g.open(sharedIP, "443"), &tls.Config{ServerName: name, RootCAs: g.roots})
		ensure.NoError(t, conn.Handshake())
		return conn
	}
	wantReset := func(conn net.Conn) {
		t.Helper()
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("got %v, want a reset", err)
		}
	}
	toAllowed, toOther, plain := secured(allowed), secured(other), g.open(elsewhereIP, "22")
	echoes(plain, "x")
	g.SetRules(rulesOf(w.withKey(only(allowed, elsewhereIP))))
	wantReset(toOther)
	wantReset(toAllowed) // its requests would lack the header
	if !echoes(plain, "x") {
		t.Error("a connection that is still allowed was cut")
	}
	g.SetRules(rulesOf(hostrpc.Egress{Forwarding: &hostrpc.Forwarding{Proxy: &hostrpc.SOCKSProxy{Address: elsewhereIP + ":1080"}}}))
	wantReset(plain)
}

func TestSOCKSCarriesEverythingOrNothing(t *testing.T) {
	w := newWorld(t)
	socks := &testnet.SOCKS{Username: "user", Password: "right", Dial: func(target string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(target)
		return w.connect(uint16(ensure.Value(strconv.Atoi(port))))
	}}
	go socks.Serve(w.listen(1080))
	go socks.Serve(tls.NewListener(w.listen(1443), w.certificate.Config()))
	w.setSecret("right", "right")
	w.setSecret("wrong", "wrong")
	const plain, secure = elsewhereIP + ":1080", "proxy.web.test:1443"
	inPool := only(allowed)
	inPool.Within = new(only(allowed))
	for _, c := range []struct {
		name           string
		egress         hostrpc.Egress
		proxy          hostrpc.SOCKSProxy
		target, dialed string
	}{
		{"an address", hostrpc.Egress{}, hostrpc.SOCKSProxy{Address: plain}, sharedIP + ":443", plain},
		{"a name", only(allowed), hostrpc.SOCKSProxy{Address: plain}, allowed + ":443", plain},
		{"TLS", only(allowed), hostrpc.SOCKSProxy{Address: secure, TLS: true}, allowed + ":443", sharedIP + ":1443"},
		{"a pool's proxy", inPool, hostrpc.SOCKSProxy{Address: plain, OfPool: true}, allowed + ":443", plain},
		{"a proxy outside the pool's rules", inPool, hostrpc.SOCKSProxy{Address: plain}, "", ""},
		{"a denied name", only(other), hostrpc.SOCKSProxy{Address: plain}, "", ""},
		{"a private proxy", hostrpc.Egress{}, hostrpc.SOCKSProxy{Address: privateIP + ":1080"}, "", ""},
		{"a proxy that is down", hostrpc.Egress{}, hostrpc.SOCKSProxy{Address: elsewhereIP + ":1"}, "", elsewhereIP + ":1"},
		{"a wrong password", hostrpc.Egress{}, hostrpc.SOCKSProxy{Address: plain, Password: "wrong"}, "", plain},
		{"another authority", hostrpc.Egress{}, hostrpc.SOCKSProxy{Address: secure, TLS: true, CACert: string(testnet.NewCertificate().PEM)}, "", sharedIP + ":1443"},
	} {
		if c.proxy.Username = "user"; c.proxy.Password == "" {
			c.proxy.Password = "right"
		}
		e := w.withKey(c.egress)
		e.Forwarding.Proxy = &c.proxy
		got := fetch(w.start(e).client(sharedIP, true), "https://"+allowed)
		if targets := strings.Join(socks.Targets(), " "); targets != c.target || strings.HasPrefix(got, "200") != (c.target != "") {
			t.Errorf("%s: got %q by way of %q, want the way %q", c.name, got, targets, c.target)
		}
		w.want(&w.dialed, strings.Fields(c.dialed)...)
	}
}

func TestAGuestThatFillsItsBoundsHoldsUpNoOther(t *testing.T) {
	testsize.OnlyFull(t, "it opens a thousand connections")
	w := newWorld(t)
	arrived := make(chan struct{}, maxRequests)
	w.mux.HandleFunc("/hang", func(_ http.ResponseWriter, r *http.Request) { arrived <- struct{}{}; <-r.Context().Done() })
	flooder, neighbour := w.start(only(allowed)), w.start(w.withKey(only(allowed)))
	for range maxRequests {
		_, _ = io.WriteString(flooder.open(sharedIP, "80"), "GET /hang HTTP/1.1\r\nHost: a.web.test\r\n\r\n")
		<-arrived
	}
	wantPrefix(t, fetch(flooder.client(sharedIP, false), "http://"+allowed), "429")
	for range maxConns - maxRequests {
		_, _ = io.WriteString(flooder.open(sharedIP, "443"), "\x16\x03\x01\x40\x00") // and never the rest
	}
	flooder.wantLine(errTooManyConns.reason)
	wantPrefix(t, fetch(neighbour.client(sharedIP, true), "https://"+allowed), "200")
}

func TestAPacerLetsASecondsWorthThroughAndSpacesTheRest(t *testing.T) {
	var p pacer
	began := time.Now()
	for range 1100 {
		p.wait(t.Context(), 1000)
	}
	if p.next.Before(began.Add(100*time.Millisecond)) || time.Now().Before(p.next) {
		t.Errorf("the last event was due after %s, and passed after %s", p.next.Sub(began), time.Since(began))
	}
}

func TestAFloodPushesNothingOutOfTheLog(t *testing.T) {
	g := newWorld(t).start(only(allowed))
	for i := range 3 * hostrpc.MaxEgressLines {
		g.MayLookUp(fmt.Sprintf("n%d.test.", i))
	}
	if !g.MayLookUp("A.web.test.") || g.MayLookUp("\x1b[2J.a.web.test.") {
		t.Error("lookups are misjudged")
	}
	wantPrefix(t, fetch(g.client(sharedIP, false), "https://"+allowed), "200")
	g.wantLine("denied dns n0.test")
	g.wantLine("denied further destinations, 513 times")
	g.wantLine("allowed tls a.web.test")
	if n := len(g.log.Lines()); n != hostrpc.MaxEgressLines+2 {
		t.Errorf("the log has %d lines", n)
	}
}

// feed is a connection that has only these bytes to read.
func feed(data []byte) net.Conn {
	conn, _ := net.Pipe()
	return muted{conn, bytes.NewReader(data)}
}

func FuzzIdentify(f *testing.F) {
	client, server := net.Pipe()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: allowed}).Handshake() }()
	hello := readSome(server, time.Time{})
	_ = server.Close()
	if protocol, name, _ := identify(feed(hello[1:]), hello[:1:1], true); protocol != "tls" || name != allowed {
		f.Fatalf("a ClientHello in pieces: got %s %q", protocol, name)
	}
	f.Add(hello[:9], hello[9:])
	f.Add([]byte("GET / HT"), []byte("TP/1.1\r\nHost: A.b.:80\r\n\r\nbody"))
	f.Fuzz(func(t *testing.T, first, rest []byte) {
		_, name, read := identify(feed(rest), bytes.Clone(first), true)
		if len(read) < len(first) || len(read) > len(first)+maxHeadBytes || !bytes.HasPrefix(append(bytes.Clone(first), rest...), read) {
			t.Errorf("it returned %q as read", read)
		}
		if name != policy.Name(name) {
			t.Errorf("it found the name %q", name)
		}
	})
}
