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

// This file makes a host a volume's home, and ends that. Callers hold the volume's handle.

func (s *Server) newVolume(id string) *volume {
	return &volume{
		dir: filepath.Join(s.localDir, id), legacyDir: filepath.Join(s.cfg.Dir, id), log: s.log(id), lease: s.cfg.Lease,
		cache: s.cache, maxEntries: maxEntries, uploads: uploads{sending: make(chan struct{}, 1)},
		holders: holders{lease: s.cfg.LockLease, renewed: map[string]time.Time{}},
	}
}

func (s *Server) log(id string) volumelog.Log { return volumelog.Log{Objects: s.cfg.Store, Volume: id} }

func (s *Server) stamp(c volumelog.Claim) string {
	return fmt.Sprintln(s.cfg.BootID, c.Epoch, c.Generation)
}

// reopen opens a volume whose claim is this host's, or returns ErrElsewhere.
func (s *Server) reopen(ctx context.Context, id string) (*volume, error) {
	v := s.newVolume(id)
	claims, err := v.log.Claims(ctx)
	if err != nil {
		return nil, err
	}
	if len(claims) == 0 && s.cfg.Store.CheckMayDelete(ctx) != nil {
		return nil, ErrElsewhere // this may be the wrong store, so the host's files stay
	} else if len(claims) == 0 || claims[0].Host != s.cfg.Host {
		return nil, errors.Join(ErrElsewhere, os.RemoveAll(v.dir))
	}
	v.claim = claims[0]
	if stamp, _ := os.ReadFile(filepath.Join(v.dir, stampFile)); string(stamp) == s.stamp(v.claim) {
		if err = v.resume(); err == nil {
			return v, nil
		}
		s.cfg.Logger.Error("cannot use this host's files of a persistent volume; reading it from the store", "volume", id, "error", err)
	}
	return s.takeOver(ctx, id, hostrpc.PutVolumeRequest{Epoch: v.claim.Epoch})
}

// resume carries on with the files that an earlier hostd left.
func (v *volume) resume() error {
	_, err := os.Stat(filepath.Join(v.dir, indexFile)) // a lost index must not come back empty
	if err == nil {
		err = v.openIndex()
	}
	if err == nil {
		err = v.read(v.load)
	}
	if err != nil {
		return errors.Join(err, v.close())
	}
	return nil
}

// takeOver claims a volume and reads its index from the store. If the cluster may not take it from
// its home, the result is a read-only copy.
func (s *Server) takeOver(ctx context.Context, id string, req hostrpc.PutVolumeRequest) (*volume, error) {
	v := s.newVolume(id)
	if !req.Create && !hasLegacy(v.legacyDir) {
		if whole, err := v.log.Whole(ctx); err != nil {
			return nil, err
		} else if !whole {
			return nil, rpc.Errorf(rpc.Damaged, "the files of volume %s are neither in the store nor on host %s", id, s.cfg.Host)
		}
	}
	switch claim, displaced, err := v.log.Take(ctx, req.Epoch, s.cfg.Host); {
	case errors.Is(err, rpc.Conflict):
	case err != nil:
		return nil, err
	// The former home may serve for one more lease, and needs as long again to store what it has answered.
	case displaced && !await.Sleep(ctx, 2*s.cfg.Lease):
		return nil, rpc.Errorf(rpc.Unavailable, "the takeover of volume %s was interrupted: %v", id, ctx.Err())
	default:
		v.claim = claim
	}
	err := v.restore(ctx, req.Create)
	if err == nil && !v.readOnly() {
		err = os.WriteFile(filepath.Join(v.dir, stampFile), []byte(s.stamp(v.claim)), 0o600)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open volume %s: %w", id, err), v.close())
	}
	return v, nil
}

// restore makes the volume's files anew, and begins the claim's generation.
func (v *volume) restore(ctx context.Context, create bool) error {
	if err := errors.Join(os.RemoveAll(v.dir), os.MkdirAll(v.dir, 0o700), v.openIndex()); err != nil {
		return err
	}
	last, err := v.log.Load(ctx, func(records []byte) error {
		_, err := v.transact(func(x *index) error { return x.applyRecords(records) })
		return err
	})
	if err == nil && last == 0 {
		err = v.begin(ctx, create)
	}
	if err != nil {
		return err
	}
	_, err = v.transact(func(x *index) error {
		if v.readOnly() {
			x.write(progressBucket, storedKey, number(last))
			return nil
		}
		start := volumelog.Start(v.claim.Generation)
		if start <= last {
			return rpc.Errorf(rpc.Damaged, "the store has lost the claim of the volume's last home")
		}
		x.write(progressBucket, storedKey, number(start))
		x.write(lossesBucket, number(start), number(last))
		// Skip ahead: an earlier home may have given out file numbers that never reached the store.
		nodes := x.Bucket(nodesBucket)
		return nodes.SetSequence(max(nodes.Sequence(), volumelog.Start(v.claim.Generation-1)))
	})
	if err == nil {
		err = v.read(v.load)
	}
	if err != nil || v.readOnly() {
		return err
	}
	if err = v.checkpoint(ctx); err == nil && create && !hasLegacy(v.legacyDir) {
		err = v.log.MarkWhole(ctx)
	}
	return err
}

// begin fills the index of a volume that the store has no checkpoint of.
func (v *volume) begin(ctx context.Context, create bool) error {
	switch whole, err := v.log.Whole(ctx); {
	case err != nil:
		return err
	case whole || v.readOnly():
	case hasLegacy(v.legacyDir):
		return v.importLegacy()
	case create:
		_, err := v.transact(func(x *index) error {
			x.makeRoot()
			return x.forgetChanges() // the checkpoint takes them
		})
		return err
	}
	return rpc.Errorf(rpc.Damaged, "its checkpoint is missing from the store")
}

// release stores what the volume has, and leaves it without a home, so that the next need not wait.
func (s *Server) release(ctx context.Context, h *handle, id string) error {
	v, err := s.open(h, id)
	if errors.Is(err, ErrElsewhere) {
		return nil
	} else if err != nil {
		return err
	}
	if !v.readOnly() {
		if err := v.log.Objects.CheckMayDelete(ctx); err != nil {
			return err
		}
		if err := v.finish(ctx); err != nil {
			return err
		}
		if _, _, err := v.log.Take(ctx, v.claim.Epoch, volumelog.Nobody); err != nil {
			return err
		}
	}
	return errors.Join(h.close(), os.RemoveAll(v.dir))
}

// finish refuses further changes, and stores those that were made.
func (v *volume) finish(ctx context.Context) error {
	v.mu.Lock()
	v.ended.Store(true)
	v.mu.Unlock()
	return v.sync(ctx)
}
