package volumelog

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Every object with content is its data, its records and a trailer. Numbers are big-endian.
type trailer struct {
	Position uint64
	// Note is, in a segment, the last position that was stored before it was sent. In a checkpoint it
	// is the number of parts, and in a part its index.
	Note                    uint64
	DataBytes, RecordsBytes uint64
	VolumeSum, DataSum      uint64
	Version                 uint64
	// Sum covers the records and the other fields.
	Sum uint64
}

const (
	formatVersion = 2 // version 1 was a directory on a host
	trailerBytes  = 64
	sumBytes      = 8
	// tailBytes is read in the hope that it includes all of a segment's records.
	tailBytes = 64 << 10
)

func (l Log) encode(position, note uint64, data, records []byte) []byte {
	object, _ := binary.Append(slices.Concat(data, records, make([]byte, trailerBytes))[:len(data)+len(records)], binary.BigEndian, trailer{
		Position: position, Note: note, DataBytes: uint64(len(data)), RecordsBytes: uint64(len(records)),
		VolumeSum: xxh3.HashString(l.Volume), DataSum: xxh3.Hash(data), Version: formatVersion,
	}) // a trailer has a fixed size
	end := len(object) - sumBytes
	binary.BigEndian.PutUint64(object[end:], xxh3.Hash(object[len(data):end]))
	return object
}

func damaged(key string) error { return rpc.Errorf(rpc.Damaged, "%s in the store is damaged", key) }

func cutTrailer(key string, tail []byte) (t trailer, _ error) {
	if _, err := binary.Decode(tail[max(len(tail)-trailerBytes, 0):], binary.BigEndian, &t); err != nil {
		return t, damaged(key)
	} else if t.Version != formatVersion {
		return t, rpc.Errorf(rpc.Damaged, "%s in the store has format version %d, and this release reads %d", key, t.Version, formatVersion)
	}
	return t, nil
}

// records checks and returns the records at the end of an object.
func (l Log) records(key string, position uint64, tail []byte) (trailer, []byte, error) {
	t, err := cutTrailer(key, tail)
	if err != nil {
		return t, nil, err
	}
	end := len(tail) - trailerBytes
	if t.RecordsBytes > uint64(end) || t.Position != position || t.VolumeSum != xxh3.HashString(l.Volume) ||
		t.Sum != xxh3.Hash(tail[end-int(t.RecordsBytes):len(tail)-sumBytes]) {
		return t, nil, damaged(key)
	}
	return t, tail[end-int(t.RecordsBytes) : end], nil
}

// get reads and checks a whole object.
func (l Log) get(ctx context.Context, position uint64, kind string) (t trailer, data []byte, err error) {
	key := l.key(position, kind)
	err = retry(ctx, func() error {
		object, err := l.Objects.Get(ctx, key, MaxObjectBytes)
		if err != nil {
			return err
		}
		if t, _, err = l.records(key, position, object); err != nil {
			return err
		}
		if data = object[:len(object)-trailerBytes-int(t.RecordsBytes)]; xxh3.Hash(data) != t.DataSum {
			return damaged(key)
		}
		return nil
	})
	return t, data, err
}

// PutSegment writes a segment. stored is the last position that Check has confirmed.
func (l Log) PutSegment(ctx context.Context, position, stored uint64, data, records []byte) error {
	return l.put(ctx, l.key(position, segmentKind), l.encode(position, stored, data, records))
}

// Data returns the bytes of files that a segment holds.
func (l Log) Data(ctx context.Context, position uint64) ([]byte, error) {
	_, data, err := l.get(ctx, position, segmentKind)
	return data, err
}

// segmentRecords reads the end of a segment whose size is known.
func (l Log) segmentRecords(ctx context.Context, position uint64, size int64) (t trailer, records []byte, err error) {
	key := l.key(position, segmentKind)
	if size < trailerBytes {
		return t, nil, damaged(key)
	}
	readTail := func(n int64) ([]byte, error) {
		tail := make([]byte, min(n, size))
		return tail, l.Objects.ReadAt(ctx, key, tail, size-int64(len(tail)))
	}
	err = retry(ctx, func() error {
		tail, err := readTail(tailBytes)
		if err == nil {
			t, err = cutTrailer(key, tail)
		}
		if err == nil && t.RecordsBytes > tailBytes-trailerBytes {
			tail, err = readTail(int64(min(t.RecordsBytes, MaxObjectBytes)) + trailerBytes)
		}
		if err == nil {
			t, records, err = l.records(key, position, tail)
		}
		return err
	})
	return t, records, err
}

// Record is one entry of a volume's index. A nil Value says that the entry was deleted.
type Record struct {
	Key, Value []byte
}

// Append encodes the record: the key's length, the key, the value's length plus one or else zero, the value.
func (r Record) Append(b []byte) []byte {
	b = append(binary.AppendUvarint(b, uint64(len(r.Key))), r.Key...)
	if r.Value == nil {
		return append(b, 0)
	}
	return append(binary.AppendUvarint(b, uint64(len(r.Value))+1), r.Value...)
}

// EachRecord decodes what Append wrote.
func EachRecord(b []byte, f func(Record) error) error {
	malformed := fmt.Errorf("a volume's records are malformed: %w", rpc.Damaged)
	for len(b) > 0 {
		var r Record
		length, n := binary.Uvarint(b)
		if n <= 0 || length > uint64(len(b)-n) {
			return malformed
		}
		r.Key, b = b[n:][:length], b[n:][length:]
		if length, n = binary.Uvarint(b); n <= 0 || length > uint64(len(b)-n)+1 {
			return malformed
		}
		if b = b[n:]; length > 0 {
			r.Value, b = b[:length-1], b[length-1:]
		}
		if err := f(r); err != nil {
			return err
		}
	}
	return nil
}
