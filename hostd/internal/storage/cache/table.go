package cache

import (
	"bufio"
	"encoding/binary"
	"hash/crc32"
	"io"
)

// A record of the table is a key, then as 32-bit numbers the set's count of chunks, the chunk's
// number, its length, and the CRC-32C of all those.
const recordBytes = 32

func (e *entry) record() []byte {
	b := append(make([]byte, 0, recordBytes), e.set.key[:]...)
	for _, n := range [...]int{len(e.set.entries), e.chunk, e.bytes} {
		b = binary.LittleEndian.AppendUint32(b, uint32(n))
	}
	return binary.LittleEndian.AppendUint32(b, crc32.Checksum(b, castagnoli))
}

// load reads the table, and cuts both files down to the bound.
func (c *Cache) load() error {
	r := bufio.NewReader(c.table)
	for len(c.cells) < c.capacity {
		var b [recordBytes]byte
		if _, err := io.ReadFull(r, b[:]); err != nil {
			break // what cannot be read is not cached
		}
		cell := len(c.cells)
		c.cells = append(c.cells, nil)
		if !c.loadRecord(cell, b[:]) {
			c.free = append(c.free, cell)
		}
	}
	if err := c.table.Truncate(int64(len(c.cells)) * recordBytes); err != nil {
		return err
	}
	return c.data.Truncate(int64(len(c.cells)) * ChunkBytes)
}

func (c *Cache) loadRecord(cell int, b []byte) bool {
	field := func(i int) int { return int(binary.LittleEndian.Uint32(b[len(Key{})+4*i:])) }
	chunks, chunk, bytes := field(0), field(1), field(2)
	if uint32(field(3)) != crc32.Checksum(b[:recordBytes-4], castagnoli) || chunk >= chunks || bytes > ChunkBytes {
		return false
	}
	s := c.OpenSet(Key(b), chunks)
	defer s.Close()
	return c.attach(&entry{set: s, chunk: chunk, cell: cell, bytes: bytes})
}
