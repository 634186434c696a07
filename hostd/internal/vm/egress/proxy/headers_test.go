package proxy

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"golang.org/x/net/websocket"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

const keyed = allowed + " Bearer " + value

func TestOnlyHTTPSToTheRulesNameGetsTheHeader(t *testing.T) {
	bothProtocols(t, func(t *testing.T, http2 bool) {
		for _, e := range []hostrpc.Egress{{}, only("*.web.test")} {
			w := newWorld(t)
			w.mux.Handle("/away", http.RedirectHandler("https://"+other+"/", http.StatusFound))
			g := w.start(w.withKey(e))
			c := g.client(sharedIP, http2)
			wantPrefix(t, fetch(c, "https://"+allowed, func(r *http.Request) {
				r.Header.Set("Authorization", "the guest's own")
			}), "200 "+allowed+" HTTP/2.0")
			wantPrefix(t, fetch(c, "https://"+allowed+"/away"), "200 "+other)
			wantPrefix(t, fetch(c, "http://"+allowed), "200")
			w.want(&w.seen, keyed, keyed, other, allowed)

			wantPrefix(t, fetch(c, "https://"+allowed, host(other)), "421")
			wantPrefix(t, fetch(c, "https://"+allowed, func(r *http.Request) { r.Method = http.MethodTrace }), "405")
			wantPrefix(t, fetch(c, "https://"+allowed, func(r *http.Request) { r.Header.Set("X-HTTP-Method-Override", "trace") }), "405")
			wantPrefix(t, fetch(c, "https://"+allowed, host(allowed+":."+other)), "421")
			overriding := w.withKey(e)
			overriding.Forwarding.Rules[0][allowed]["X-Http-Method-Override"] = "TRACE"
			wantPrefix(t, fetch(w.start(overriding).client(sharedIP, http2), "https://"+allowed), "405")
			w.want(&w.seen)

			for name, opened := range map[string]bool{allowed: true, other: false} {
				err := tls.Client(g.open(sharedIP, "443"), &tls.Config{ServerName: name, RootCAs: w.certificate.Roots}).Handshake()
				if (err != nil) != opened {
					t.Errorf("%s, for a guest that trusts only the real authority: got %v", name, err)
				}
			}
			g.wantLine(errHandshake.reason)
		}
	})
}

func TestAServerThatCannotProveTheNameGetsNothing(t *testing.T) {
	w := newWorld(t)
	testnet.NewCertificate().Serve(t, w.listen(8443), http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("it got a request") }))
	g := w.start(w.withKey(hostrpc.Egress{}))
	wantPrefix(t, fetch(g.client(elsewhereIP, true), "https://"+allowed+":8443"), "502 Warren's egress proxy: "+errCertificate.reason)
}

func TestEachRequestUsesTheSecretAsItIsThen(t *testing.T) {
	w := newWorld(t)
	c := w.start(w.withKey(only(allowed))).client(sharedIP, true)
	wantPrefix(t, fetch(c, "https://"+allowed), "200")

	w.keys.Forget(hostrpc.SecretRef{Team: "team", Name: "key"})
	waiting := make(chan string)
	go func() { waiting <- fetch(c, "https://"+allowed) }()
	w.setSecret("key", "the next value")
	wantPrefix(t, <-waiting, "200")

	w.setSecret("key", value, other)
	if got := fetch(c, "https://"+allowed); !strings.HasPrefix(got, "403") || !strings.Contains(got, "is bound to "+other) {
		t.Errorf("with a secret that is bound to another name: got %q", got)
	}
	w.want(&w.seen, keyed, allowed+" Bearer the next value")
	w.want(&w.dialed, sharedIP+":443")
}

func TestRequestsAndRepliesPassUnchangedAndStream(t *testing.T) {
	bothProtocols(t, func(t *testing.T, http2 bool) {
		w := newWorld(t)
		w.mux.HandleFunc("/duplex", func(w http.ResponseWriter, r *http.Request) {
			w.Header()["Content-Type"] = nil
			w.Header().Set("Trailer", "Sum")
			w.Header().Set("Saw", r.URL.RawQuery+" "+r.Header.Get("X-Forwarded-For"))
			for pieces := bufio.NewReader(r.Body); ; {
				piece, err := pieces.ReadString(';')
				if err != nil {
					break
				}
				_, _ = io.WriteString(w, piece) // no line, so only the timer releases it
				_ = http.NewResponseController(w).Flush()
			}
			w.Header().Set("Sum", "done")
		})
		c := w.start(w.withKey(only(allowed))).client(sharedIP, http2)
		body, send := io.Pipe()
		go func() { _, _ = io.WriteString(send, "one;") }()
		r := ensure.Value(http.NewRequest(http.MethodPost, "https://"+allowed+"/duplex?a=%zz;b", body))
		r.Header.Set("X-Forwarded-For", "x")
		res, err := c.Do(r)
		ensure.NoError(t, err)
		reply := bufio.NewReader(res.Body)
		first, _ := reply.ReadString(';')
		_, _ = io.WriteString(send, "two;")
		_ = send.Close()
		rest, err := io.ReadAll(reply)
		got := fmt.Sprint(first, string(rest), err, res.Header["Saw"], res.Header["Content-Type"], res.Trailer["Sum"], res.ProtoMajor == 2)
		if want := fmt.Sprint("one;two;<nil> [a=%zz;b x] [] [done] ", http2); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestAReplyThatBreaksOffIsAnErrorForTheGuest(t *testing.T) {
	bothProtocols(t, func(t *testing.T, http2 bool) {
		w := newWorld(t)
		w.mux.HandleFunc("/cut", func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, "half\n")
			_ = http.NewResponseController(w).Flush()
			panic(http.ErrAbortHandler)
		})
		wantPrefix(t, fetch(w.start(w.withKey(only(allowed))).client(sharedIP, http2), "https://"+allowed+"/cut"), "failed")
	})
}

func TestAWebSocketGetsTheHeader(t *testing.T) {
	w := newWorld(t)
	w.mux.Handle("/socket", websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) }))
	g := w.start(w.withKey(only(allowed)))
	conn, err := websocket.NewClient(ensure.Value(websocket.NewConfig("wss://"+allowed+"/socket", "https://"+allowed)),
		tls.Client(g.open(sharedIP, "443"), &tls.Config{ServerName: allowed, RootCAs: g.roots}))
	if err != nil || !echoes(conn, "one") || !echoes(conn, "two") {
		t.Errorf("no echo: %v", err)
	}
	w.want(&w.seen, keyed)
}

func TestAServerThatRepeatsTheValueDoesNotShowIt(t *testing.T) {
	bothProtocols(t, func(t *testing.T, http2 bool) {
		w := newWorld(t)
		w.mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
			key := r.Header.Get("Authorization")
			w.Header().Set("Echo", key)
			w.Header().Set("Trailer", "Again")
			_, _ = fmt.Fprint(w, r.Header.Get("Accept-Encoding"), " ", key)
			w.Header().Set("Again", key)
		})
		g := w.start(w.withKey(only(allowed)))
		res, err := g.client(sharedIP, http2).Get("https://" + allowed + "/echo")
		ensure.NoError(t, err)
		masked := "Bearer " + strings.Repeat("*", len(value))
		if body := string(ensure.Value(io.ReadAll(res.Body))); body != "identity "+masked || res.Header.Get("Echo") != masked || res.Trailer.Get("Again") != masked {
			t.Errorf("got %q, %v and %v", body, res.Header, res.Trailer)
		}
	})
}

func FuzzMask(f *testing.F) {
	f.Add([]byte("a\nsk-0"), []byte("s\n"), uint8(0))
	f.Add([]byte(value[:9]), []byte(value), uint8(6))
	f.Fuzz(func(t *testing.T, before, after []byte, size uint8) {
		body := bytes.Join([][]byte{before, after}, []byte(value))
		want := bytes.ReplaceAll(body, []byte(value), bytes.Repeat([]byte("*"), len(value)))
		// What is held back must not tell one secret from another of its length.
		var sizes [2][]int
		for i, secret := range []string{strings.Repeat("\x00", len(value)), value} {
			out := httptest.NewRecorder()
			w := &maskingWriter{ResponseWriter: out}
			w.hide([]string{secret})
			w.expect(&http.Response{ContentLength: int64(len(body))})
			for rest := body; len(rest) > 0; {
				n, _ := w.Write(rest[:min(len(rest), int(size)+1)])
				rest, sizes[i] = rest[n:], append(sizes[i], out.Body.Len())
			}
			if secret == value && !bytes.Equal(out.Body.Bytes(), want) {
				t.Errorf("got %q, want %q", out.Body, want)
			}
		}
		if fmt.Sprint(sizes[0]) != fmt.Sprint(sizes[1]) {
			t.Errorf("the writes end at %v with one secret, and at %v with another", sizes[0], sizes[1])
		}
	})
}
