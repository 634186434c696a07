// Package overlaybdtest writes layers in overlaybd's format. It shares nothing with the reader.
package overlaybdtest

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"slices"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// Algorithm is a ZFile's compression.
type Algorithm byte

// The algorithms.
const (
	LZ4  Algorithm = 1
	Zstd Algorithm = 2
)

// Write is a range of the disk, in whole sectors of 512 bytes: Data, or else that many Zeros.
type Write struct {
	Offset int64
	Data   []byte
	Zeros  int
}

const (
	sector       = 512
	longestEntry = (1<<14 - 8) * sector
)

var le = binary.LittleEndian

// LSMT returns a sealed layer of the writes, which are in order and do not overlap.
func LSMT(diskBytes int64, writes []Write) []byte {
	file := make([]byte, 4096)
	var index []byte
	for _, w := range writes {
		for done, total := 0, len(w.Data)+w.Zeros; done < total; done += longestEntry {
			n, place := min(total-done, longestEntry), uint64(1)<<55
			if w.Data != nil {
				place = uint64(len(file) / sector)
				file = append(file, w.Data[done:done+n]...)
			}
			index = le.AppendUint64(le.AppendUint64(index, uint64(w.Offset+int64(done))/sector|uint64(n/sector)<<50), place)
		}
	}
	for len(index)%4096 != 0 {
		index = le.AppendUint64(le.AppendUint64(index, 1<<50-1), 0)
	}
	record := func(flags uint32) []byte {
		b := []byte("LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a")
		b = le.AppendUint32(le.AppendUint32(b, 390), flags)
		b = le.AppendUint64(le.AppendUint64(le.AppendUint64(b, uint64(len(file))), uint64(len(index)/16)), uint64(diskBytes))
		return append(b, make([]byte, 4096-len(b))...)
	}
	copy(file, record(0b111))
	return slices.Concat(file, index, record(0b110))
}

func checksum(seed uint32, data []byte) uint32 {
	return ^crc32.Update(^seed, crc32.MakeTable(crc32.Castagnoli), data)
}

// ZFile compresses a file.
func ZFile(file []byte, algorithm Algorithm, blockBytes int) []byte {
	var compress func(block []byte) []byte
	if algorithm == Zstd {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithLowerEncoderMem(true)) // the options are valid
		compress = func(block []byte) []byte { return encoder.EncodeAll(block, nil) }
	} else {
		var compressor lz4.Compressor
		buf := make([]byte, lz4.CompressBlockBound(blockBytes))
		compress = func(block []byte) []byte {
			n, _ := compressor.CompressBlock(block, buf) // cannot fail with that much room
			return buf[:n]
		}
	}
	out := make([]byte, 512)
	var index []byte
	for block := range slices.Chunk(file, blockBytes) {
		stored := compress(block)
		out = le.AppendUint32(append(out, stored...), checksum(100007, stored))
		index = le.AppendUint32(index, uint32(len(stored)+4))
	}
	record := func(flags uint64) []byte {
		b := make([]byte, 512)
		copy(b, "ZFile\x00\x01\x00\x74\x75\x6a\x69\x2e\x79\x79\x66\x40\x41\x6c\x69\x62\x61\x62\x61\x60")
		for i, n := range []uint64{flags, uint64(len(out)), uint64(len(index) / 4), uint64(len(file)), uint64(checksum(0, index)), uint64(blockBytes)} {
			le.PutUint64(b[32+8*i:], n)
		}
		b[76], b[88] = byte(algorithm), 1
		le.PutUint32(b[28:], checksum(0, b))
		return b
	}
	copy(out, record(0b10011))
	return slices.Concat(out, index, record(0b10110))
}

// Wrap puts a file in a tar.
func Wrap(file []byte) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	// The header is valid, and a buffer takes every write.
	_ = w.WriteHeader(&tar.Header{Name: "overlaybd.commit", Mode: 0o644, Size: int64(len(file)), PAXRecords: map[string]string{"comment": "test"}})
	_, _ = w.Write(file)
	_ = w.Close()
	return out.Bytes()
}

// Difference returns the writes that turn one disk into another of the same size. A nil before is zeros.
func Difference(before, after []byte) (writes []Write) {
	zeros := make([]byte, sector)
	for off := 0; off < len(after); off += sector {
		old, now := zeros, after[off:off+sector]
		if before != nil {
			old = before[off : off+sector]
		}
		switch last := len(writes) - 1; {
		case bytes.Equal(old, now):
		case bytes.Equal(now, zeros):
			writes = append(writes, Write{Offset: int64(off), Zeros: sector})
		case last >= 0 && writes[last].Offset+int64(len(writes[last].Data)) == int64(off):
			writes[last].Data = after[writes[last].Offset : off+sector]
		default:
			writes = append(writes, Write{Offset: int64(off), Data: now})
		}
	}
	return writes
}
