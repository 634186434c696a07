package dev_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/internal/atomicfile"
)

// The test binary stands in for the three daemons, and for a supervisor that can be killed. Each
// daemon notes what happens to it in the file "events".
func fake(args []string) error {
	if args[0] == "supervisor" {
		if _, err := dev.Start(context.Background(), config(args[1])); err != nil {
			return err
		}
		select {}
	}
	flag := func(name string) string { return args[slices.Index(args, name)+1] }
	role, dir := args[0], flag("--data-dir")
	if strings.HasPrefix(role, "-") {
		role = "hostd"
	}
	events := filepath.Join(filepath.Dir(dir), "events")
	note := func(format string, args ...any) {
		f, err := os.OpenFile(events, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		if err != nil {
			panic(err)
		}
		defer f.Close()
		fmt.Fprintf(f, "%s %s\n", role, fmt.Sprintf(format, args...))
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGUSR1)

	if slices.Contains(args, "--vmm=broken") {
		return fmt.Errorf("no assets; run `warren setup`")
	}
	if role == "server" {
		listener, err := net.Listen("tcp", flag("--listen"))
		if err != nil {
			return err
		}
		mux := http.NewServeMux()
		mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) {
			if seen, _ := os.ReadFile(events); strings.Count(string(seen), " started ") < 3 {
				http.Error(w, `{"code":503,"message":"no host yet"}`, http.StatusServiceUnavailable)
			}
		})
		mux.HandleFunc("POST /warren/v1/cluster/pause-all", func(w http.ResponseWriter, r *http.Request) {
			note("paused with %s", r.Header.Get("X-API-Key"))
			fmt.Fprint(w, `{"paused":1}`)
		})
		go func() { panic(http.Serve(listener, mux)) }()
		addresses := fmt.Sprintf(`{"api":"http://%s","cluster":"127.0.0.1:4242"}`, listener.Addr())
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, "admin.key"), []byte("e2b_00\n"), 0o600); err != nil {
			return err
		}
		if err := atomicfile.Write(filepath.Join(dir, "addresses.json"), []byte(addresses), 0o600); err != nil {
			return err
		}
	}
	fmt.Println("hello from", role)
	note("started %s; listen=%q dns=%q", strings.Join(args, " "), os.Getenv("WARREN_LISTEN"), os.Getenv("WARREN_DNS"))
	sig := <-signals
	fmt.Println("goodbye from", role)
	note("got %v", sig)
	return nil
}
