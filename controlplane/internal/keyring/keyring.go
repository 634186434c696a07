// Package keyring holds the key that encrypts secrets in the replicated state, and encrypts with it.
//
// The key is in a file on each node. Raft has only its ID, and so has a backup.
package keyring

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// FileName is that of the keys' file in a node's data directory.
const FileName = "secrets.key"

// linePrefix begins each line of the file, and holds the version of its format.
const linePrefix = "warren-secrets-1-"

// Key is secret.
type Key [32]byte

// ID names the key, and is no secret.
func (k Key) ID() string {
	sum := sha256.Sum256(append([]byte("warren key ID "), k[:]...))
	return hex.EncodeToString(sum[:8])
}

// MarshalText returns the key's line of the file.
func (k Key) MarshalText() ([]byte, error) { return hex.AppendEncode([]byte(linePrefix), k[:]), nil }

// UnmarshalText reverses MarshalText.
func (k *Key) UnmarshalText(line []byte) error {
	digits, ok := bytes.CutPrefix(line, []byte(linePrefix))
	raw, err := hex.DecodeString(string(digits))
	if !ok || err != nil || len(raw) != len(k) {
		return fmt.Errorf("a key is %q and %d hexadecimal digits", linePrefix, 2*len(k))
	}
	copy(k[:], raw)
	return nil
}

// Read returns the keys in a file.
func Read(path string) (keys []Key, _ error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	for line := range strings.FieldsSeq(strings.TrimPrefix(string(data), "\ufeff")) {
		var k Key
		if err := k.UnmarshalText([]byte(line)); err != nil {
			return nil, fmt.Errorf("%s is damaged, or is not a copy of %s: %w", path, FileName, err)
		}
		keys = append(keys, k)
	}
	return keys, nil
}

// Ring is a node's keys. One of them is the cluster's. There are others only if a leader offered one and was
// replaced before its commit: a node cannot tell which offer will stand, so it never drops a key.
type Ring struct {
	path  string
	store *state.Store
	// standIn is for Sign.
	standIn Key

	mu   sync.RWMutex
	keys []Key
}

// Open reads the file, which need not exist. The store says which key is the cluster's.
func Open(path string, store *state.Store) (*Ring, error) {
	keys, err := Read(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	r := &Ring{path: path, store: store, keys: keys}
	_, _ = rand.Read(r.standIn[:]) // never fails
	return r, nil
}

// Find returns the key with that ID.
func (r *Ring) Find(id string) (Key, bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, k := range r.keys {
		if k.ID() == id {
			return k, true
		}
	}
	return Key{}, false
}

// Add returns once the key is on the disk.
func (r *Ring) Add(k Key) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Contains(r.keys, k) {
		return nil
	}
	keys := append(slices.Clone(r.keys), k)
	var text []byte
	for _, k := range keys {
		line, _ := k.MarshalText() // never fails
		text = append(append(text, line...), '\n')
	}
	if err := atomicfile.Write(r.path, text, 0o600); err != nil {
		return fmt.Errorf("save the key for secrets: %w", err)
	}
	r.keys = keys
	return nil
}

// Candidate returns a saved key for a cluster that has none. It makes one only if the node has none either.
func (r *Ring) Candidate() (k Key, _ error) {
	r.mu.RLock()
	keys := r.keys
	r.mu.RUnlock()
	if len(keys) > 0 {
		return keys[0], nil
	}
	_, _ = rand.Read(k[:]) // never fails
	return k, r.Add(k)
}

// Current returns the cluster's key. The error is rpc.Unavailable.
func (r *Ring) Current() (Key, error) {
	record, ok := r.store.View().Secrets().Key()
	if !ok {
		return Key{}, rpc.Errorf(rpc.Unavailable, "the cluster has no key for secrets yet; it makes one once most of its nodes run this release")
	}
	k, ok := r.Find(record.ID)
	if !ok {
		return k, rpc.Errorf(rpc.Unavailable, "the leader lacks the key %s for secrets, and no other node has given it; "+
			"put a copy of %s in its data directory, and restart it", record.ID, FileName)
	}
	return k, nil
}
