package volume

import (
	"bytes"
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// maxWaitingSegments is how many full segments can wait for the store before writers do too.
	maxWaitingSegments = 8
	// maxWaitingTime is how long a change can wait for the store before further changes wait for it.
	maxWaitingTime = 3 * time.Second
)

// uploads is how far a tree's changes have got.
type uploads struct {
	// newest is the position of the last change, and stored the last that the store has for certain.
	newest, stored atomic.Uint64
	// sending is taken to send segments. Those who wait for it are served together.
	sending chan struct{}
	// flushing says that the site is sending for the tree.
	flushing atomic.Bool
	// ended says that the claim is gone, or that a read-only copy need not be one any more.
	ended atomic.Bool

	timesMu sync.Mutex
	// waitingSince is no later than the oldest change that is not stored. checkedAt is when the last
	// successful check of the claim began.
	waitingSince, checkedAt time.Time
}

// noteChange needs mu locked.
func (u *uploads) noteChange(position uint64) {
	u.timesMu.Lock()
	defer u.timesMu.Unlock()
	if u.newest.Swap(position) == u.stored.Load() {
		u.waitingSince = time.Now()
	}
}

func (u *uploads) waiting() bool { return u.newest.Load() > u.stored.Load() }

func (u *uploads) sinceCheck() time.Duration {
	u.timesMu.Lock()
	defer u.timesMu.Unlock()
	return time.Since(u.checkedAt)
}

// checkClaim renews the tree's lease. A read-only copy ends once its cluster may take the volume over.
func (t *tree) checkClaim(ctx context.Context) (err error) {
	began := time.Now()
	if !t.readOnly() {
		err = t.log.Check(ctx, t.claim)
	} else if err = t.log.Objects.CheckMayDelete(ctx); err == nil {
		err = volumelog.ErrFenced
	} else if errors.Is(err, rpc.Conflict) {
		err = nil
	}
	t.timesMu.Lock()
	defer t.timesMu.Unlock()
	if errors.Is(err, volumelog.ErrFenced) {
		t.ended.Store(true)
	} else if err == nil && began.After(t.checkedAt) {
		t.checkedAt = began
	}
	return err
}

// admit returns nil only while no other host can be serving the tree: a successor waits out the lease.
func (t *tree) admit(ctx context.Context) error {
	if t.ended.Load() {
		return volumelog.ErrFenced
	} else if t.sinceCheck() < t.lease {
		return nil
	}
	return t.checkClaim(ctx)
}

// admitChange also waits for a store that is behind. That bounds the home's own files, and what is
// lost with them.
func (t *tree) admitChange(ctx context.Context) error {
	if err := t.admit(ctx); err != nil {
		return err
	} else if t.readOnly() {
		return syscall.EROFS
	}
	t.timesMu.Lock()
	behind := t.newest.Load() > t.stored.Load()+maxWaitingSegments || t.waiting() && time.Since(t.waitingSince) > maxWaitingTime
	t.timesMu.Unlock()
	if behind {
		return t.sync(ctx)
	}
	return nil
}

// sync returns once every change so far is in the store, where any successor will find it.
func (t *tree) sync(ctx context.Context) error {
	for through := t.newest.Load(); t.stored.Load() < through; {
		select {
		case t.sending <- struct{}{}:
		case <-ctx.Done():
			return rpc.Errorf(rpc.Unavailable, "the store has not taken the volume's changes: %v", ctx.Err())
		}
		var err error
		if t.stored.Load() < through {
			err = t.send(ctx)
		}
		if <-t.sending; err != nil {
			return err
		}
	}
	return nil
}

// send stores the oldest segments that wait, the open one included. It needs sending.
func (t *tree) send(ctx context.Context) error {
	var records [][]byte
	var sealedAt time.Time
	stored := t.stored.Load()
	err := t.exclusive(func() error {
		if err := t.seal(); err != nil {
			return err
		}
		if t.newest.Load() <= stored+2*maxWaitingSegments {
			sealedAt = time.Now()
		}
		return t.read(func(x *index) error {
			for position := stored + 1; position <= min(t.newest.Load(), stored+2*maxWaitingSegments); position++ {
				records = append(records, bytes.Clone(x.Bucket(sealedBucket).Get(number(position))))
			}
			return nil
		})
	})
	if err != nil {
		return err
	}
	var puts errgroup.Group
	puts.SetLimit(maxWaitingSegments)
	copies := make([]*cached, len(records))
	for i := range records {
		position := stored + 1 + uint64(i)
		puts.Go(func() error {
			data, err := t.sealedData(position)
			if err != nil {
				return err
			}
			copies[i] = describeCopy(t.segmentPath(position), data)
			return t.log.PutSegment(ctx, position, stored, data, records[i])
		})
	}
	if err := puts.Wait(); err != nil {
		return err
	}
	if err := t.checkClaim(ctx); err != nil {
		return err
	}
	return t.exclusive(func() error { return t.noteStored(copies, sealedAt) })
}

// sealedData returns nothing for a segment that has only records.
func (t *tree) sealedData(position uint64) ([]byte, error) {
	data, err := os.ReadFile(t.segmentPath(position))
	if errors.Is(err, os.ErrNotExist) {
		missing := err
		err = t.view(func(x *index) error {
			if x.segmentUse(position).Live > 0 {
				return missing
			}
			return nil
		})
	}
	return data, err
}

// noteStored hands the files of the segments that were just stored to the cache. Unless sealedAt is
// zero, every change that still waits came after it. It needs mu locked.
func (t *tree) noteStored(copies []*cached, sealedAt time.Time) error {
	first, last := t.stored.Load()+1, t.stored.Load()+uint64(len(copies))
	_, err := t.transact(func(x *index) error {
		for position := first; position <= last; position++ {
			x.write(sealedBucket, number(position), nil)
		}
		x.write(progressBucket, storedKey, number(last))
		return nil
	})
	if err != nil {
		return err
	}
	t.timesMu.Lock()
	if t.stored.Store(last); !sealedAt.IsZero() {
		t.waitingSince = sealedAt
	}
	t.timesMu.Unlock()
	for _, c := range copies {
		t.cache.add(c)
	}
	return nil
}
