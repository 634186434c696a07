package layer

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/warren-vm/warren/internal/collection/ledger"
)

const (
	touchedMagic    = "WRNTOUCH"
	maxTouchedBytes = 1 << 20
)

// Span is a run of a layered file's blocks.
type Span struct{ Block, Count uint32 }

// Touched lists what restores have read of a memory and of a root drive, in the order of the first reads. It is only a
// hint, so it may be replaced, and losing it loses only time. It is stored under the ID of the memory's top layer, and is
// collected with that layer.
type Touched struct{ Memory, Disk []Span }

func (t Touched) encode(id ID) []byte {
	b := appendHeader(nil, touchedMagic, id)
	for _, spans := range [...][]Span{t.Memory, t.Disk} {
		b = binary.AppendUvarint(b, uint64(len(spans)))
		for _, s := range spans {
			b = binary.AppendUvarint(binary.AppendUvarint(b, uint64(s.Block)), uint64(s.Count))
		}
	}
	return appendChecksum(b)
}

func decodeTouched(id ID, data []byte) (t Touched, err error) {
	d := newDecoder(data, touchedMagic, id)
	for _, spans := range [...]*[]Span{&t.Memory, &t.Disk} {
		for range d.number(len(d.rest) / 2) {
			block := d.number(MaxBlocks)
			*spans = append(*spans, Span{Block: uint32(block), Count: uint32(d.number(MaxBlocks - block))})
		}
	}
	if err := d.finish(); err != nil {
		return Touched{}, fmt.Errorf("%s is damaged: %w", id.touchedKey(), err)
	}
	return t, nil
}

func (id ID) touchedKey() string { return ledger.LayerFolder + id.String() + ledger.TouchedSuffix }

// ReadTouched makes one attempt to read a layer's record.
func (lib *Library) ReadTouched(ctx context.Context, id ID) (Touched, error) {
	data, err := lib.store.Get(ctx, id.touchedKey(), maxTouchedBytes)
	if err != nil {
		return Touched{}, err
	}
	return decodeTouched(id, data)
}

// WriteTouched makes one attempt to replace a layer's record.
func (lib *Library) WriteTouched(ctx context.Context, id ID, t Touched) error {
	return lib.store.Put(ctx, id.touchedKey(), t.encode(id))
}
