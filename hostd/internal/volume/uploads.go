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

// uploads is how far a volume's changes have got.
type uploads struct {
	// newest is the position of the last change, and stored the last that the store has for certain.
	newest, stored atomic.Uint64
	// sending is a lock, held to send segments. One send serves all who wait for it.
	sending chan struct{}
	// flushing says that Server.Run is sending the volume's changes.
	flushing atomic.Bool
	// ended says that the volume must be reopened: its claim is gone, or it is a read-only copy that may now be claimed.
	ended atomic.Bool

	timesMu sync.Mutex
	// waitingSince is no later than the oldest change that is not stored. checkedAt is when the last
	// successful check of the claim began.
	waitingSince, checkedAt time.Time
}

// noteChange records a change at a position. The caller holds mu for writing.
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

// checkClaim renews the volume's lease. A read-only copy ends once its cluster may take the volume over.
func (v *volume) checkClaim(ctx context.Context) (err error) {
	began := time.Now()
	if !v.readOnly() {
		err = v.log.Check(ctx, v.claim)
	} else if err = v.log.Objects.CheckMayDelete(ctx); err == nil {
		err = volumelog.ErrFenced
	} else if errors.Is(err, rpc.Conflict) {
		err = nil
	}
	v.timesMu.Lock()
	defer v.timesMu.Unlock()
	if errors.Is(err, volumelog.ErrFenced) {
		v.ended.Store(true)
	} else if err == nil && began.After(v.checkedAt) {
		v.checkedAt = began
	}
	return err
}

// admit returns nil only while no other host can be serving the volume. It relies on the next home waiting out the lease.
func (v *volume) admit(ctx context.Context) error {
	if v.ended.Load() {
		return volumelog.ErrFenced
	} else if v.sinceCheck() < v.lease {
		return nil
	}
	return v.checkClaim(ctx)
}

// admitChange also waits for a store that is behind. That bounds the home's own files, and what is
// lost with them.
func (v *volume) admitChange(ctx context.Context) error {
	if err := v.admit(ctx); err != nil {
		return err
	} else if v.readOnly() {
		return syscall.EROFS
	}
	v.timesMu.Lock()
	behind := v.newest.Load() > v.stored.Load()+maxWaitingSegments || v.waiting() && time.Since(v.waitingSince) > maxWaitingTime
	v.timesMu.Unlock()
	if behind {
		return v.sync(ctx)
	}
	return nil
}

// sync returns once every change so far is in the store, where any successor will find it.
func (v *volume) sync(ctx context.Context) error {
	for through := v.newest.Load(); v.stored.Load() < through; {
		select {
		case v.sending <- struct{}{}:
		case <-ctx.Done():
			return rpc.Errorf(rpc.Unavailable, "the store has not taken the volume's changes: %v", ctx.Err())
		}
		var err error
		if v.stored.Load() < through {
			err = v.send(ctx)
		}
		if <-v.sending; err != nil {
			return err
		}
	}
	return nil
}

// send stores the oldest segments that wait, the open one included. The caller holds sending.
func (v *volume) send(ctx context.Context) error {
	var records [][]byte
	var sealedAt time.Time
	stored := v.stored.Load()
	err := v.exclusive(func() error {
		if err := v.seal(); err != nil {
			return err
		}
		if v.newest.Load() <= stored+2*maxWaitingSegments {
			sealedAt = time.Now()
		}
		return v.read(func(x *index) error {
			for position := stored + 1; position <= min(v.newest.Load(), stored+2*maxWaitingSegments); position++ {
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
			data, err := v.sealedData(position)
			if err != nil {
				return err
			}
			copies[i] = describeCopy(v.segmentPath(position), data)
			return v.log.PutSegment(ctx, position, stored, data, records[i])
		})
	}
	if err := puts.Wait(); err != nil {
		return err
	}
	if err := v.checkClaim(ctx); err != nil {
		return err
	}
	return v.exclusive(func() error { return v.noteStored(copies, sealedAt) })
}

// sealedData returns a sealed segment's bytes of files, or nothing if it has only records.
func (v *volume) sealedData(position uint64) ([]byte, error) {
	data, err := os.ReadFile(v.segmentPath(position))
	if errors.Is(err, os.ErrNotExist) {
		missing := err
		err = v.view(func(x *index) error {
			if x.segmentUse(position).Live > 0 {
				return missing
			}
			return nil
		})
	}
	return data, err
}

// noteStored hands the files of the segments that were just stored to the cache. Unless sealedAt is
// zero, every change that still waits came after it. The caller holds mu for writing.
func (v *volume) noteStored(copies []*cached, sealedAt time.Time) error {
	first, last := v.stored.Load()+1, v.stored.Load()+uint64(len(copies))
	_, err := v.transact(func(x *index) error {
		for position := first; position <= last; position++ {
			x.write(sealedBucket, number(position), nil)
		}
		x.write(progressBucket, storedKey, number(last))
		return nil
	})
	if err != nil {
		return err
	}
	v.timesMu.Lock()
	if v.stored.Store(last); !sealedAt.IsZero() {
		v.waitingSince = sealedAt
	}
	v.timesMu.Unlock()
	for _, c := range copies {
		v.cache.add(c)
	}
	return nil
}
