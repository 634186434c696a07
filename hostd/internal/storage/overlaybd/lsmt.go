package overlaybd

import (
	"bytes"
	"context"
	"encoding/binary"
	"hash"
	"slices"
)

const (
	lsmtMagic       = "LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a"
	lsmtHeaderBytes = 4096
	lsmtEntryBytes  = 16
	sectorBytes     = 512
	// paddingSector marks an entry that only fills the index up.
	paddingSector = 1<<50 - 1
)

// The flags that both formats share.
const (
	flagHeader = 1 << iota
	flagData
	flagSealed
)

var le = binary.LittleEndian

// isTrailer reports whether the flags are those of a finished file's trailer.
func isTrailer(flags uint32) bool {
	return flags&(flagHeader|flagData|flagSealed) == flagData|flagSealed
}

// zeroed is the place of a mapping that has no data.
const zeroed = -1

// mapping says where a layer keeps a range of the disk. All is in bytes.
type mapping struct {
	off, at      int64
	bytes, layer int32
}

func (m mapping) end() int64 { return m.off + int64(m.bytes) }

// clip returns the part between two offsets, which must not be empty.
func (m mapping) clip(from, to int64) mapping {
	from, to = max(from, m.off), min(to, m.end())
	if m.at != zeroed {
		m.at += from - m.off
	}
	m.off, m.bytes = from, int32(to-from)
	return m
}

// lsmt is one layer of a disk.
type lsmt struct {
	file      Blob
	diskBytes int64
	mappings  []mapping
}

func openLSMT(ctx context.Context, file Blob, layer int32, spent *budget, sum hash.Hash) (l lsmt, err error) {
	end := file.Bytes - lsmtHeaderBytes
	trailer, err := file.load(ctx, end, lsmtHeaderBytes)
	if err != nil {
		return l, err
	}
	if !bytes.HasPrefix(trailer, []byte(lsmtMagic)) || !isTrailer(le.Uint32(trailer[28:])) {
		return l, malformed("it does not end as a sealed LSMT file does")
	}
	indexAt, entries, diskBytes := le.Uint64(trailer[32:]), le.Uint64(trailer[40:]), le.Uint64(trailer[48:])
	if indexAt > uint64(end) || entries > (uint64(end)-indexAt)/lsmtEntryBytes {
		return l, malformed("its index lies outside it")
	}
	if diskBytes > MaxDiskBytes {
		return l, unsupported("its disk has %d bytes, and the limit is 1 TiB", diskBytes)
	}
	if err := spent.spend(entries, lsmtEntryBytes); err != nil {
		return l, err
	}
	index, err := file.load(ctx, int64(indexAt), int64(entries)*lsmtEntryBytes)
	if err != nil {
		return l, err
	}
	sum.Write(trailer)
	sum.Write(index)

	l = lsmt{file: file, diskBytes: int64(diskBytes), mappings: make([]mapping, 0, entries)}
	var done int64
	for entry := range slices.Chunk(index, lsmtEntryBytes) {
		low, high := le.Uint64(entry), le.Uint64(entry[8:])
		sector, sectors, place := low&(1<<50-1), low>>50, high&(1<<55-1)
		if sector == paddingSector || sectors == 0 {
			continue
		}
		m := mapping{off: int64(sector) * sectorBytes, at: zeroed, bytes: int32(sectors) * sectorBytes, layer: layer}
		if m.off < done || m.end() > MaxDiskBytes {
			return l, malformed("its index is out of order or out of range at sector %d", sector)
		}
		if high>>55&1 == 0 {
			if place < lsmtHeaderBytes/sectorBytes || place+sectors > indexAt/sectorBytes {
				return l, malformed("its index points outside its data at sector %d", sector)
			}
			m.at = int64(place) * sectorBytes
		}
		l.mappings, done = append(l.mappings, m), m.end()
	}
	return l, nil
}

// flatten returns the mappings that no higher layer covers, in order.
func flatten(layers []lsmt) []mapping {
	if len(layers) == 1 {
		return layers[0].mappings
	}
	lower, upper := flatten(layers[:len(layers)/2]), flatten(layers[len(layers)/2:])
	out := make([]mapping, 0, len(lower)+len(upper))
	var done int64 // all before this offset is in out
	fill := func(to int64) {
		for ; len(lower) > 0 && lower[0].off < to; lower = lower[1:] {
			if max(lower[0].off, done) < min(lower[0].end(), to) {
				out = append(out, lower[0].clip(done, to))
			}
			if lower[0].end() > to {
				return
			}
		}
	}
	for _, m := range upper {
		fill(m.off)
		out, done = append(out, m), m.end()
	}
	fill(MaxDiskBytes)
	return out
}
