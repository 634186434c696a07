package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/keyring"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

// This file gives every node the key that encrypts secrets. The key cannot travel in the log, so nodes hand it
// to each other. A majority has it before the log names it, so any later leader can reach a node that has it.

const (
	// keyCheck is how often a node looks whether it has something to do about the key.
	keyCheck = time.Second
	// keyCallTimeout is how long the other nodes get to answer.
	keyCallTimeout = 2 * time.Second
)

// Every node serves these itself, whoever leads, and only to the cluster's nodes.
const (
	keyMethods = "/node/v1/secrets-key/"
	// storeKey has the node save a key that the leader is about to adopt.
	storeKey rpc.Method[keyring.Key, rpc.Empty] = keyMethods + "store"
	// readKey returns the key with that ID.
	readKey rpc.Method[string, keyring.Key] = keyMethods + "read"
)

var errKeyLost = errors.New("no other node has it")

func (n *node) serveKeys(w http.ResponseWriter, r *http.Request) error {
	id, err := n.identity.Admit(r.TLS, pki.Node)
	if err != nil {
		return err
	}
	if _, ok := n.raft.Member(id); !ok {
		return rpc.Errorf(rpc.Denied, "node %s is not a member of the cluster", id)
	}
	methods := http.NewServeMux()
	storeKey.Handle(methods, func(_ context.Context, k keyring.Key) (rpc.Empty, error) { return rpc.Empty{}, n.keys.Add(k) })
	readKey.Handle(methods, func(_ context.Context, keyID string) (keyring.Key, error) {
		k, ok := n.keys.Find(keyID)
		if !ok {
			return k, rpc.Errorf(rpc.NotFound, "node %s does not have it", n.raft.ID)
		}
		return k, nil
	})
	methods.ServeHTTP(w, r)
	return nil
}

// askPeers calls all other nodes at once. It counts the voters for which ask succeeded, and joins the errors.
func (n *node) askPeers(ctx context.Context, ask func(context.Context, rpc.Client) error) (voters int, failures error) {
	ctx, cancel := context.WithTimeout(ctx, keyCallTimeout)
	defer cancel()
	var mu sync.Mutex
	var calls sync.WaitGroup
	for _, m := range n.raft.Members() {
		if m.ID == n.raft.ID {
			continue
		}
		calls.Go(func() {
			err := ask(ctx, rpc.Client{HTTP: &http.Client{Transport: n.peers}, Base: "https://" + m.Address})
			mu.Lock()
			defer mu.Unlock()
			if failures = errors.Join(failures, err); err == nil && m.Voter {
				voters++
			}
		})
	}
	calls.Wait()
	return voters, failures
}

// adoptKey gives a cluster that has no key one, and encrypts the logins that it has. Only a leader can. late is
// false if the cluster is new.
func (n *node) adoptKey(ctx context.Context, late bool) error {
	if _, ok := n.store.View().Secrets().Key(); ok {
		return nil
	}
	n.membership.Lock()
	defer n.membership.Unlock()
	key, err := n.keys.Candidate()
	if err != nil {
		return err
	}
	others, failures := n.askPeers(ctx, func(ctx context.Context, peer rpc.Client) error {
		_, err := storeKey.Call(ctx, peer, key)
		return err
	})
	voters := 0
	for _, m := range n.raft.Members() {
		if m.Voter {
			voters++
		}
	}
	if 2*(others+1) <= voters {
		return fmt.Errorf("only %d of %d nodes have stored it: %w", others+1, voters, failures)
	}
	adoption, err := key.Adoption(n.store.View())
	if err != nil {
		return err
	}
	adoption.Key.Late = late
	if err := n.raft.Apply(adoption); err != nil {
		return err
	}
	n.cfg.Logger.Info("made the key for secrets; keep a copy of it apart from backups", "file", keyPath(n.cfg.DataDir), "id", key.ID())
	return nil
}

// fetchKey gets the cluster's key from another node, unless this one has it or there is none.
func (n *node) fetchKey(ctx context.Context) error {
	record, exists := n.store.View().Secrets().Key()
	if _, has := n.keys.Find(record.ID); has || !exists {
		return nil
	}
	ctx, found := context.WithCancel(ctx)
	defer found()
	_, failures := n.askPeers(ctx, func(ctx context.Context, peer rpc.Client) error {
		key, err := readKey.Call(ctx, peer, record.ID)
		if errors.Is(err, rpc.NotFound) {
			return nil
		} else if err == nil {
			defer found()
			return n.keys.Add(key)
		}
		return err
	})
	if _, has := n.keys.Find(record.ID); has {
		return nil
	}
	// The failures are not wrapped, since their codes would pass for the cluster's refusal of this node.
	if failures != nil {
		return fmt.Errorf("%s lacks the key %s, and no other node gave it: %s", keyPath(n.cfg.DataDir), record.ID, failures.Error())
	}
	return fmt.Errorf("%s lacks the key %s, and %w", keyPath(n.cfg.DataDir), record.ID, errKeyLost)
}

// keepKey sees to it that the cluster and this node have the key, and erases the plain text that an earlier release
// left on the disk, until ctx ends.
func (n *node) keepKey(ctx context.Context) {
	for rest := keyCheck; await.Sleep(ctx, rest); {
		err := n.fetchKey(ctx)
		if l, _ := n.leading(); l != nil && err == nil {
			err = n.adoptKey(ctx, true)
		}
		if record, _ := n.store.View().Secrets().Key(); record.Late {
			err = errors.Join(err, n.raft.ScrubOnce())
		}
		if err == nil || errors.Is(err, consensus.ErrNotLeader) {
			rest = keyCheck
		} else if ctx.Err() == nil {
			n.cfg.Logger.Warn("cannot set up the encryption of secrets yet", "error", err)
			rest = min(2*rest, 30*time.Second)
		}
	}
}

func watchSecrets(ctx context.Context, l *leader.Leader, req hostrpc.WantedSecrets) (hostrpc.SecretList, error) {
	return l.Secrets.Watch(ctx, callerOf(ctx), req.Wanted)
}

func signProxy(ctx context.Context, l *leader.Leader, key hostrpc.ProxyKey) (hostrpc.ProxyCertificate, error) {
	return l.Secrets.SignProxy(callerOf(ctx), key)
}
