package miniotest

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"sync/atomic"
	"testing"
	"testing/iotest"
)

// Mode is how the proxy treats requests.
type Mode int32

// The modes.
const (
	Up     Mode = iota // passes everything on
	Down               // drops each connection
	Cut                // drops the connection half way through each body that it sends
	Silent             // takes each request and never answers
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
		p.requests.Add(1)
		mode := Mode(p.mode.Load())
		if mode == Up || mode == Cut {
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
