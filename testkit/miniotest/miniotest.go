// Package miniotest runs a real MinIO for a test, behind a proxy that can fail.
//
// It uses only loopback, unless EnvAt is called. Call it from tests that testnet confines.
package miniotest

import (
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os/exec"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/minio"
)

// Bucket is the server's one bucket.
const Bucket = minio.Bucket

// Server is a running MinIO. Its own methods go past the proxy.
type Server struct {
	*proxy
	minio *minio.Server
}

// Start runs MinIO with an empty bucket until the test ends. It skips the test if minio is not on
// PATH.
func Start(t testing.TB) *Server {
	t.Helper()
	server, err := minio.Start(t.TempDir())
	if errors.Is(err, exec.ErrNotFound) {
		t.Skip("minio is not on PATH; `make deps` installs it")
	}
	ensure.NoError(t, err)
	s := &Server{startProxy(t, server.Address), server}
	t.Cleanup(server.Stop)
	return s
}

// URL returns a value for --store.
func (s *Server) URL(prefix string) string { return s.minio.URL(prefix) }

// Env returns the variables that point an AWS client at the proxy, and nowhere else.
func (s *Server) Env() []string { return s.minio.Env(s.server.URL) }

// EnvAt is Env for clients in other namespaces. It makes the proxy listen on that address of this one.
func (s *Server) EnvAt(t testing.TB, ip string) []string {
	t.Helper()
	ln, err := net.Listen("tcp", net.JoinHostPort(ip, "0"))
	ensure.NoError(t, err)
	server := &http.Server{Handler: s.server.Config.Handler, ReadHeaderTimeout: time.Minute}
	go func() { _ = server.Serve(ln) }()
	t.Cleanup(func() { _ = server.Close() })
	return s.minio.Env("http://" + ln.Addr().String())
}

// Keys returns the size of each object of the store at URL(prefix), by its key within that store.
func (s *Server) Keys(t testing.TB, prefix string) map[string]int64 {
	t.Helper()
	sizes, err := s.minio.Keys(t.Context(), prefix)
	ensure.NoError(t, err)
	return sizes
}

// Get returns the object with a key within the bucket.
func (s *Server) Get(t testing.TB, key string) []byte {
	t.Helper()
	data, err := s.minio.Get(t.Context(), key)
	ensure.NoError(t, err)
	return data
}

// Put replaces the object with a key within the bucket.
func (s *Server) Put(t testing.TB, key string, data []byte) {
	t.Helper()
	ensure.NoError(t, s.minio.Put(t.Context(), key, data))
}

// Mode is how the proxy treats requests.
type Mode int32

// The modes.
const (
	Up     Mode = iota // passes everything on
	Down               // drops each connection
	Cut                // drops the connection half way through each body that it sends
	Silent             // takes each request and never answers
	Busy               // answers SlowDown to three requests of four
)

type proxy struct {
	server           *httptest.Server
	mode             atomic.Int32
	requests, failed atomic.Int64
}

// SetMode changes how the requests that arrive from now on are treated.
func (p *proxy) SetMode(m Mode) { p.mode.Store(int32(m)) }

// Requests counts the requests that have arrived.
func (p *proxy) Requests() int64 { return p.requests.Load() }

// Failed counts the requests that the mode has spoiled.
func (p *proxy) Failed() int64 { return p.failed.Load() }

func startProxy(t testing.TB, address string) *proxy {
	p := &proxy{}
	transport := &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}
	forward := &httputil.ReverseProxy{
		// The Host header is signed, so it stays.
		Rewrite:       func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", address },
		Transport:     transport,
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
		ModifyResponse: func(res *http.Response) error {
			if Mode(p.mode.Load()) == Cut && res.ContentLength > 0 {
				p.failed.Add(1)
				half := io.MultiReader(io.LimitReader(res.Body, res.ContentLength/2), iotest.ErrReader(io.ErrUnexpectedEOF))
				res.Body = struct {
					io.Reader
					io.Closer
				}{half, res.Body}
			}
			return nil
		},
	}
	p.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n, mode := p.requests.Add(1), Mode(p.mode.Load())
		if mode == Busy && n%4 != 0 {
			p.failed.Add(1)
			_, _ = io.Copy(io.Discard, r.Body)
			http.Error(w, "<Error><Code>SlowDown</Code></Error>", http.StatusServiceUnavailable)
			return
		}
		if mode == Up || mode == Cut || mode == Busy {
			forward.ServeHTTP(w, r)
			return
		}
		if p.failed.Add(1); mode == Silent {
			_, _ = io.Copy(io.Discard, r.Body) // or else the caller's leaving goes unnoticed
			<-r.Context().Done()
		}
		panic(http.ErrAbortHandler)
	}))
	t.Cleanup(func() {
		p.SetMode(Down)
		p.server.CloseClientConnections()
		p.server.Close()
		transport.CloseIdleConnections()
	})
	return p
}
