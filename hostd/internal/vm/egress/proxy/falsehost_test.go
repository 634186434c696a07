package proxy

import (
	"bufio"
	"bytes"
	"crypto/ecdh"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// checked allows the name and gives it the empty rule that the manual recommends.
func (w *world) checked(name string) hostrpc.Egress {
	e := only(name)
	e.Forwarding = &hostrpc.Forwarding{Authority: w.authority, Rules: []hostrpc.HeaderRules{{name: {}}}}
	return e
}

func (g *guest) openTLS(protocols ...string) net.Conn {
	return tls.Client(g.open(sharedIP, "443"), &tls.Config{ServerName: allowed, RootCAs: g.roots, NextProtos: protocols})
}

func (w *world) wantNoRequestFor(name string) {
	w.t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	if slices.ContainsFunc(w.seen, func(host string) bool { return strings.Contains(host, name) }) {
		w.t.Errorf("the server got requests for %q", w.seen)
	}
}

func TestAFalseHostInsideTLSIsRefusedOnceTheNameHasAnEmptyRule(t *testing.T) {
	bothProtocols(t, func(t *testing.T, http2 bool) {
		w := newWorld(t)
		wantPrefix(t, fetch(w.start(only(allowed)).client(sharedIP, http2), "https://"+allowed, host(other)), "200 "+other)
		w.want(&w.seen, other) // the limit that the manual states
		for _, name := range []string{allowed, "*.web.test"} {
			c := w.start(w.checked(name)).client(sharedIP, http2)
			wantPrefix(t, fetch(c, "https://"+allowed, host(other)), "421")
			wantPrefix(t, fetch(c, "https://"+allowed), "200 "+allowed)
			wantPrefix(t, fetch(c, "https://"+allowed, host(other)), "421")
			w.want(&w.seen, allowed)
		}
	})
}

func TestNoFormOfAnHTTP1RequestNamesAnotherHost(t *testing.T) {
	w := newWorld(t)
	g := w.start(w.checked(allowed))
	w.mux.HandleFunc("/upgrade", func(w http.ResponseWriter, r *http.Request) {
		if slices.Contains(r.Header["Upgrade"], "h2c") {
			w.WriteHeader(http.StatusTeapot)
		}
	})
	const (
		honest    = "GET / HTTP/1.1\r\nHost: a.web.test\r\n\r\n"
		falseHost = "GET / HTTP/1.1\r\nHost: b.web.test\r\n\r\n"
		upgrade   = "GET /upgrade HTTP/1.1\r\nHost: a.web.test\r\nConnection: Upgrade\r\n"
		ok, wrong = http.StatusOK, http.StatusMisdirectedRequest
	)
	for _, c := range []struct {
		requests string
		want     []int
	}{
		{falseHost + honest + falseHost, []int{wrong, ok, wrong}},
		{"GET / HTTP/1.1\r\nHost: A.web.test.:80\r\n\r\n", []int{ok}},
		{"GET / HTTP/1.0\r\n\r\n", []int{wrong}},
		{"GET / HTTP/1.1\r\nHost: a.web.test\r\nHost: b.web.test\r\n\r\n", []int{http.StatusBadRequest}},
		{"GET http://b.web.test/ HTTP/1.1\r\nHost: a.web.test\r\n\r\n", []int{wrong}},
		{"GET http://a.web.test@b.web.test/ HTTP/1.1\r\nHost: a.web.test\r\n\r\n", []int{wrong}},
		{"GET http://a.web.test/ HTTP/1.1\r\nHost: b.web.test\r\n\r\n", []int{ok}}, // the server gets the target's name
		{"GET x:http://b.web.test/ HTTP/1.1\r\nHost: a.web.test\r\n\r\n", []int{http.StatusMethodNotAllowed}},
		{"CONNECT b.web.test:80 HTTP/1.1\r\nHost: a.web.test\r\n\r\n", []int{wrong}},
		{"CONNECT a.web.test:80 HTTP/1.1\r\nHost: a.web.test\r\n\r\n" + falseHost, []int{http.StatusMethodNotAllowed, wrong}},
		{upgrade + "Upgrade: h2c\r\n\r\n" + falseHost, []int{ok, wrong}},
		{upgrade + "Upgrade: websocket\r\nUpgrade: h2c\r\n\r\n" + falseHost, []int{ok, wrong}}, // which the server declines
		{http2.ClientPreface, []int{wrong}},
		{"POST / HTTP/1.1\r\nHost: a.web.test\r\nContent-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n24\r\n" + falseHost + "\r\n0\r\n\r\n", []int{ok}},
	} {
		for way, conn := range map[string]net.Conn{"plain": g.open(sharedIP, "80"), "opened": g.openTLS()} {
			_, _ = io.WriteString(conn, honest+c.requests)
			replies := bufio.NewReader(conn)
			for i, want := range append([]int{ok}, c.want...) {
				res, err := http.ReadResponse(replies, nil)
				if err != nil || res.StatusCode != want {
					t.Fatalf("%s, %q, reply %d: got %v (%v), want %d", way, c.requests, i, res, err, want)
				}
				_, _ = io.Copy(io.Discard, res.Body)
			}
		}
	}
	for _, first := range []string{falseHost, "CONNECT b.web.test:80 HTTP/1.1\r\nHost: a.web.test\r\n\r\n", "GET http://b.web.test/ HTTP/1.1\r\nHost: a.web.test\r\n\r\n", http2.ClientPreface} {
		conn := g.open(sharedIP, "80")
		_, _ = io.WriteString(conn, first)
		if reply, _ := io.ReadAll(conn); len(reply) > 0 {
			t.Errorf("a connection that begins with %q got %q", first, reply)
		}
	}
	w.wantNoRequestFor(other)
}

// askHTTP2 sends a request with exactly these names and values, and returns the status, or "reset".
func askHTTP2(t *testing.T, conn net.Conn, fields ...string) string {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for field := range slices.Chunk(fields, 2) {
		ensure.NoError(t, encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}))
	}
	framer := http2.NewFramer(conn, conn)
	framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	ensure.NoError(t, ensure.ErrorOf(io.WriteString(conn, http2.ClientPreface)), framer.WriteSettings(),
		framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block.Bytes(), EndHeaders: true, EndStream: true}))
	for {
		switch frame := ensure.Value(framer.ReadFrame()).(type) {
		case *http2.MetaHeadersFrame:
			return frame.PseudoValue("status")
		case *http2.RSTStreamFrame:
			return "reset"
		}
	}
}

func TestNoFormOfAnHTTP2RequestNamesAnotherHost(t *testing.T) {
	w := newWorld(t)
	g := w.start(w.checked(allowed))
	w.mux.HandleFunc("/host", func(rw http.ResponseWriter, r *http.Request) { w.add(&w.seen, r.Header.Get("Host")+r.RequestURI) })
	const get = ":method GET :scheme https "
	for fields, want := range map[string]string{
		get + ":path /host :authority b.web.test":                                   "421",
		get + ":path /host host b.web.test":                                         "421",
		get + ":path /host":                                                         "421",
		get + ":path /host :authority a.web.test host b.web.test":                   "200",
		get + ":path /host :authority a.web.test :authority b.web.test":             "reset",
		get + ":path /host :authority a.web.test@b.web.test":                        "reset",
		get + ":path https://b.web.test/host :authority a.web.test":                 "200",
		":method CONNECT :authority b.web.test:443":                                 "421",
		":method CONNECT :authority a.web.test:443":                                 "405",
		":method CONNECT :protocol h2c :scheme https :path / :authority a.web.test": "reset",
	} {
		if got := askHTTP2(t, g.openTLS("h2"), strings.Fields(fields)...); got != want {
			t.Errorf("%s: got %s, want %s", fields, got, want)
		}
	}
	w.wantNoRequestFor(other)
}

// echConfig returns an ECHConfig of RFC 9849, for X25519, HKDF-SHA256 and AES-128-GCM.
func echConfig(key *ecdh.PrivateKey, outerName string) []byte {
	return append([]byte{0xfe, 0x0d}, withLength(slices.Concat(
		[]byte{1, 0, 0x20}, withLength(key.PublicKey().Bytes()), withLength([]byte{0, 1, 0, 1}),
		[]byte{0, byte(len(outerName))}, []byte(outerName), withLength(nil)))...)
}

func withLength(b []byte) []byte { return append([]byte{byte(len(b) >> 8), byte(len(b))}, b...) }

func TestAnEncryptedClientHelloHidesNoNameOnceTheOuterOneHasAnEmptyRule(t *testing.T) {
	w := newWorld(t)
	key := ensure.Value(ecdh.X25519().GenerateKey(rand.Reader))
	config := w.certificate.Config()
	for _, outer := range []string{allowed, other} {
		config.EncryptedClientHelloKeys = append(config.EncryptedClientHelloKeys, tls.EncryptedClientHelloKey{Config: echConfig(key, outer), PrivateKey: key.Bytes()})
	}
	l := tls.NewListener(w.listen(8443), config)
	go func() { _ = (&http.Server{Handler: w.mux, ErrorLog: silent}).Serve(l) }()
	handshake := func(e hostrpc.Egress, outer, inner string) error {
		g := w.start(e)
		return tls.Client(g.open(sharedIP, "8443"), &tls.Config{ServerName: inner, RootCAs: g.roots, EncryptedClientHelloConfigList: withLength(echConfig(key, outer))}).Handshake()
	}
	ensure.NoError(t, handshake(only(allowed), allowed, other)) // the limit that the manual states
	if err := handshake(only(allowed), other, allowed); err == nil {
		t.Error("an outer name that no rule allows was answered")
	}
	if err := handshake(w.checked(allowed), allowed, other); !errors.As(err, new(*tls.ECHRejectionError)) {
		t.Errorf("with an empty rule: got %v, want the encryption rejected", err)
	}
}

func TestAClientCertificateReachesAServerWhoseTLSIsNotOpened(t *testing.T) {
	w := newWorld(t)
	config := w.certificate.Config()
	config.ClientAuth, config.ClientCAs = tls.RequireAnyClientCert, w.certificate.Roots
	l := tls.NewListener(w.listen(8443), config)
	go func() { _ = http.Serve(l, w.mux) }()
	c := w.start(w.withKey(only(allowed, other))).client(sharedIP, false)
	c.Transport.(*http.Transport).TLSClientConfig = &tls.Config{RootCAs: w.certificate.Roots, Certificates: config.Certificates} // the real authority alone
	wantPrefix(t, fetch(c, "https://"+other+":8443"), "200 "+other)
}
