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
	"github.com/warren-vm/warren/controlplane/internal/state"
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
	// keyRetry is how long it waits after a failure.
	keyRetry = 3 * time.Second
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

// keyKeeper does one node's part in that, and in the rule for certificates that rests on the key.
type keyKeeper struct {
	cfg   Config
	ring  *keyring.Ring
	store *state.Store
	raft  *consensus.Node
	// membership is held through each change of the set of nodes.
	membership *sync.Mutex
	// leads reports whether this node runs a leader.
	leads func() bool

	// A founder gets these only after it has adopted a key, for which it has no peers to ask.
	identity *pki.Identity
	peers    *http.Transport
}

func (k *keyKeeper) serve(w http.ResponseWriter, r *http.Request) error {
	id, err := k.identity.Admit(r.TLS, pki.Node)
	if err != nil {
		return err
	}
	if _, ok := k.raft.Member(id); !ok {
		return rpc.Errorf(rpc.Denied, "node %s is not a member of the cluster", id)
	}
	methods := http.NewServeMux()
	storeKey.Handle(methods, func(_ context.Context, key keyring.Key) (rpc.Empty, error) { return rpc.Empty{}, k.ring.Add(key) })
	readKey.Handle(methods, func(_ context.Context, keyID string) (keyring.Key, error) {
		key, ok := k.ring.Find(keyID)
		if !ok {
			return key, rpc.Errorf(rpc.NotFound, "node %s does not have it", k.raft.ID)
		}
		return key, nil
	})
	describeNode.Handle(methods, k.describe)
	methods.ServeHTTP(w, r)
	return nil
}

// askPeers calls all other nodes at once. It counts the voters for which ask succeeded, and joins the errors.
func (k *keyKeeper) askPeers(ctx context.Context, ask func(ctx context.Context, id string, peer rpc.Client) error) (voters int, failures error) {
	ctx, cancel := context.WithTimeout(ctx, keyCallTimeout)
	defer cancel()
	var mu sync.Mutex
	var calls sync.WaitGroup
	for _, m := range k.raft.Members() {
		if m.ID == k.raft.ID {
			continue
		}
		calls.Go(func() {
			err := ask(ctx, m.ID, rpc.Client{HTTP: &http.Client{Transport: k.peers}, Base: "https://" + m.Address})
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

// adopt gives a cluster that has no key one, and encrypts the logins that it has. Only a leader can. late is
// false if the cluster is new.
func (k *keyKeeper) adopt(ctx context.Context, late bool) error {
	if _, ok := k.store.View().Secrets().Key(); ok {
		return nil
	}
	k.membership.Lock()
	defer k.membership.Unlock()
	key, err := k.ring.Candidate()
	if err != nil {
		return err
	}
	others, failures := k.askPeers(ctx, func(ctx context.Context, _ string, peer rpc.Client) error {
		_, err := storeKey.Call(ctx, peer, key)
		return err
	})
	voters := 0
	for _, m := range k.raft.Members() {
		if m.Voter {
			voters++
		}
	}
	if 2*(others+1) <= voters {
		return fmt.Errorf("only %d of %d nodes have stored it: %w", others+1, voters, failures)
	}
	adoption, err := key.Adoption(k.store.View())
	if err != nil {
		return err
	}
	adoption.Key.Late = late
	if err := k.raft.Apply(adoption); err != nil {
		return err
	}
	k.cfg.Logger.Info("made the key for secrets; keep a copy of it apart from backups", "file", keyPath(k.cfg.DataDir), "id", key.ID())
	return nil
}

// fetch gets the cluster's key from another node, unless this one has it or there is none.
func (k *keyKeeper) fetch(ctx context.Context) error {
	record, exists := k.store.View().Secrets().Key()
	if _, has := k.ring.Find(record.ID); has || !exists {
		return nil
	}
	ctx, found := context.WithCancel(ctx)
	defer found()
	_, failures := k.askPeers(ctx, func(ctx context.Context, _ string, peer rpc.Client) error {
		key, err := readKey.Call(ctx, peer, record.ID)
		if errors.Is(err, rpc.NotFound) {
			return nil
		} else if err == nil {
			defer found()
			return k.ring.Add(key)
		}
		return err
	})
	if _, has := k.ring.Find(record.ID); has {
		return nil
	}
	// The failures are not wrapped, since their codes would pass for the cluster's refusal of this node.
	if failures != nil {
		return fmt.Errorf("%s lacks the key %s, and no other node gave it: %s", keyPath(k.cfg.DataDir), record.ID, failures.Error())
	}
	return fmt.Errorf("%s lacks the key %s, and %w", keyPath(k.cfg.DataDir), record.ID, errKeyLost)
}

// keep calls check until ctx ends.
func (k *keyKeeper) keep(ctx context.Context) {
	var complained time.Time
	for rest := keyCheck; await.Sleep(ctx, rest); {
		err := k.check(ctx)
		if err == nil || errors.Is(err, consensus.ErrNotLeader) {
			rest = keyCheck
			continue
		}
		if rest = keyRetry; ctx.Err() == nil && time.Since(complained) > time.Minute {
			complained = time.Now()
			k.cfg.Logger.Warn("cannot set up the protection of secrets yet", "error", err)
		}
	}
}

// check sees to it that the cluster and this node have the key and the rule for certificates, and erases the plain
// text that an earlier release left on the disk.
func (k *keyKeeper) check(ctx context.Context) error {
	err := k.fetch(ctx)
	if err == nil && k.leads() {
		if err = k.adopt(ctx, true); err == nil {
			err = k.establishTrust(ctx)
		}
	}
	err = errors.Join(err, k.requireTrust())
	if record, _ := k.store.View().Secrets().Key(); record.Late {
		err = errors.Join(err, k.raft.ScrubOnce())
	}
	return err
}

func watchSecrets(ctx context.Context, l *leader.Leader, req hostrpc.WantedSecrets) (hostrpc.SecretList, error) {
	return l.Secrets.Watch(ctx, callerOf(ctx), req.Wanted)
}

func signProxy(ctx context.Context, l *leader.Leader, key hostrpc.ProxyKey) (hostrpc.ProxyCertificate, error) {
	return l.Secrets.SignProxy(callerOf(ctx), key)
}
