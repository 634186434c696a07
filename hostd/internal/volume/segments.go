package volume

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
)

// segmentBytes is the size at which a segment is sealed. A read fetches whole segments.
const segmentBytes = 4 << 20

// openSegment takes the tree's changes. Its position is their stamp.
type openSegment struct {
	position uint64
	// file is nil until there are bytes. It can hold some that a failed change left.
	file  *os.File
	bytes int64
}

func (t *tree) segmentPath(position uint64) string {
	return filepath.Join(t.dir, fmt.Sprintf("%016x", position))
}

// loadSegments finds the segments that are not stored yet, and removes the copies of the others.
func (t *tree) loadSegments(x *index) error {
	stored := x.get(progressBucket, storedKey)
	t.stored.Store(stored)
	t.newest.Store(stored)
	if last, _ := x.Bucket(sealedBucket).Cursor().Last(); last != nil {
		t.noteChange(binary.BigEndian.Uint64(last))
	}
	t.open.position = t.newest.Load() + 1
	if changed, _ := x.Bucket(changedBucket).Cursor().First(); changed != nil {
		t.noteChange(t.open.position)
	}
	if info, err := os.Stat(t.segmentPath(t.open.position)); err == nil {
		t.open.bytes = info.Size()
	}
	files, err := os.ReadDir(t.dir)
	for _, f := range files {
		if position, notSegment := strconv.ParseUint(f.Name(), 16, 64); err == nil && notSegment == nil && position <= stored {
			err = removeFile(t.segmentPath(position))
		}
	}
	return err
}

// appendToSegment returns the offset at which it wrote. It needs mu locked.
func (t *tree) appendToSegment(data []byte) (offset uint32, err error) {
	if !t.cache.makeRoom() {
		return 0, syscall.ENOSPC
	}
	if t.open.file == nil {
		if t.open.file, err = os.OpenFile(t.segmentPath(t.open.position), os.O_WRONLY|os.O_CREATE, 0o600); err != nil {
			return 0, err
		}
	}
	if _, err := t.open.file.WriteAt(data, t.open.bytes); err != nil {
		return 0, err
	}
	t.open.bytes += int64(len(data))
	return uint32(t.open.bytes) - uint32(len(data)), nil
}

// seal ends the open segment, unless nothing has changed in it. It needs mu locked.
func (t *tree) seal() error {
	position := t.open.position
	if t.newest.Load() < position {
		return nil
	}
	_, err := t.transact(func(x *index) error {
		size := t.open.bytes + int64(len(x.changedRecords()))
		if use := x.segmentUse(position); use.Live > 0 {
			x.put(segmentsBucket, number(position), segmentUse{use.Live, size}.encode())
		}
		x.write(sealedBucket, number(position), x.changedRecords())
		x.write(progressBucket, logBytesKey, number(x.get(progressBucket, logBytesKey)+uint64(size)))
		return x.forgetChanges()
	})
	if err != nil {
		return err
	}
	if t.open.file != nil {
		t.open.file.Close() // the upload reads it again, and reports what is wrong with it
	}
	t.open = openSegment{position: position + 1}
	return nil
}

func (x *index) forgetChanges() error {
	if err := x.DeleteBucket(changedBucket); err != nil {
		return err
	}
	_, err := x.CreateBucket(changedBucket)
	return err
}

func (x *index) changedRecords() (records []byte) {
	c := x.Bucket(changedBucket).Cursor()
	for key, _ := c.First(); key != nil; key, _ = c.Next() {
		records = volumelog.Record{Key: key, Value: x.Bucket(storedBuckets[key[0]]).Get(key[1:])}.Append(records)
	}
	return records
}

// applyRecords is the reverse of changedRecords.
func (x *index) applyRecords(records []byte) error {
	return volumelog.EachRecord(records, func(r volumelog.Record) error {
		if len(r.Key) < 2 || int(r.Key[0]) >= len(storedBuckets) {
			return fmt.Errorf("the volume has a record of an unknown kind, %x", r.Key)
		}
		x.write(storedBuckets[r.Key[0]], r.Key[1:], r.Value)
		return nil
	})
}
