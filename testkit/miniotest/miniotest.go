// Package miniotest runs a real MinIO for a test, behind a proxy that can fail.
//
// It uses only loopback, unless EnvAt is called. Call it from tests that testnet confines.
package miniotest

import (
	"errors"
	"net"
	"net/http"
	"os/exec"
	"testing"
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
