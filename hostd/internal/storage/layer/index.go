package layer

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// packChunks is the number of chunks in each pack but the last: 8 MiB before compression.
	packChunks      = 128
	packHeaderBytes = headerBytes + 4
	maxPackBytes    = packHeaderBytes + packChunks*cache.ChunkBytes
)

// The options are constant and valid, so neither constructor can fail.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
			zstd.WithWindowSize(cache.ChunkBytes), zstd.WithLowerEncoderMem(true))
		return e
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecoderMaxMemory(1<<20),
			zstd.WithDecodeAllCapLimit(true))
		return d
	})
)

// chunk locates one chunk in its pack.
type chunk struct {
	offset, length uint32
	sum            [16]byte
}

// chunkSum is the first half of the SHA-256 of the chunk before compression.
func chunkSum(data []byte) [16]byte {
	sum := sha256.Sum256(data)
	return [16]byte(sum[:])
}

// index describes a layer in the store. The layer's data blocks, in order, are cut into chunks.
type index struct {
	id         ID
	extents    []Extent
	dataBlocks uint32
	chunks     []chunk
	// origin is set for a remote layer, which has no chunks in the store.
	origin []byte
}

func chunkCount(dataBlocks uint32) int {
	return int(dataBlocks+cache.ChunkBlocks-1) / cache.ChunkBlocks
}

func (x *index) packs() int { return (len(x.chunks) + packChunks - 1) / packChunks }

// packRange returns a pack's first chunk, and the one after its last.
func (x *index) packRange(pack int) (first, end int) {
	return pack * packChunks, min((pack+1)*packChunks, len(x.chunks))
}

// packBytes is the length of a pack in the store.
func (x *index) packBytes(pack int) int {
	_, end := x.packRange(pack)
	return int(x.chunks[end-1].offset + x.chunks[end-1].length)
}

// chunkBytes is a chunk's length before compression.
func (x *index) chunkBytes(i int) int {
	return min(cache.ChunkBlocks, int(x.dataBlocks)-i*cache.ChunkBlocks) * BlockBytes
}

func (x *index) encode() []byte {
	if x.origin != nil {
		b := appendExtents(appendHeader(nil, remoteMagic, x.id), x.extents)
		return appendChecksum(append(b, x.origin...))
	}
	b := appendExtents(appendHeader(nil, indexMagic, x.id), x.extents)
	for _, c := range x.chunks {
		b = append(binary.AppendUvarint(b, uint64(c.length)), c.sum[:]...)
	}
	return appendChecksum(b)
}

func decodeIndex(id ID, data []byte) (*index, error) {
	if bytes.HasPrefix(data, []byte(remoteMagic)) {
		return decodeRemoteIndex(id, data)
	}
	d := newDecoder(data, indexMagic, id)
	x := &index{id: id}
	x.extents, x.dataBlocks = d.extents()
	if n := chunkCount(x.dataBlocks); n <= len(d.rest)/len(chunk{}.sum) {
		x.chunks = make([]chunk, n)
	} else {
		d.fail("it ends early")
	}
	var offset uint32
	for i := range x.chunks {
		if i%packChunks == 0 {
			offset = uint32(packHeaderBytes)
		}
		c := chunk{offset: offset, length: uint32(d.number(x.chunkBytes(i)))}
		if copy(c.sum[:], d.bytes(len(c.sum))); c.length == 0 {
			d.fail("a chunk is empty")
			break
		}
		x.chunks[i], offset = c, offset+c.length
	}
	if err := d.finish(); err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", id.indexKey(), err)
	}
	return x, nil
}

func fetchIndex(ctx context.Context, st *store.Store, id ID) (*index, error) {
	data, err := st.Get(ctx, id.indexKey(), maxIndexBytes)
	if err != nil {
		return nil, err
	}
	return decodeIndex(id, data)
}

func (x *index) appendPackHeader(b []byte, pack int) []byte {
	return binary.LittleEndian.AppendUint32(appendHeader(b, packMagic, x.id), uint32(pack))
}

// appendChunk adds chunk i to its pack, and records it. A chunk that does not shrink is kept as
// it is, which its length shows.
func (x *index) appendChunk(pack []byte, i int, data []byte) []byte {
	start := len(pack)
	if pack = compressor().EncodeAll(data, pack); len(pack)-start >= len(data) {
		pack = append(pack[:start], data...)
	}
	x.chunks[i] = chunk{offset: uint32(start), length: uint32(len(pack) - start), sum: chunkSum(data)}
	return pack
}

// decodeChunk expands chunk i into the start of dst, and verifies it.
func (x *index) decodeChunk(dst []byte, i int, stored []byte) error {
	n := x.chunkBytes(i)
	data := stored
	var err error
	if len(stored) != n {
		data, err = decompressor().DecodeAll(stored, dst[:0:n])
	}
	if err != nil || len(data) != n || chunkSum(data) != x.chunks[i].sum {
		return rpc.Errorf(rpc.Damaged, "%s is damaged: chunk %d fails its checksum", x.id.packKey(i/packChunks), i)
	}
	copy(dst, data) // free if it is there already
	return nil
}

// checkPack verifies every byte of a pack.
func (x *index) checkPack(pack int, data []byte) error {
	first, end := x.packRange(pack)
	if len(data) != x.packBytes(pack) || !bytes.HasPrefix(data, x.appendPackHeader(nil, pack)) {
		return rpc.Errorf(rpc.Damaged, "%s is damaged: its header or its length is wrong", x.id.packKey(pack))
	}
	buf := make([]byte, cache.ChunkBytes)
	for i := first; i < end; i++ {
		if err := x.decodeChunk(buf, i, data[x.chunks[i].offset:][:x.chunks[i].length]); err != nil {
			return err
		}
	}
	return nil
}

// packed is a layer in the store, as a source for the cache.
type packed struct {
	*index
	lib        *Library
	set        *cache.Set
	bytes      int64 // of the chunks, after compression
	throttling throttling
}

func newPacked(x *index, l *Layer) *packed {
	p := &packed{index: x, lib: l.lib, set: l.set}
	for _, c := range x.chunks {
		p.bytes += int64(c.length)
	}
	return p
}

func (p *packed) Matches(i int, data []byte) bool {
	return len(data) == p.chunkBytes(i) && chunkSum(data) == p.chunks[i].sum
}

func (p *packed) Fetch(ctx context.Context, first, n int) ([]byte, error) {
	data := make([]byte, (n-1)*cache.ChunkBytes+p.chunkBytes(first+n-1))
	for i := first; i < first+n; {
		end := min(first+n, (i/packChunks+1)*packChunks)
		part := data[(i-first)*cache.ChunkBytes : min(len(data), (end-first)*cache.ChunkBytes)]
		if err := p.fetchChunks(ctx, part, i, end); err != nil {
			return nil, err
		}
		i = end
	}
	return data, nil
}

var storedBuffers = sync.Pool{New: func() any { return new([cache.MaxFetchChunks * cache.ChunkBytes]byte) }}

// fetchFromPack fills data with the chunks from first up to end, in one request.
func (p *packed) fetchFromPack(ctx context.Context, data []byte, first, end int) error {
	from, last := p.chunks[first].offset, p.chunks[end-1]
	stored := data // if no chunk is compressed, each arrives in its place
	if size := int(last.offset + last.length - from); size < len(data) {
		buf := storedBuffers.Get().(*[cache.MaxFetchChunks * cache.ChunkBytes]byte)
		defer storedBuffers.Put(buf)
		stored = buf[:size]
	}
	if err := p.lib.store.ReadAt(ctx, p.id.packKey(first/packChunks), stored, int64(from)); err != nil {
		return err
	}
	for i := first; i < end; i++ {
		c := p.chunks[i]
		if err := p.decodeChunk(data[(i-first)*cache.ChunkBytes:], i, stored[c.offset-from:][:c.length]); err != nil {
			return err
		}
	}
	return nil
}
