package store

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestEveryOperationNoticesThatTheStoreWasExchanged(t *testing.T) {
	ctx := t.Context()
	for name, operation := range map[string]func(*Store) error{
		"Put":    func(s *Store) error { return s.Put(ctx, "layers/a", nil) },
		"Get":    func(s *Store) error { return ensure.ErrorOf(s.Get(ctx, "layers/a", 1)) },
		"ReadAt": func(s *Store) error { return s.ReadAt(ctx, "layers/a", make([]byte, 1), 0) },
		"List":   func(s *Store) error { return ensure.ErrorOf(s.List(ctx, "layers/")) },
		"Delete": func(s *Store) error { return s.Delete(ctx, []Object{{Key: "layers/a"}}) },
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			s := ensure.Value(Open(ctx, dir, time.Second))
			ensure.NoError(t, s.Claim(ctx, "cluster"))
			s.Expect(hostrpc.ClusterStore{ID: ensure.Value(s.Identify(ctx))})
			ensure.NoError(t, os.Remove(filepath.Join(dir, identityKey)))
			ensure.Error(t, operation(s), rpc.Unavailable, "is not the cluster's")
		})
	}
}
