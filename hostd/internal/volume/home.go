package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file makes a host a tree's home, and ends that. All of it needs the tree's place locked.

func (s *Site) newTree(id string) *tree {
	return &tree{
		dir: filepath.Join(s.localDir, id), legacyDir: filepath.Join(s.cfg.Dir, id), log: s.log(id), lease: s.cfg.Lease,
		cache: s.cache, maxEntries: maxEntries, uploads: uploads{sending: make(chan struct{}, 1)},
		holders: holders{lease: s.cfg.LockLease, renewed: map[string]time.Time{}},
	}
}

func (s *Site) log(id string) volumelog.Log { return volumelog.Log{Objects: s.cfg.Store, Volume: id} }

func (s *Site) stamp(c volumelog.Claim) string {
	return fmt.Sprintln(s.cfg.BootID, c.Epoch, c.Generation)
}

// reopen opens a tree whose claim is this host's, or returns ErrElsewhere.
func (s *Site) reopen(ctx context.Context, id string) (*tree, error) {
	t := s.newTree(id)
	claims, err := t.log.Claims(ctx)
	if err != nil {
		return nil, err
	}
	if len(claims) == 0 && s.cfg.Store.CheckMayDelete(ctx) != nil {
		return nil, ErrElsewhere // this may be the wrong store, so the host's files stay
	} else if len(claims) == 0 || claims[0].Host != s.cfg.Host {
		return nil, errors.Join(ErrElsewhere, os.RemoveAll(t.dir))
	}
	t.claim = claims[0]
	if stamp, _ := os.ReadFile(filepath.Join(t.dir, stampFile)); string(stamp) == s.stamp(t.claim) {
		if err = t.resume(); err == nil {
			return t, nil
		}
		s.cfg.Logger.Error("cannot use this host's files of a persistent volume; reading it from the store", "volume", id, "error", err)
	}
	return s.takeOver(ctx, id, hostrpc.PutVolumeRequest{Epoch: t.claim.Epoch})
}

// resume carries on with the files that an earlier hostd left.
func (t *tree) resume() error {
	_, err := os.Stat(filepath.Join(t.dir, indexFile)) // a lost index must not come back empty
	if err == nil {
		err = t.openIndex()
	}
	if err == nil {
		err = t.read(t.load)
	}
	if err != nil {
		return errors.Join(err, t.close())
	}
	return nil
}

// takeOver claims a tree and reads its index from the store. If the cluster may not take it from
// its home, the result is a read-only copy.
func (s *Site) takeOver(ctx context.Context, id string, req hostrpc.PutVolumeRequest) (*tree, error) {
	t := s.newTree(id)
	if !req.Create && !hasLegacy(t.legacyDir) {
		if whole, err := t.log.Whole(ctx); err != nil {
			return nil, err
		} else if !whole {
			return nil, rpc.Errorf(rpc.Damaged, "the files of volume %s are neither in the store nor on host %s", id, s.cfg.Host)
		}
	}
	switch claim, displaced, err := t.log.Take(ctx, req.Epoch, s.cfg.Host); {
	case errors.Is(err, rpc.Conflict):
	case err != nil:
		return nil, err
	// In its lease the former home may still serve. In as long again it stores what it has answered.
	case displaced && !await.Sleep(ctx, 2*s.cfg.Lease):
		return nil, rpc.Errorf(rpc.Unavailable, "the takeover of volume %s was interrupted: %v", id, ctx.Err())
	default:
		t.claim = claim
	}
	err := t.restore(ctx, req.Create)
	if err == nil && !t.readOnly() {
		err = os.WriteFile(filepath.Join(t.dir, stampFile), []byte(s.stamp(t.claim)), 0o600)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open volume %s: %w", id, err), t.close())
	}
	return t, nil
}

// restore makes the tree's files anew, and begins the claim's generation.
func (t *tree) restore(ctx context.Context, create bool) error {
	if err := errors.Join(os.RemoveAll(t.dir), os.MkdirAll(t.dir, 0o700), t.openIndex()); err != nil {
		return err
	}
	last, err := t.log.Load(ctx, func(records []byte) error {
		_, err := t.transact(func(x *index) error { return x.applyRecords(records) })
		return err
	})
	if err == nil && last == 0 {
		err = t.begin(ctx, create)
	}
	if err != nil {
		return err
	}
	_, err = t.transact(func(x *index) error {
		if t.readOnly() {
			x.write(progressBucket, storedKey, number(last))
			return nil
		}
		start := volumelog.Start(t.claim.Generation)
		if start <= last {
			return rpc.Errorf(rpc.Damaged, "the store has lost the claim of the volume's last home")
		}
		x.write(progressBucket, storedKey, number(start))
		x.write(lossesBucket, number(start), number(last))
		// An earlier home may have given out numbers of which the store knows nothing.
		nodes := x.Bucket(nodesBucket)
		return nodes.SetSequence(max(nodes.Sequence(), volumelog.Start(t.claim.Generation-1)))
	})
	if err == nil {
		err = t.read(t.load)
	}
	if err != nil || t.readOnly() {
		return err
	}
	if err = t.checkpoint(ctx); err == nil && create && !hasLegacy(t.legacyDir) {
		err = t.log.MarkWhole(ctx)
	}
	return err
}

// begin fills the index of a tree that the store has no checkpoint of.
func (t *tree) begin(ctx context.Context, create bool) error {
	switch whole, err := t.log.Whole(ctx); {
	case err != nil:
		return err
	case whole || t.readOnly():
	case hasLegacy(t.legacyDir):
		return t.importLegacy()
	case create:
		_, err := t.transact(func(x *index) error {
			x.makeRoot()
			return x.forgetChanges() // the checkpoint takes them
		})
		return err
	}
	return rpc.Errorf(rpc.Damaged, "its checkpoint is missing from the store")
}

// release stores what the tree has, and leaves it without a home, so that the next need not wait.
func (s *Site) release(ctx context.Context, p *place, id string) error {
	t, err := s.open(p, id)
	if errors.Is(err, ErrElsewhere) {
		return nil
	} else if err != nil {
		return err
	}
	if !t.readOnly() {
		if err := t.log.Objects.CheckMayDelete(ctx); err != nil {
			return err
		}
		if err := t.finish(ctx); err != nil {
			return err
		}
		if _, _, err := t.log.Take(ctx, t.claim.Epoch, volumelog.Nobody); err != nil {
			return err
		}
	}
	return errors.Join(p.close(), os.RemoveAll(t.dir))
}

// finish refuses further changes, and stores those that were made.
func (t *tree) finish(ctx context.Context) error {
	t.mu.Lock()
	t.ended.Store(true)
	t.mu.Unlock()
	return t.sync(ctx)
}
