package layer

import (
	"context"
	"fmt"
	"slices"
	"sort"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
)

// remoteFetches bounds the fetches in flight for one remote layer.
const remoteFetches = 16

// Remote is a disk outside the store.
type Remote interface {
	// Read fills the pieces with verified data. Only rpc.Damaged is final.
	Read(ctx context.Context, pieces []Piece) error
}

// Piece is a buffer, and the offset in a disk to fill it from.
type Piece struct {
	Buffer []byte
	Offset int64
}

// NewRemote returns a reference to a layer whose data stays where it is. The store gets only the
// extents, which must all be of data, and the origin, from which Config.OpenRemote finds the data
// again. Until that upload the layer does not survive the process.
func (lib *Library) NewRemote(origin []byte, extents []Extent, source Remote) *Layer {
	x := &index{id: newID(), extents: extents, origin: origin}
	for i := range extents {
		extents[i].Pos = x.dataBlocks
		x.dataBlocks += extents[i].Count
	}
	l := lib.newLayer(x.id, extents, x.dataBlocks)
	l.draft, l.remote = x, newRemote(x, source)
	return lib.register(l)
}

// remote is a remote layer as a source for the cache.
type remote struct {
	*index
	source Remote
	turns  chan struct{}
}

func newRemote(x *index, source Remote) *remote {
	return &remote{index: x, source: source, turns: make(chan struct{}, remoteFetches)}
}

// Turns implements cache.Separate, so that a slow registry does not hold up reads of the store.
func (r *remote) Turns() chan struct{} { return r.turns }

// Matches is always false, since there is no checksum. Chunks that an earlier process cached are fetched again.
func (*remote) Matches(int, []byte) bool { return false }

func (r *remote) Fetch(ctx context.Context, first, n int) ([]byte, error) {
	data := make([]byte, (n-1)*cache.ChunkBytes+r.chunkBytes(first+n-1))
	pos := uint32(first * cache.ChunkBlocks)
	i := sort.Search(len(r.extents), func(i int) bool { return r.extents[i].Pos+r.extents[i].Count > pos })
	var pieces []Piece
	for p := data; len(p) > 0; i++ {
		e := r.extents[i]
		size := min(len(p), int(e.Pos+e.Count-pos)*BlockBytes)
		pieces = append(pieces, Piece{Buffer: p[:size], Offset: int64(e.Block+pos-e.Pos) * BlockBytes})
		p, pos = p[size:], pos+uint32(size/BlockBytes)
	}
	return data, r.source.Read(ctx, pieces)
}

func (l *Layer) readRemote(ctx context.Context, p []byte, pos uint32) error {
	if l.set.Read(cache.NoWait, l.remote, p, int64(pos)*BlockBytes) == nil {
		return nil
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return l.lib.store.RetryElsewhere(ctx, "the image's registry", func(ctx context.Context) error {
		return l.set.Read(ctx, l.remote, p, int64(pos)*BlockBytes)
	})
}

func decodeRemoteIndex(id ID, data []byte) (*index, error) {
	d := newDecoder(data, remoteMagic, id)
	x := &index{id: id}
	x.extents, x.dataBlocks = d.extents()
	if x.origin = d.bytes(len(d.rest)); len(x.origin) == 0 || slices.ContainsFunc(x.extents, func(e Extent) bool { return e.Pos == Zeros }) {
		d.fail("it has no origin, or an extent of zeros")
	}
	if err := d.finish(); err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", id.indexKey(), err)
	}
	return x, nil
}
