// Package agent is the server inside each guest. It answers hostd's control calls (agentapi) and
// E2B's envd protocol on one port. It checks no tokens: that is done outside the guest.
package agent

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/hostd/internal/agent/files"
	"github.com/warren-vm/warren/hostd/internal/agent/process"
	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/hostd/internal/agent/volumefs"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const controlPrefix = "/warren/"

// Machine is the kernel state that control calls change.
type Machine interface {
	SetClock(now time.Time) error
	Reseed(entropy []byte) error
	Sync()
	DropCache() error
	MountDrive(agentapi.Mount) error
}

// Config says where the agent runs.
type Config struct {
	Address netip.AddrPort
	// Peer is the only address that may connect.
	Peer netip.Addr
	// DialHosts are tried in order for agentapi.DialPath.
	DialHosts []netip.Addr
	Machine   Machine
	Volumes   *volumefs.Table
	// EtcDir holds passwd and group.
	EtcDir string
	// RunDir receives the identity file.
	RunDir string
	// EnvSocket is the path of the socket that gives out the sandbox's variables. Empty means none.
	EnvSocket string
	Processes process.Config
	Logger    *slog.Logger
}

// Server is a listening agent.
type Server struct {
	config    Config
	accounts  *account.Directory
	processes *process.Service
	files     *files.Service
	listener  *listener
	mux       *http.ServeMux
	http      *http.Server
	free      freeSpace
	env       *net.UnixListener
	envServed sync.WaitGroup
}

// Listen binds the agent's port.
func Listen(config Config) (*Server, error) {
	s := &Server{config: config, accounts: account.NewDirectory(config.EtcDir), mux: http.NewServeMux()}
	var err error
	if s.listener, err = listen(config.Address, config.Peer, s.setIdentity); err != nil {
		return nil, err
	}
	config.Processes.EtcDir = config.EtcDir
	if s.processes, err = process.Open(config.Processes, s.accounts); err != nil {
		return nil, errors.Join(err, s.listener.Close())
	}
	if config.EnvSocket != "" {
		if s.env, err = listenEnv(config.EnvSocket); err != nil {
			return nil, errors.Join(err, s.listener.Close(), s.processes.Close())
		}
		s.envServed.Go(s.serveEnv)
	}
	s.files = files.New(s.accounts)

	s.processes.Register(s.mux)
	s.files.Register(s.mux)
	s.registerControl()
	s.mux.HandleFunc("GET "+envd.PathHealth, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		w.WriteHeader(http.StatusNoContent)
	})
	s.mux.HandleFunc("/", noRoute)

	// No timeouts: they would cut long streams, and wake an idle guest.
	s.http = &http.Server{ // only hostd can connect
		Handler:  http.HandlerFunc(s.route),
		ErrorLog: slog.NewLogLogger(config.Logger.Handler(), slog.LevelWarn),
	}
	return s, nil
}

// Addr returns the address that the agent listens on.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// Serve answers calls until Close.
func (s *Server) Serve() error { return s.http.Serve(s.listener) }

// Close ends every call, command and watcher. A guest never needs it: its agent ends with the VM.
func (s *Server) Close() error {
	s.listener.resetAllBut(nil)
	err := s.http.Shutdown(context.Background())
	s.files.Close()
	if s.env != nil {
		err = errors.Join(err, s.env.Close())
		s.envServed.Wait()
	}
	return errors.Join(err, s.processes.Close())
}

func (s *Server) route(w http.ResponseWriter, r *http.Request) {
	if strings.HasPrefix(r.URL.Path, controlPrefix) && r.Header.Get(agentapi.ControlHeader) != "1" {
		noRoute(w, r)
		return
	}
	if r.Header.Get("Origin") != "" && allowCrossOrigin(w, r) {
		return
	}
	s.mux.ServeHTTP(w, r)
}

func noRoute(w http.ResponseWriter, r *http.Request) {
	serve.Refuse(w, http.StatusNotFound, "the sandbox's agent has no route "+r.Method+" "+r.URL.Path)
}

// allowCrossOrigin lets any web page call, since a call's token is in a header or its URL and never
// in a cookie. It reports whether the request was a preflight, which it has then answered.
func allowCrossOrigin(w http.ResponseWriter, r *http.Request) bool {
	header := w.Header()
	header.Set("Access-Control-Allow-Origin", "*")
	if r.Method != http.MethodOptions {
		header.Set("Access-Control-Expose-Headers", "*")
		return false
	}
	header.Set("Access-Control-Allow-Methods", "GET, HEAD, POST")
	if requested := r.Header.Values("Access-Control-Request-Headers"); len(requested) > 0 {
		header["Access-Control-Allow-Headers"] = requested // "*" would not cover Authorization
	}
	header.Set("Access-Control-Max-Age", "7200")
	w.WriteHeader(http.StatusNoContent)
	return true
}
