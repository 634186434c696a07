package archive

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/klauspost/compress/zstd"
)

// A segment's log begins with logMagic and the segment's After and Began. Blocks follow. Each has a header with
// a checksum of the rest, the length of its data, and the segment's Through and Last as of its end. The data
// is entries, as compressed lines of JSON. All numbers are little-endian.
const (
	logMagic         = "warren-records 1\n"
	logHeaderBytes   = len(logMagic) + 16
	blockHeaderBytes = 24
	// blockBytes is the size, before compression, at which a block is written.
	blockBytes = 32 << 10
)

var errDamaged = errors.New("it is damaged")

// These options cannot fail.
var (
	compressor, _   = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(2), zstd.WithWindowSize(1<<17))
	decompressor, _ = zstd.NewReader(nil)
)

var le = binary.LittleEndian

type block struct {
	through uint64
	last    int64
	lines   []byte
}

func (b block) appendTo(out []byte) []byte {
	start := len(out)
	out = le.AppendUint64(le.AppendUint64(le.AppendUint64(out, 0), b.through), uint64(b.last))
	out = compressor.EncodeAll(b.lines, out)
	le.PutUint32(out[start+4:], uint32(len(out)-start-blockHeaderBytes))
	le.PutUint32(out[start:], crc32.ChecksumIEEE(out[start+4:]))
	return out
}

// readBlock reads the block at an offset of a log of that size, and returns the offset of the next.
func readBlock(log io.ReaderAt, offset, size int64) (b block, next int64, err error) {
	header := make([]byte, blockHeaderBytes)
	if offset+blockHeaderBytes > size {
		return b, 0, errDamaged
	}
	if _, err := log.ReadAt(header, offset); err != nil {
		return b, 0, err
	}
	if next = offset + blockHeaderBytes + int64(le.Uint32(header[4:])); next > size {
		return b, 0, errDamaged
	}
	data := make([]byte, next-offset)
	if _, err := log.ReadAt(data, offset); err != nil {
		return b, 0, err
	}
	if crc32.ChecksumIEEE(data[4:]) != le.Uint32(data) {
		return b, 0, errDamaged
	}
	b = block{through: le.Uint64(data[8:]), last: int64(le.Uint64(data[16:]))}
	b.lines, err = decompressor.DecodeAll(data[blockHeaderBytes:], nil)
	return b, next, err
}

// eachEntry calls f with each entry of some lines, and with its line.
func eachEntry(lines []byte, f func(e entry, line []byte) error) error {
	for line := range bytes.Lines(lines) {
		var e entry
		if err := json.Unmarshal(line, &e); err != nil {
			return fmt.Errorf("%w: %w", errDamaged, err)
		}
		if err := f(e, line); err != nil {
			return err
		}
	}
	return nil
}
