package overlaybd

import (
	"bytes"
	"context"
	"hash"
	"hash/crc32"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

const (
	zfileMagic       = "ZFile\x00\x01\x00\x74\x75\x6a\x69\x2e\x79\x79\x66\x40\x41\x6c\x69\x62\x61\x62\x61"
	zfileHeaderBytes = 512
	// zfileRecordBytes is how much of a header or trailer is defined.
	zfileRecordBytes = 96

	flagDigest          = 1 << 4
	flagCompressedIndex = 1 << 5

	algorithmLZ4  = 1
	algorithmZstd = 2

	maxBlockBytes = 1 << 20
	crcBytes      = 4
	// blockSeed starts the CRC of each block. The CRCs of the trailer and the index start from 0.
	blockSeed = 100007
	// markBlocks is the distance between the blocks whose offsets are kept.
	markBlocks = 64
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	// The options are constant and valid, so the constructor cannot fail.
	zstdDecoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecoderMaxMemory(8*maxBlockBytes), zstd.WithDecodeAllCapLimit(true))
		return d
	})
)

// checksum is CRC-32C without the usual inversions before and after.
func checksum(seed uint32, data []byte) uint32 { return ^crc32.Update(^seed, castagnoli, data) }

// zfile is a file that is compressed in blocks of one size.
type zfile struct {
	stored            Blob
	bytes, blockBytes int64
	algorithm         byte
	index             []byte  // each block's stored length with its CRC, in 32 bits
	marks             []int64 // the offset of every markBlocks'th block
}

// openZFile returns the file that a blob holds in compressed form.
func openZFile(ctx context.Context, b Blob, spent *budget, sum hash.Hash) (Blob, error) {
	stored, head, err := unwrap(ctx, b)
	switch {
	case err != nil:
		return b, err
	case bytes.HasPrefix(head, []byte(lsmtMagic)):
		return b, unsupported("it is not compressed, so its blocks have no checksums; commit it with -z")
	case !bytes.HasPrefix(head, []byte(zfileMagic)):
		return b, malformed("it holds no ZFile")
	}
	// Every finished file has a trailer, while a header may have been written before its fields were known.
	end := stored.Bytes - zfileHeaderBytes
	trailer, err := stored.load(ctx, end, zfileHeaderBytes)
	if err != nil {
		return b, err
	}
	flags := le.Uint32(trailer[32:])
	if !bytes.HasPrefix(trailer, []byte(zfileMagic)) || !isTrailer(flags) {
		return b, malformed("it does not end as a sealed ZFile does")
	}
	sum.Write(trailer[:zfileRecordBytes])
	if le.Uint32(trailer[36:]) != 0 {
		flags = 0 // early writers set three flags and left the rest uninitialised
	}
	want := le.Uint32(trailer[28:])
	if clear(trailer[28:32]); flags&flagDigest != 0 && checksum(0, trailer) != want {
		return b, malformed("its ZFile trailer fails its checksum")
	}
	indexAt, blocks := le.Uint64(trailer[40:]), le.Uint64(trailer[48:])
	z := &zfile{stored: stored, bytes: int64(le.Uint64(trailer[56:])), blockBytes: int64(le.Uint32(trailer[72:])), algorithm: trailer[76]}
	switch {
	case z.algorithm != algorithmLZ4 && z.algorithm != algorithmZstd:
		return b, unsupported("it uses compression algorithm %d, which is neither LZ4 nor zstd", z.algorithm)
	case trailer[78] != 0 || le.Uint32(trailer[84:]) != 0 || flags&flagCompressedIndex != 0:
		return b, unsupported("it has a dictionary or a compressed index")
	case trailer[88] == 0:
		return b, unsupported("its blocks have no checksums")
	case z.blockBytes < sectorBytes || z.blockBytes > maxBlockBytes:
		return b, unsupported("its blocks have %d bytes, and must have 512 bytes to 1 MiB", z.blockBytes)
	case indexAt > uint64(end) || blocks > (uint64(end)-indexAt)/4:
		return b, malformed("its ZFile index lies outside it")
	case z.bytes <= 0 || uint64((z.bytes-1)/z.blockBytes+1) != blocks:
		return b, malformed("it has %d blocks for %d bytes", blocks, z.bytes)
	}
	if err := spent.spend(blocks, 4); err != nil {
		return b, err
	}
	if z.index, err = stored.load(ctx, int64(indexAt), int64(blocks)*4); err != nil {
		return b, err
	}
	if flags&flagDigest != 0 && checksum(0, z.index) != le.Uint32(trailer[64:]) {
		return b, malformed("its ZFile index fails its checksum")
	}
	sum.Write(z.index)
	at := int64(zfileHeaderBytes)
	for i := range int64(blocks) {
		if i%markBlocks == 0 {
			z.marks = append(z.marks, at)
		}
		n := z.length(i)
		if at += n; n <= crcBytes || n > 2*z.blockBytes || at > int64(indexAt) {
			return b, malformed("block %d has an impossible length", i)
		}
	}
	return Blob{Bytes: z.bytes, Read: z.read}, nil
}

func (z *zfile) length(block int64) int64 { return int64(le.Uint32(z.index[4*block:])) }

func (z *zfile) offset(block int64) int64 {
	at := z.marks[block/markBlocks]
	for i := block - block%markBlocks; i < block; i++ {
		at += z.length(i)
	}
	return at
}

// read makes one request, and verifies every block of it.
func (z *zfile) read(ctx context.Context, p []byte, off int64) error {
	first, last := off/z.blockBytes, (off+int64(len(p))-1)/z.blockBytes
	start := z.offset(first)
	stored, err := z.stored.load(ctx, start, z.offset(last)+z.length(last)-start)
	if err != nil {
		return err
	}
	buf := make([]byte, z.blockBytes)
	for i := first; i <= last; i++ {
		n := z.length(i) - crcBytes
		if checksum(blockSeed, stored[:n]) != le.Uint32(stored[n:]) {
			return malformed("block %d fails its checksum", i)
		}
		block := slices.Clip(buf[:min(z.blockBytes, z.bytes-i*z.blockBytes)])
		if !z.expand(block, stored[:n]) {
			return malformed("block %d does not decompress to %d bytes", i, len(block))
		}
		p, stored = p[copy(p, block[max(0, off-i*z.blockBytes):]):], stored[n+crcBytes:]
	}
	return nil
}

// expand reports whether src decompresses to exactly fill dst.
func (z *zfile) expand(dst, src []byte) bool {
	if z.algorithm == algorithmLZ4 {
		n, err := lz4.UncompressBlock(src, dst)
		return err == nil && n == len(dst)
	}
	data, err := zstdDecoder().DecodeAll(src, dst[:0])
	return err == nil && len(data) == len(dst) && copy(dst, data) == len(dst)
}
