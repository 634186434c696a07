package consensus

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/ensure"
)

// leadOnce opens a node, calls f once it leads, and closes it.
func leadOnce(t *testing.T, dir string, port int, f func(n *Node, view state.View, term uint64)) error {
	store, began := state.NewStore(), time.Now()
	n := ensure.Value(Open(dir, store, newArchive(t), NewStream(fmt.Sprint("127.0.0.1:", port)), slog.New(slog.DiscardHandler)))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := n.Lead(ctx, func(_ context.Context, term uint64) error {
		t.Logf("leading after %v", time.Since(began))
		f(n, store.View(), term)
		cancel()
		return nil
	})
	return errors.Join(err, n.Close())
}

func addHost(id string) state.Command { return state.AddHost{Host: state.Host{ID: id}} }

func TestANodeComesBackFromItsSnapshotAndLogOnAnotherPort(t *testing.T) {
	dir := t.TempDir()
	var id string
	var firstTerm uint64
	ensure.NoError(t, leadOnce(t, dir, 1001, func(n *Node, _ state.View, term uint64) {
		id, firstTerm = n.ID, term
		ensure.NoError(t, errors.Join(n.Apply(addHost("saved")), n.raft.Snapshot().Error(), n.Apply(addHost("logged"))))
		if err := n.Apply(state.DeletePool{ID: "nosuch"}); !errors.Is(err, rpc.NotFound) {
			t.Errorf("a refused command gives %v", err)
		}
	}))
	ensure.NoError(t, leadOnce(t, dir, 1002, func(n *Node, view state.View, term uint64) {
		if hosts := slices.Collect(view.Hosts().All()); len(hosts) != 2 || n.ID != id || term <= firstTerm {
			t.Errorf("node %s has %v in term %d, and was %s in term %d", n.ID, hosts, term, id, firstTerm)
		}
		if servers := n.raft.GetConfiguration().Configuration().Servers; len(servers) != 1 || servers[0].Address != "127.0.0.1:1002" {
			t.Errorf("the configuration is %v", servers)
		}
	}))
}

func TestANodeStopsAtAnEntryThatItCannotRead(t *testing.T) {
	dir := t.TempDir()
	_ = leadOnce(t, dir, 1001, func(n *Node, _ state.View, _ uint64) {
		ensure.NoError(t, n.raft.Apply([]byte(`{"version":99}`), 0).Error())
	})
	err := leadOnce(t, dir, 1001, func(*Node, state.View, uint64) { t.Error("it leads without all of its log") })
	if err == nil || !strings.Contains(err.Error(), "version 99") {
		t.Errorf("got %v", err)
	}
}

func TestALeaderWhoseFirstCommitFailsStillServes(t *testing.T) {
	n := ensure.Value(Open(t.TempDir(), state.NewStore(), newArchive(t), NewStream("127.0.0.1:1001"), slog.New(slog.DiscardHandler)))
	defer n.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	failures := []error{ErrNotLeader, ErrUnknownOutcome}
	served := errors.New("served")
	err := n.Lead(ctx, func(context.Context, uint64) (err error) {
		if len(failures) == 0 {
			return served
		}
		err, failures = failures[0], failures[1:]
		return err
	})
	ensure.Error(t, err, served, "")
}

func TestOnlyNodesSpeakRaft(t *testing.T) {
	authority := ensure.Value(pki.NewAuthority("c"))
	listening := NewStream("")
	server := httptest.NewUnstartedServer(nil)
	listening.SetIdentity(ensure.Value(authority.Issue(pki.Node, "n1")))
	server.TLS = listening.identity.Load().ClusterTLS()
	server.TLS.NextProtos = []string{Protocol}
	server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){Protocol: listening.ServeConn}
	server.StartTLS()
	defer server.Close()
	defer listening.Close()
	go func() {
		for c, err := listening.Accept(); err == nil; c, err = listening.Accept() {
			_, _ = io.WriteString(c, "welcome")
			c.Close()
		}
	}()
	for role, want := range map[pki.Role]string{pki.Node: "welcome", pki.Host: ""} {
		dialing := NewStream("")
		dialing.SetIdentity(ensure.Value(authority.Issue(role, "m2")))
		c := ensure.Value(dialing.Dial(raft.ServerAddress(server.Listener.Addr().String()), time.Minute))
		if got, _ := io.ReadAll(c); string(got) != want {
			t.Errorf("a %s reads %q, want %q", role, got, want)
		}
		c.Close()
	}
}
