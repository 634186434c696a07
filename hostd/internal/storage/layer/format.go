package layer

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// BlockBytes is the unit of a layered file.
	BlockBytes = cache.BlockBytes
	// MaxBlocks is the length of the largest layered file, 1 TiB.
	MaxBlocks = 1 << 28

	formatVersion = 1
	indexMagic    = "WRNINDEX"
	remoteMagic   = "WRNREMOT"
	packMagic     = "WRN-PACK"
	headerBytes   = 8 + 4 + len(ID{})
	maxIndexBytes = 1 << 30
)

// ErrVersion is the result of reading an intact record that another release wrote.
var ErrVersion = rpc.Errorf(rpc.Damaged, "its format version is unknown to this release")

// ID names a layer. It is random, and never used twice.
type ID [16]byte

func newID() (id ID) {
	_, _ = rand.Read(id[:]) // never fails
	return id
}

func (id ID) String() string { return hex.EncodeToString(id[:]) }

// MarshalText implements encoding.TextMarshaler.
func (id ID) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, id[:]), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *ID) UnmarshalText(text []byte) error {
	if len(text) == 2*len(id) {
		if _, err := hex.Decode(id[:], text); err == nil {
			return nil
		}
	}
	return fmt.Errorf("%.64q is not a layer's ID", text)
}

func (id ID) indexKey() string { return ledger.LayerFolder + id.String() + ledger.IndexSuffix }

func (id ID) packKey(pack int) string { return ledger.LayerID(id).PackKey(pack) }

// Zeros is the Pos of an extent that holds no data.
const Zeros = math.MaxUint32

// Extent is a run of blocks that a layer defines.
type Extent struct {
	Block, Count uint32
	// Pos is the place of the first block among the layer's data blocks, or Zeros.
	Pos uint32
}

// End is the block after the last.
func (e Extent) End() uint32 { return e.Block + e.Count }

// Clip returns the part of the extent between two blocks. The part must not be empty.
func (e Extent) Clip(from, to uint32) Extent {
	from, to = max(from, e.Block), min(to, e.End())
	if e.Pos != Zeros {
		e.Pos += from - e.Block
	}
	return Extent{Block: from, Count: to - from, Pos: e.Pos}
}

func appendHeader(b []byte, magic string, id ID) []byte {
	return appendVersionedHeader(b, magic, formatVersion, id)
}

func appendVersionedHeader(b []byte, magic string, version uint32, id ID) []byte {
	b = binary.LittleEndian.AppendUint32(append(b, magic...), version)
	return append(b, id[:]...)
}

func appendExtents(b []byte, extents []Extent) []byte {
	b = binary.AppendUvarint(b, uint64(len(extents)))
	var end uint32
	for _, e := range extents {
		count := uint64(e.Count) << 1
		if e.Pos == Zeros {
			count |= 1
		}
		b = binary.AppendUvarint(binary.AppendUvarint(b, uint64(e.Block-end)), count)
		end = e.End()
	}
	return b
}

func appendChecksum(b []byte) []byte {
	sum := sha256.Sum256(b)
	return append(b, sum[:]...)
}

// decoder reads a record. After the first fault, which err keeps, it returns zeros.
type decoder struct {
	rest    []byte
	version uint32
	err     error
}

// newDecoder checks a record's header and its closing checksum.
func newDecoder(data []byte, magic string, id ID) *decoder {
	return newVersionedDecoder(data, magic, formatVersion, id)
}

// newVersionedDecoder is newDecoder for a record that can have any version up to the latest.
func newVersionedDecoder(data []byte, magic string, latest uint32, id ID) *decoder {
	d := &decoder{}
	body := len(data) - sha256.Size
	if body < headerBytes || string(data[:len(magic)]) != magic {
		d.fail("it has no header")
		return d
	}
	switch d.version = binary.LittleEndian.Uint32(data[len(magic):]); {
	case sha256.Sum256(data[:body]) != [sha256.Size]byte(data[body:]):
		d.fail("its checksum is wrong")
	case d.version == 0 || d.version > latest:
		d.err = ErrVersion
	case !bytes.Equal(data[headerBytes-len(id):headerBytes], id[:]):
		d.fail("it belongs to another layer")
	default:
		d.rest = data[headerBytes:body]
	}
	return d
}

func (d *decoder) fail(reason string) {
	if d.rest = nil; d.err == nil {
		d.err = rpc.Errorf(rpc.Damaged, "%s", reason)
	}
}

func (d *decoder) number(limit int) int {
	v, n := binary.Uvarint(d.rest)
	if n <= 0 || v > uint64(limit) {
		d.fail("a number is out of range")
		return 0
	}
	d.rest = d.rest[n:]
	return int(v)
}

func (d *decoder) bytes(n int) []byte {
	if n > len(d.rest) {
		d.fail("it ends early")
		return make([]byte, n)
	}
	b := d.rest[:n]
	d.rest = d.rest[n:]
	return b
}

func (d *decoder) extents() (extents []Extent, dataBlocks uint32) {
	extents = make([]Extent, d.number(len(d.rest)/2))
	end := 0
	for i := range extents {
		block := end + d.number(MaxBlocks-end)
		count := d.number(2*(MaxBlocks-block) + 1)
		if count < 2 {
			d.fail("an extent is empty")
			return nil, 0
		}
		e := Extent{Block: uint32(block), Count: uint32(count >> 1), Pos: Zeros}
		if count&1 == 0 {
			e.Pos = dataBlocks
			dataBlocks += e.Count
		}
		extents[i], end = e, int(e.End())
	}
	return extents, dataBlocks
}

func (d *decoder) finish() error {
	if len(d.rest) > 0 {
		d.fail("it has bytes past its end")
	}
	return d.err
}
