package layer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"sort"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	mapMagic = "WRN--MAP"
	// packedMapVersion is that of a map with places. One without them has formatVersion.
	packedMapVersion = 2
	maxDataFiles     = 16
)

// localMap is the record that makes a local layer's files readable after a restart.
type localMap struct {
	bootID     string
	extents    []Extent
	dataBlocks uint32
	files      int
	// places has an element for each extent. If it is nil, there is one file, with each block at its own offset.
	places []place
}

// place is where an extent of data begins in a layer's files.
type place struct{ file, block uint32 }

// add appends a block, as part of the last extent if it continues that in both the layered file and the file.
func (m *localMap) add(block uint32, state State, at place) {
	e := Extent{Block: block, Count: 1, Pos: Zeros}
	if state == Data {
		e.Pos = m.dataBlocks
		m.dataBlocks++
	} else {
		at = place{}
	}
	if i := len(m.extents) - 1; i >= 0 && m.extents[i].End() == block {
		last, began := &m.extents[i], m.places[i]
		if state == Data && last.Pos != Zeros && at == (place{began.file, began.block + last.Count}) || state != Data && last.Pos == Zeros {
			last.Count++
			return
		}
	}
	m.extents, m.places = append(m.extents, e), append(m.places, at)
}

func (m localMap) encode(id ID) []byte {
	version := uint32(formatVersion)
	if m.places != nil {
		version = packedMapVersion
	}
	b := appendVersionedHeader(make([]byte, 0, 128+8*len(m.extents)), mapMagic, version, id)
	b = append(binary.AppendUvarint(b, uint64(len(m.bootID))), m.bootID...)
	if b = appendExtents(b, m.extents); m.places == nil {
		return appendChecksum(b)
	}
	b = binary.AppendUvarint(b, uint64(m.files))
	for i, at := range m.places {
		if m.extents[i].Pos != Zeros {
			b = binary.AppendUvarint(binary.AppendUvarint(b, uint64(at.file)), uint64(at.block))
		}
	}
	return appendChecksum(b)
}

func decodeMap(id ID, data []byte) (m localMap, err error) {
	d := newVersionedDecoder(data, mapMagic, packedMapVersion, id)
	m.bootID = string(d.bytes(d.number(256)))
	m.extents, m.dataBlocks = d.extents()
	if d.version != packedMapVersion {
		m.files = min(int(m.dataBlocks), 1)
		return m, d.finish()
	}
	m.files, m.places = d.number(maxDataFiles), make([]place, len(m.extents))
	if m.files == 0 && m.dataBlocks > 0 {
		d.fail("it has data and no file")
	}
	for i, e := range m.extents {
		if e.Pos != Zeros {
			m.places[i] = place{file: uint32(d.number(max(m.files-1, 0))), block: uint32(d.number(math.MaxUint32))}
		}
	}
	return m, d.finish()
}

// dataFileSuffix ends the name of one of a local layer's files of data.
func dataFileSuffix(number int) string {
	if number == 0 {
		return dataSuffix
	}
	return "." + strconv.Itoa(number) + dataSuffix
}

// openLocal opens the files that a map describes. The layer is not registered.
func (lib *Library) openLocal(id ID, m localMap) (*Layer, error) {
	var files []*os.File
	for i := range m.files {
		f, err := os.Open(lib.path(id, dataFileSuffix(i)))
		if err != nil {
			closeAll(files)
			return nil, err
		}
		files = append(files, f)
	}
	l := lib.newLayer(id, m.extents, m.dataBlocks)
	l.data, l.places = files, m.places
	return l, nil
}

func closeAll(files []*os.File) {
	for _, f := range files {
		_ = f.Close() // may be nil, or closed
	}
}

// readLocal fills p, which is whole blocks within one data extent, from the layer's own files.
func (l *Layer) readLocal(p []byte, block uint32) error {
	file, at := l.data[0], int64(block)
	if l.places != nil {
		i := sort.Search(len(l.extents), func(i int) bool { return l.extents[i].End() > block })
		file, at = l.data[l.places[i].file], int64(l.places[i].block)+int64(block-l.extents[i].Block)
	}
	switch _, err := file.ReadAt(p, at*BlockBytes); {
	case errors.Is(err, io.EOF):
		return rpc.Errorf(rpc.Damaged, "the local file of layer %s is cut short", l.id)
	case err != nil:
		return fmt.Errorf("read layer %s: %w", l.id, err)
	}
	return nil
}

// allocate finds room for new blocks all at once. ext4 would otherwise account for each as it is written, which
// takes a third longer. A lack of room is left for the write to report.
func allocate(f *os.File, mode uint32, block, count int64) {
	_ = unix.Fallocate(int(f.Fd()), mode, block*BlockBytes, count*BlockBytes)
}
