package controlplane

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/keyring"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// RestoreOptions say what a restore does about the key that encrypts a backup's secrets.
type RestoreOptions struct {
	// KeyFile is a copy of secrets.key, from the data directory of any of the old cluster's nodes.
	KeyFile string
	// WithoutSecrets gives up what is encrypted, if the key is missing.
	WithoutSecrets bool
}

func keyPath(dataDir string) string { return filepath.Join(dataDir, keyring.FileName) }

// restoreKey leaves a key in the data directory that fits the restored state: the backup's own if it is at hand,
// and otherwise a new one. It writes nothing if it refuses.
func restoreKey(dataDir string, store *state.Store, opts RestoreOptions) error {
	ring, err := keyring.Open(keyPath(dataDir), store)
	if err != nil {
		return err
	}
	var given []keyring.Key
	if opts.KeyFile != "" {
		if given, err = keyring.Read(opts.KeyFile); err != nil {
			return err
		}
	}
	record, encrypted := store.View().Secrets().Key()
	if _, has := ring.Find(record.ID); has {
		return nil
	}
	i := slices.IndexFunc(given, func(k keyring.Key) bool { return k.ID() == record.ID })
	if i < 0 && encrypted {
		if opts.KeyFile != "" {
			return fmt.Errorf("%s does not hold the backup's key, whose ID is %s; it may be of another cluster", opts.KeyFile, record.ID)
		}
		if uses := store.View().Secrets().KeyUses(); uses != (state.KeyUses{}) && !opts.WithoutSecrets {
			return fmt.Errorf("the backup holds %d secrets, %d registry logins and the header rules or proxy passwords of %d sandboxes and pools, "+
				"which need the key %s.\nThat key is not in the backup. It is in the file %s, in the data directory of each of the old cluster's nodes: give a copy "+
				"with --key-file.\nIf every copy is lost, --without-secrets restores all the rest", uses.Secrets, uses.Logins, uses.Rules, record.ID, keyring.FileName)
		}
	}
	if err := os.MkdirAll(dataDir, 0o700); err != nil {
		return err
	}
	if i >= 0 {
		return ring.Add(given[i])
	}
	// The token may name the endorser of the old key. The node writes another when it starts.
	if err := os.Remove(filepath.Join(dataDir, tokenFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// The backup is older than the key. Hosts may obey only nodes that have it.
	if len(given) > 0 {
		if err := ring.Add(given[0]); err != nil {
			return err
		}
	}
	if err := store.Apply(state.ForgetSecretsKey{}); err != nil {
		return err
	}
	// Here and not at the first start, so that an old backup's logins never reach the new node's disk in plain text.
	key, err := ring.Candidate()
	if err != nil {
		return err
	}
	adoption, err := key.Adoption(store.View())
	if err != nil {
		return err
	}
	return store.Apply(adoption)
}
