// Package volumelog keeps a persistent volume in the store, as a checkpoint and the segments that follow it.
//
// A segment holds the bytes that were written to files during a short time, and the records of the
// volume's index that changed. A checkpoint holds all records. No object is ever changed.
//
// One host at a time has a claim on the volume, which is an object too. Each claim begins a new
// generation, with a checkpoint. A home calls Check after it has written segments, and only then
// takes them as stored. Its successor deletes the claim first, and only then reads. So either the
// check fails, or the successor finds the segments. That asks of the store only that reads and
// listings show every finished write and delete, and needs no conditional writes.
package volumelog

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// The folders of the store. Each name in them begins with a volume's ID and a dot.
const (
	DataFolder  = "volumes/"
	ClaimFolder = "volume-homes/"
)

// The ends of the names in DataFolder.
const (
	segmentKind    = "segment"
	checkpointKind = "checkpoint"
	partKind       = "part"
	wholeName      = "whole"
)

// MaxObjectBytes bounds what is read from the store at once.
const MaxObjectBytes = 1 << 30

const (
	attempts      = 5
	parallelReads = 16
)

// Objects is the part of *store.Store that a log uses.
type Objects interface {
	Put(ctx context.Context, key string, data []byte) error
	Get(ctx context.Context, key string, maxBytes int64) ([]byte, error)
	ReadAt(ctx context.Context, key string, p []byte, off int64) error
	List(ctx context.Context, prefix string) ([]store.Object, error)
	Delete(ctx context.Context, objects []store.Object) error
	CheckMayDelete(ctx context.Context) error
}

// Log is one volume's objects. Errors wrap rpc.Damaged or rpc.Unavailable, as the store's do.
type Log struct {
	Objects Objects
	Volume  string
}

// A position numbers a segment, or the checkpoint that includes it. Its high bits are the generation.
const generationShift = 40

// Start returns the position of a generation's first checkpoint. Its segments count on from there.
func Start(generation uint64) uint64 { return generation << generationShift }

func (l Log) prefix() string { return DataFolder + l.Volume + "." }

func (l Log) key(position uint64, kind string) string {
	return fmt.Sprintf("%s%016x.%s", l.prefix(), position, kind)
}

// parse is the reverse of key.
func (l Log) parse(key string) (position uint64, kind string, ok bool) {
	number, kind, _ := strings.Cut(strings.TrimPrefix(key, l.prefix()), ".")
	position, err := strconv.ParseUint(number, 16, 64)
	return position, kind, err == nil
}

// retry covers a few failed requests and damage in transit. Callers wait out longer outages.
func retry(ctx context.Context, attempt func() error) error {
	var backoff store.Backoff
	for n := 1; ; n++ {
		if err := attempt(); err == nil || n == attempts || backoff.Wait(ctx) != nil {
			return err
		}
	}
}

func (l Log) put(ctx context.Context, key string, data []byte) error {
	return retry(ctx, func() error { return l.Objects.Put(ctx, key, data) })
}

func (l Log) list(ctx context.Context, prefix string) (objects []store.Object, err error) {
	err = retry(ctx, func() error {
		objects, err = l.Objects.List(ctx, prefix)
		return err
	})
	return objects, err
}

func (l Log) exists(ctx context.Context, key string) (found bool, err error) {
	err = retry(ctx, func() error {
		_, err := l.Objects.Get(ctx, key, MaxObjectBytes)
		if found = err == nil; errors.Is(err, rpc.Damaged) {
			return nil
		}
		return err
	})
	return found, err
}

// MarkWhole notes that the volume needs no host's own files any more.
func (l Log) MarkWhole(ctx context.Context) error { return l.put(ctx, l.prefix()+wholeName, nil) }

// Whole reports whether MarkWhole was called.
func (l Log) Whole(ctx context.Context) (bool, error) { return l.exists(ctx, l.prefix()+wholeName) }

// Garbage lists what a stored state does not need, given its checkpoint and the segments that hold
// bytes of its files. No later state needs those objects either.
func (l Log) Garbage(ctx context.Context, checkpoint uint64, used map[uint64]bool) (garbage []store.Object, _ error) {
	objects, err := l.list(ctx, l.prefix())
	for _, o := range objects {
		switch position, kind, ok := l.parse(o.Key); {
		case !ok || position > checkpoint:
		case o.Partial(), kind == segmentKind && !used[position], kind != segmentKind && position < checkpoint:
			garbage = append(garbage, o)
		}
	}
	return garbage, err
}

// Destroy deletes the volume, and returns what it deleted. The claims go first, which stops its home.
func (l Log) Destroy(ctx context.Context) (deleted []store.Object, _ error) {
	if err := l.Objects.CheckMayDelete(ctx); err != nil {
		return nil, err
	}
	for _, prefix := range []string{l.claimPrefix(), l.prefix()} {
		objects, err := l.list(ctx, prefix)
		if err == nil {
			err = l.Objects.Delete(ctx, objects)
		}
		if err != nil {
			return deleted, err
		}
		deleted = append(deleted, objects...)
	}
	return deleted, nil
}
