package volume

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
)

// Space in the store is reclaimed in three steps. Compaction copies what is still in use out of segments that are mostly
// waste. A checkpoint makes the records of earlier segments needless. A sweep deletes the objects that are then unused.
const (
	// objectCost is what one more object is taken to cost, in bytes.
	objectCost = 16 << 10
	// minWaste is the waste, in bytes, below which no checkpoint is written.
	minWaste = 256 << 10
	// scanPage bounds the records that one transaction reads.
	scanPage = 4096
	// partBytes is the size of a part of a checkpoint.
	partBytes = 4 << 20
)

// tidy compacts and writes a checkpoint, where those pay. The caller holds tidying.
func (v *volume) tidy(ctx context.Context) error {
	newest := v.newest.Load()
	if v.readOnly() || v.tidied.Load() == newest {
		return nil
	}
	if err := v.compact(ctx); err != nil {
		return err
	}
	if err := v.finishImport(ctx); err != nil {
		return err
	}
	var due bool
	err := v.view(func(x *index) error {
		checkpoint := x.get(progressBucket, checkpointKey)
		waste := int64(x.get(progressBucket, logBytesKey) + objectCost*(v.newest.Load()-checkpoint))
		x.eachSegment(func(position uint64, use segmentUse) {
			if position > checkpoint {
				waste -= use.Live
			}
		})
		// Wait until the waste exceeds the last checkpoint's size, so that a checkpoint never costs more than the changes
		// that led to it.
		due = waste > max(int64(x.get(progressBucket, checkpointBytesKey)), minWaste)
		return nil
	})
	if err == nil && due {
		err = v.checkpoint(ctx)
	}
	if err == nil {
		v.tidied.Store(newest)
	}
	return err
}

// wasteful returns the segments that are to be emptied.
func (v *volume) wasteful() (victims map[uint64]bool, _ error) {
	victims = map[uint64]bool{}
	return victims, v.view(func(x *index) error {
		var live, waste int64
		x.eachSegment(func(position uint64, use segmentUse) {
			if live += use.Live; use.Size-use.Live > max(use.Live, objectCost) {
				victims[position], waste = true, waste+use.Size-use.Live
			}
		})
		if waste < live/10 {
			clear(victims) // finding their pieces takes a pass over all blocks
		}
		if x.importing() {
			victims[legacySegment] = true
		}
		return nil
	})
}

func (v *volume) compact(ctx context.Context) error {
	victims, err := v.wasteful()
	choose := func(pieces []piece) []piece {
		return slices.DeleteFunc(pieces, func(p piece) bool { return !victims[p.Segment] })
	}
	for next := (block{}).key(); err == nil && len(victims) > 0 && next != nil; {
		var found []block
		err = v.view(func(x *index) error {
			c := x.Bucket(blocksBucket).Cursor()
			k, value := c.Seek(next)
			for n := 0; k != nil && n < scanPage; n++ {
				if len(choose(decodePieces(value))) > 0 {
					found = append(found, blockOf(k))
				}
				k, value = c.Next()
			}
			next = bytes.Clone(k)
			return nil
		})
		for _, b := range found {
			if err = errors.Join(ctx.Err(), v.admitChange(ctx)); err == nil {
				err = v.rewrite(ctx, b, choose)
			}
			if err != nil {
				break
			}
		}
	}
	return err
}

// checkpoint writes the whole index to the store. Changes go on meanwhile.
func (v *volume) checkpoint(ctx context.Context) error {
	var x index
	var position uint64
	err := v.exclusive(func() (err error) {
		if err = v.seal(); err == nil {
			position = v.open.position - 1
			x.Tx, err = v.db.Begin(false)
		}
		return err
	})
	if err != nil {
		return err
	}
	// Spool the records to a file before uploading, since the index cannot grow while a transaction reads it.
	covered := x.get(progressBucket, logBytesKey)
	file, parts, err := spool(x.Tx, v.dir)
	if file != nil {
		defer file.Close()
	}
	if err := errors.Join(err, x.Rollback()); err != nil {
		return err
	}
	if err := v.sync(ctx); err != nil {
		return err
	}
	size, err := v.log.PutCheckpoint(ctx, position, func(yield func([]byte, error) bool) {
		for _, length := range parts {
			part := make([]byte, length)
			if _, err := io.ReadFull(file, part); !yield(part, err) {
				return
			}
		}
	})
	if err == nil {
		err = v.checkClaim(ctx)
	}
	if err != nil {
		return err
	}
	return v.exclusive(func() error {
		_, err := v.transact(func(x *index) error {
			x.write(progressBucket, checkpointKey, number(position))
			x.write(progressBucket, checkpointBytesKey, number(uint64(size)))
			x.write(progressBucket, logBytesKey, number(x.get(progressBucket, logBytesKey)-covered))
			return nil
		})
		return err
	})
}

// spool writes every stored record to a file without a name, and returns the lengths of its parts.
func spool(tx *bbolt.Tx, dir string) (file *os.File, parts []int, err error) {
	if file, err = os.CreateTemp(dir, "checkpoint"); err != nil {
		return nil, nil, err
	}
	err = os.Remove(file.Name())
	var part []byte
	var offset int64
	endPart := func() {
		if err == nil {
			_, err = file.WriteAt(part, offset)
		}
		parts, offset, part = append(parts, len(part)), offset+int64(len(part)), part[:0]
	}
	for place, name := range storedBuckets {
		c := tx.Bucket(name).Cursor()
		for k, value := c.First(); k != nil; k, value = c.Next() {
			if part = (volumelog.Record{Key: append([]byte{byte(place)}, k...), Value: value}).Append(part); len(part) >= partBytes {
				endPart()
			}
		}
	}
	endPart()
	return file, parts, err
}

// sweep deletes the objects that have been garbage for the grace period. It returns them, and whether it kept any. The
// caller holds tidying.
func (v *volume) sweep(ctx context.Context, grace time.Duration) (due []store.Object, kept bool, _ error) {
	if v.readOnly() {
		return nil, false, nil
	}
	// condemn fails if the store is full. Go on and delete the earlier garbage anyway, so that the store gets room back.
	condemnErr := v.condemn(ctx)
	err := v.view(func(x *index) error {
		return x.Bucket(condemnedBucket).ForEach(func(key, value []byte) error {
			if time.Since(time.Unix(0, int64(binary.BigEndian.Uint64(value)))) >= grace {
				due = append(due, store.Object{Key: string(key), Bytes: int64(binary.BigEndian.Uint64(value[8:]))})
			} else {
				kept = true
			}
			return nil
		})
	})
	if err != nil || len(due) == 0 {
		return nil, kept, errors.Join(condemnErr, err)
	}
	if err = v.log.Objects.CheckMayDelete(ctx); err == nil {
		err = v.log.Objects.Delete(ctx, due)
	}
	if err != nil {
		return nil, true, err
	}
	return due, kept, errors.Join(condemnErr, v.exclusive(func() error {
		_, err := v.transact(func(x *index) error {
			for _, o := range due {
				x.write(condemnedBucket, []byte(o.Key), nil)
			}
			return nil
		})
		return err
	}))
}

// condemn notes the objects that have become garbage.
func (v *volume) condemn(ctx context.Context) error {
	var checkpoint, newest uint64
	var known bool
	used := map[uint64]bool{}
	err := v.view(func(x *index) error {
		checkpoint, newest = x.get(progressBucket, checkpointKey), v.newest.Load()
		if known = x.get(progressBucket, condemnedKey) == checkpoint+newest; !known {
			x.eachSegment(func(position uint64, _ segmentUse) { used[position] = true })
		}
		return nil
	})
	if err != nil || known {
		return err
	}
	if err := v.sync(ctx); err != nil { // until then the stored state may use more
		return err
	}
	garbage, err := v.log.Garbage(ctx, checkpoint, used)
	if err != nil {
		return err
	}
	return v.exclusive(func() error {
		_, err := v.transact(func(x *index) error {
			for _, o := range garbage {
				if x.Bucket(condemnedBucket).Get([]byte(o.Key)) == nil {
					x.write(condemnedBucket, []byte(o.Key), append(number(uint64(x.now)), number(uint64(o.Bytes))...))
				}
			}
			x.write(progressBucket, condemnedKey, number(checkpoint+newest))
			return nil
		})
		return err
	})
}
