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

// openSegment takes the volume's changes. Its position is their stamp.
type openSegment struct {
	position uint64
	// file is nil until there are bytes. It can hold some that a failed change left.
	file  *os.File
	bytes int64
}

func (v *volume) segmentPath(position uint64) string {
	return filepath.Join(v.dir, fmt.Sprintf("%016x", position))
}

// loadSegments finds the segments that are not stored yet, and removes the copies of the others.
func (v *volume) loadSegments(x *index) error {
	stored := x.get(progressBucket, storedKey)
	v.stored.Store(stored)
	v.newest.Store(stored)
	if last, _ := x.Bucket(sealedBucket).Cursor().Last(); last != nil {
		v.noteChange(binary.BigEndian.Uint64(last))
	}
	v.open.position = v.newest.Load() + 1
	if changed, _ := x.Bucket(changedBucket).Cursor().First(); changed != nil {
		v.noteChange(v.open.position)
	}
	if info, err := os.Stat(v.segmentPath(v.open.position)); err == nil {
		v.open.bytes = info.Size()
	}
	files, err := os.ReadDir(v.dir)
	for _, f := range files {
		if position, notSegment := strconv.ParseUint(f.Name(), 16, 64); err == nil && notSegment == nil && position <= stored {
			err = removeFile(v.segmentPath(position))
		}
	}
	return err
}

// appendToSegment writes to the open segment, and returns the offset. The caller holds mu for writing.
func (v *volume) appendToSegment(data []byte) (offset uint32, err error) {
	if !v.cache.makeRoom() {
		return 0, syscall.ENOSPC
	}
	if v.open.file == nil {
		if v.open.file, err = os.OpenFile(v.segmentPath(v.open.position), os.O_WRONLY|os.O_CREATE, 0o600); err != nil {
			return 0, err
		}
	}
	if _, err := v.open.file.WriteAt(data, v.open.bytes); err != nil {
		return 0, err
	}
	v.open.bytes += int64(len(data))
	return uint32(v.open.bytes) - uint32(len(data)), nil
}

// seal ends the open segment, unless nothing has changed in it. The caller holds mu for writing.
func (v *volume) seal() error {
	position := v.open.position
	if v.newest.Load() < position {
		return nil
	}
	_, err := v.transact(func(x *index) error {
		size := v.open.bytes + int64(len(x.changedRecords()))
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
	if v.open.file != nil {
		v.open.file.Close() // the upload reads it again, and reports what is wrong with it
	}
	v.open = openSegment{position: position + 1}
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
