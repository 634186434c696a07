package layer

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// sample returns a layer with one chunk that compresses and a short one that does not.
func sample() (x *index, pack, data []byte) {
	x = &index{id: ID{1}, dataBlocks: 17, chunks: make([]chunk, 2), extents: []Extent{
		{Block: 3, Count: 10, Pos: 0}, {Block: 13, Count: 1000, Pos: Zeros}, {Block: MaxBlocks - 7, Count: 7, Pos: 10},
	}}
	data = bytes.Repeat([]byte("text"), 17*BlockBytes/4)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data[cache.ChunkBytes:])
	pack = x.appendChunk(x.appendPackHeader(nil, 0), 0, data[:cache.ChunkBytes])
	return x, x.appendChunk(pack, 1, data[cache.ChunkBytes:]), data
}

func TestEveryChangedByteIsFound(t *testing.T) {
	x, pack, _ := sample()
	if got, err := decodeIndex(x.id, x.encode()); err != nil || !reflect.DeepEqual(got, x) {
		t.Fatalf("got %+v, %v; want %+v", got, err, x)
	}
	for name, format := range map[string]struct {
		data  []byte
		parse func([]byte) error
	}{
		"index":       {x.encode(), func(b []byte) error { _, err := decodeIndex(x.id, b); return err }},
		"map":         {localMap{bootID: "boot", extents: x.extents}.encode(x.id), func(b []byte) error { _, err := decodeMap(x.id, b); return err }},
		"packed map":  {packedSample(x).encode(x.id), func(b []byte) error { _, err := decodeMap(x.id, b); return err }},
		"pack header": {pack[:packHeaderBytes], func(b []byte) error { return x.checkPack(0, slices.Concat(b, pack[packHeaderBytes:])) }},
	} {
		if err := format.parse(format.data); err != nil {
			t.Errorf("%s: %v", name, err)
		}
		for i := range format.data {
			changed := slices.Clone(format.data)
			changed[i] ^= 0x10
			if !errors.Is(format.parse(changed), rpc.Damaged) || !errors.Is(format.parse(format.data[:i]), rpc.Damaged) {
				t.Errorf("%s: a change or a cut at byte %d went unnoticed", name, i)
			}
		}
	}
	if _, err := decodeIndex(ID{2}, x.encode()); !errors.Is(err, rpc.Damaged) {
		t.Errorf("another layer's index gave %v", err)
	}
}

// The fuzzers of records add the checksum themselves, or else nothing would get past it.
func withoutChecksum(record []byte) []byte { return record[:len(record)-sha256.Size] }

func checkExtents(t *testing.T, extents []Extent, dataBlocks uint32) {
	var end, pos uint32
	for _, e := range extents {
		if e.Block < end || e.End() <= e.Block || e.End() > MaxBlocks || e.Pos != Zeros && e.Pos != pos {
			t.Fatalf("accepted %+v after block %d and position %d", e, end, pos)
		}
		if end = e.End(); e.Pos != Zeros {
			pos += e.Count
		}
	}
	if pos != dataBlocks {
		t.Fatalf("the extents have %d data blocks, not %d", pos, dataBlocks)
	}
}

func FuzzIndex(f *testing.F) {
	seed, pack, _ := sample()
	f.Add(withoutChecksum(seed.encode()))
	f.Add(withoutChecksum((&index{id: seed.id}).encode()))
	f.Fuzz(func(t *testing.T, body []byte) {
		x, err := decodeIndex(seed.id, appendChecksum(slices.Clone(body)))
		if err != nil {
			return
		}
		checkExtents(t, x.extents, x.dataBlocks)
		if again, err := decodeIndex(x.id, x.encode()); err != nil || !reflect.DeepEqual(again, x) {
			t.Fatalf("%+v came back as %+v, %v", x, again, err)
		}
		if x.packs() > 0 {
			_ = x.checkPack(0, pack) // must not panic
		}
	})
}

func packedSample(x *index) localMap {
	return localMap{bootID: "boot", extents: x.extents, files: 2, places: slices.Repeat([]place{{1, 7}}, len(x.extents))}
}

func FuzzMap(f *testing.F) {
	seed, _, _ := sample()
	f.Add(withoutChecksum(localMap{bootID: "boot", extents: seed.extents}.encode(seed.id)))
	f.Add(withoutChecksum(packedSample(seed).encode(seed.id)))
	f.Fuzz(func(t *testing.T, body []byte) {
		m, err := decodeMap(seed.id, appendChecksum(slices.Clone(body)))
		if err != nil {
			return
		}
		checkExtents(t, m.extents, m.dataBlocks)
		for i, at := range m.places {
			if m.extents[i].Pos != Zeros && int(at.file) >= m.files {
				t.Fatalf("accepted file %d of %d", at.file, m.files)
			}
		}
	})
}

func FuzzPack(f *testing.F) {
	x, pack, data := sample()
	f.Add(pack)
	f.Add(pack[x.chunks[0].offset:x.chunks[1].offset])
	f.Add(compressor().EncodeAll(make([]byte, 8<<20), nil))
	f.Fuzz(func(t *testing.T, input []byte) {
		got, stored := make([]byte, cache.ChunkBytes+1), input
		whole := x.checkPack(0, input) == nil
		if whole {
			stored = input[x.chunks[0].offset:x.chunks[1].offset]
		}
		err := x.decodeChunk(got, 0, stored)
		if whole && err != nil || err == nil && !bytes.Equal(got[:cache.ChunkBytes], data[:cache.ChunkBytes]) || got[cache.ChunkBytes] != 0 {
			t.Fatalf("decoding gave wrong bytes, with the error %v", err)
		}
	})
}

func TestTouchedKeepsItsFormat(t *testing.T) {
	id, want := ID{1}, Touched{Memory: []Span{{900, 2}, {3, 1}}, Disk: []Span{{0, 5}}}
	version1 := appendChecksum(slices.Concat([]byte("WRNTOUCH\x01\x00\x00\x00"), id[:], []byte{2, 0x84, 7, 2, 3, 1, 1, 0, 5}))
	if got, err := decodeTouched(id, version1); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func FuzzTouched(f *testing.F) {
	id := ID{1}
	f.Add(withoutChecksum(Touched{Memory: []Span{{900, 2}, {3, 1}}, Disk: []Span{{0, MaxBlocks}}}.encode(id)))
	f.Fuzz(func(t *testing.T, body []byte) {
		got, err := decodeTouched(id, appendChecksum(slices.Clone(body)))
		if err != nil {
			return
		}
		if again, err := decodeTouched(id, got.encode(id)); err != nil || !reflect.DeepEqual(again, got) {
			t.Fatalf("%+v came back as %+v, %v", got, again, err)
		}
	})
}
