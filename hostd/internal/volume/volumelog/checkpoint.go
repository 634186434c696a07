package volumelog

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"github.com/klauspost/compress/s2"
	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

func partName(index uint64) string { return fmt.Sprintf("%d.%s", index, partKind) }

// PutCheckpoint writes all records as they were at a position, and returns how many bytes that took.
// Each part holds whole records. The segments up to the position must be stored.
func (l Log) PutCheckpoint(ctx context.Context, position uint64, parts iter.Seq2[[]byte, error]) (bytes int64, _ error) {
	var count uint64
	for records, err := range parts {
		if err != nil {
			return 0, err
		}
		object := l.encode(position, count, s2.Encode(nil, records), nil)
		if err := l.put(ctx, l.key(position, partName(count)), object); err != nil {
			return 0, err
		}
		count, bytes = count+1, bytes+int64(len(object))
	}
	return bytes, l.put(ctx, l.key(position, checkpointKind), l.encode(position, count, nil, nil))
}

// Load gives apply the records of the newest checkpoint, and then those of each segment that follows
// it. It reads no bytes of files. It returns the last position, or 0 if the store has no checkpoint.
func (l Log) Load(ctx context.Context, apply func(records []byte) error) (last uint64, _ error) {
	objects, err := l.list(ctx, l.prefix())
	if err != nil {
		return 0, err
	}
	var checkpoint, newest uint64
	sizes := map[uint64]int64{}
	for _, o := range objects {
		if position, kind, ok := l.parse(o.Key); ok && kind == checkpointKind {
			checkpoint = max(checkpoint, position)
		} else if ok && kind == segmentKind {
			sizes[position], newest = o.Bytes, max(newest, position)
		}
	}
	var following []uint64
	for last = checkpoint; sizes[last+1] > 0; last++ {
		following = append(following, last+1)
	}
	// Segments are sent side by side, so a gap is harmless unless what is missing had been confirmed.
	if newest > last {
		if t, _, err := l.segmentRecords(ctx, newest, sizes[newest]); err != nil {
			return 0, err
		} else if t.Note > last {
			return 0, rpc.Errorf(rpc.Damaged, "objects between %s and %s are missing from the store", l.key(last, "*"), l.key(newest, segmentKind))
		}
	}
	if checkpoint == 0 {
		return 0, nil
	}
	if err := l.loadCheckpoint(ctx, checkpoint, apply); err != nil {
		return 0, err
	}
	for batch := range slices.Chunk(following, parallelReads) {
		var reads errgroup.Group
		records := make([][]byte, len(batch))
		for i, position := range batch {
			reads.Go(func() (err error) {
				_, records[i], err = l.segmentRecords(ctx, position, sizes[position])
				return err
			})
		}
		if err := reads.Wait(); err != nil {
			return 0, err
		}
		if err := apply(slices.Concat(records...)); err != nil {
			return 0, err
		}
	}
	return last, nil
}

func (l Log) loadCheckpoint(ctx context.Context, position uint64, apply func([]byte) error) error {
	head, _, err := l.get(ctx, position, checkpointKind)
	if err != nil {
		return err
	}
	for index := range head.Note {
		t, packed, err := l.get(ctx, position, partName(index))
		if err != nil {
			return err
		}
		records, err := s2.Decode(nil, packed)
		if err != nil || t.Note != index {
			return damaged(l.key(position, partName(index)))
		}
		if err := apply(records); err != nil {
			return err
		}
	}
	return nil
}
