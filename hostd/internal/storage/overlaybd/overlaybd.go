// Package overlaybd reads disks in overlaybd's format, a range at a time.
//
// A disk is a stack of blobs. Each blob is an optional tar wrapper around a ZFile, which is
// compressed block by block, around an LSMT file, which maps runs of the disk's sectors to its own.
// Blobs come from strangers, so every number in them is checked, and memory is bounded.
package overlaybd

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sort"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// Limits of a disk.
const (
	MaxDiskBytes = 1 << 40
	// MaxIndexBytes bounds the indexes of all layers together.
	MaxIndexBytes = 128 << 20
)

const (
	parallelLayers = 8
	// Pieces of a layer that are at most joinBytes apart share a request.
	joinBytes = 32 << 10
)

var (
	// ErrMalformed is the result of a blob that breaks the format, or fails a checksum.
	ErrMalformed = errors.New("malformed overlaybd layer")
	// ErrUnsupported is the result of a blob that is past a limit, or uses a feature that is not read.
	ErrUnsupported = errors.New("unsupported overlaybd layer")
)

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
}

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrUnsupported, fmt.Sprintf(format, args...))
}

// Blob is a layer as a registry has it.
type Blob struct {
	Bytes int64
	// Read fills p from an offset. It is called concurrently, and only within Bytes.
	Read func(ctx context.Context, p []byte, off int64) error
}

func (b Blob) load(ctx context.Context, off, n int64) ([]byte, error) {
	if off < 0 || n < 0 || n > b.Bytes-off {
		return nil, malformed("it is cut short")
	}
	p := make([]byte, n)
	if n == 0 {
		return p, nil
	}
	return p, b.Read(ctx, p, off)
}

// budget is what is left of MaxIndexBytes.
type budget struct{ atomic.Int64 }

func (b *budget) spend(entries uint64, entryBytes int64) error {
	if entries > MaxIndexBytes || b.Add(int64(entries)*entryBytes) > MaxIndexBytes {
		return unsupported("the image's indexes take more than %d MiB", MaxIndexBytes>>20)
	}
	return nil
}

// Disk is an open stack of layers. It is safe for concurrent use.
type Disk struct {
	bytes    int64
	layers   []Blob    // their LSMT files
	mappings []mapping // of data alone, in order
	sum      [sha256.Size]byte
}

// Open reads the indexes of the blobs, of which the lowest comes first.
func Open(ctx context.Context, blobs []Blob) (*Disk, error) {
	if len(blobs) == 0 {
		return nil, malformed("the image has none")
	}
	layers := make([]lsmt, len(blobs))
	sums := make([][]byte, len(blobs))
	var spent budget
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelLayers)
	for i, b := range blobs {
		g.Go(func() error {
			sum := sha256.New()
			file, err := openZFile(ctx, b, &spent, sum)
			if err == nil {
				layers[i], err = openLSMT(ctx, file, int32(i), &spent, sum)
			}
			if err != nil {
				return fmt.Errorf("layer %d: %w", i+1, err)
			}
			sums[i] = sum.Sum(nil)
			return nil
		})
	}
	if err := g.Wait(); err != nil {
		return nil, err
	}
	d := &Disk{sum: sha256.Sum256(slices.Concat(sums...))}
	for _, l := range layers {
		d.layers, d.bytes = append(d.layers, l.file), cmp.Or(l.diskBytes, d.bytes) // the highest that has a size
	}
	d.mappings = slices.DeleteFunc(flatten(layers), func(m mapping) bool { return m.at == zeroed })
	if n := len(d.mappings); n > 0 && d.mappings[n-1].end() > d.bytes {
		return nil, malformed("it has data past the end of its disk of %d bytes", d.bytes)
	}
	return d, nil
}

// Bytes is the disk's size.
func (d *Disk) Bytes() int64 { return d.bytes }

// Sum is the SHA-256 of all that Open has read of the layers' headers and indexes.
func (d *Disk) Sum() [sha256.Size]byte { return d.sum }

// Data yields the offset and length of each range that a layer has data for, in order. The rest of
// the disk is zeros.
func (d *Disk) Data(yield func(off, n int64) bool) {
	for _, m := range d.mappings {
		if !yield(m.off, int64(m.bytes)) {
			return
		}
	}
}

// Span is a buffer, and the offset to fill it from.
type Span struct {
	Buffer []byte
	Offset int64
}

// Read fills the spans, with few requests if their data are close together in the layers.
func (d *Disk) Read(ctx context.Context, spans ...Span) error {
	pieces := map[int32][]Span{} // by layer, with offsets in its file
	for _, s := range spans {
		clear(s.Buffer)
		end := s.Offset + int64(len(s.Buffer))
		i := sort.Search(len(d.mappings), func(i int) bool { return d.mappings[i].end() > s.Offset })
		for ; i < len(d.mappings) && d.mappings[i].off < end; i++ {
			m := d.mappings[i].clip(s.Offset, end)
			pieces[m.layer] = append(pieces[m.layer], Span{s.Buffer[m.off-s.Offset:][:m.bytes], m.at})
		}
	}
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelLayers)
	for layer, rest := range pieces {
		slices.SortFunc(rest, func(a, b Span) int { return cmp.Compare(a.Offset, b.Offset) })
		for len(rest) > 0 {
			n, end := 0, rest[0].Offset
			// Gaps may add as much again as was asked for, so that scattered sectors cannot make a read huge.
			for slack := int64(joinBytes); n < len(rest) && rest[n].Offset-end <= min(slack, joinBytes); n++ {
				slack += int64(len(rest[n].Buffer)) - max(0, rest[n].Offset-end)
				end = max(end, rest[n].Offset+int64(len(rest[n].Buffer)))
			}
			run := rest[:n]
			rest = rest[n:]
			g.Go(func() error {
				data, err := d.layers[layer].load(ctx, run[0].Offset, end-run[0].Offset)
				if err != nil {
					return fmt.Errorf("layer %d: %w", layer+1, err)
				}
				for _, s := range run {
					copy(s.Buffer, data[s.Offset-run[0].Offset:])
				}
				return nil
			})
		}
	}
	return g.Wait()
}

// headBytes holds the wrapper's headers and the ZFile's.
const headBytes = 8 << 10

// unwrap returns a blob without its tar wrapper, if it has one, and the first bytes of that.
func unwrap(ctx context.Context, b Blob) (file Blob, head []byte, err error) {
	if head, err = b.load(ctx, 0, min(b.Bytes, headBytes)); err != nil {
		return file, nil, err
	}
	if bytes.HasPrefix(head, []byte(zfileMagic)) || bytes.HasPrefix(head, []byte(lsmtMagic)) {
		return b, head, nil
	}
	r := bytes.NewReader(head)
	entry, err := tar.NewReader(r).Next()
	if err != nil || entry.Typeflag != tar.TypeReg {
		return file, nil, malformed("it is neither a ZFile nor a tar that begins with one")
	}
	start := int64(len(head) - r.Len())
	if entry.Size > b.Bytes-start {
		return file, nil, malformed("it is cut short")
	}
	read := func(ctx context.Context, p []byte, off int64) error { return b.Read(ctx, p, start+off) }
	return Blob{Bytes: entry.Size, Read: read}, head[start:], nil
}
