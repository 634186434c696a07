package egress

import (
	"context"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == Subcommand { // as a Client starts it
		if err := Serve(context.Background(), os.Args[2]); err != nil {
			panic(err)
		}
		return
	}
	m.Run()
}

// The guests here have rules that need no proxy, so nothing listens in the test's own namespace.
func TestAnUpgradeReplacesTheProcessAndKeepsTheLogs(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root, as the process does")
	}
	cfg := Config{Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler)}
	earlier := ensure.Value(Open(t.Context(), cfg))
	copied := filepath.Join(cfg.Dir, "earlier")
	ensure.NoError(t, os.WriteFile(copied, ensure.Value(os.ReadFile(self)), 0o700))
	old := exec.CommandContext(t.Context(), copied, Subcommand, cfg.Dir)
	ready := ensure.Value(old.StdoutPipe())
	ensure.NoError(t, old.Start())
	_, _ = io.Copy(io.Discard, ready)

	spec := Spec{Namespace: "/proc/self/ns/net"}
	ns := ensure.Value(os.Open(spec.Namespace))
	defer ns.Close()
	spec.ID = ensure.Value(IDOf(ns))
	line := hostrpc.EgressLine{Protocol: "tls", Name: "a.test", Port: 443, Count: 2, SentBytes: 7}
	ensure.Value(call(t.Context(), earlier, setGuest, setRequest{Spec: spec, Log: []hostrpc.EgressLine{line}}))

	c := ensure.Value(Open(t.Context(), cfg))
	t.Cleanup(func() { ensure.NoError(t, c.end()) })
	ensure.NoError(t, old.Wait(), c.Set(spec))
	if lines, err := c.Log(t.Context(), spec.ID); err != nil || len(lines) != 1 || lines[0].String() != line.String() {
		t.Errorf("got %q (%v), want %q", lines, err, line)
	}

	// A hostd of the same program keeps the process, and removes the guests that it does not adopt.
	next := ensure.Value(Open(t.Context(), cfg))
	ensure.Value(next.Log(t.Context(), spec.ID))
	next.removeInherited()
	_, err := next.Log(t.Context(), spec.ID)
	ensure.Error(t, err, rpc.NotFound, "does not have the sandbox")
}
