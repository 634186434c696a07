package overlaybd

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/testkit/overlaybdtest"
)

func blobOf(data []byte) Blob {
	return Blob{Bytes: int64(len(data)), Read: func(_ context.Context, p []byte, off int64) error {
		copy(p, data[off:off+int64(len(p))])
		return nil
	}}
}

func noise(r *rand.Rand, n int) []byte {
	data, alphabet := make([]byte, n), 1+r.IntN(256)
	for i := range data {
		data[i] = byte(r.IntN(alphabet))
	}
	return data
}

func readAll(ctx context.Context, blobs ...Blob) ([]byte, error) {
	d, err := Open(ctx, blobs)
	if err != nil {
		return nil, err
	}
	got := make([]byte, min(d.Bytes(), 1<<20))
	return got, d.Read(ctx, Span{got, 0})
}

func TestAStackReadsAsItsWritesInOrder(t *testing.T) {
	const diskBytes = 256 << 10
	for seed := range uint64(40) {
		r := rand.New(rand.NewPCG(seed, 0))
		want := make([]byte, diskBytes)
		var blobs []Blob
		for range 1 + r.IntN(7) {
			var writes []overlaybdtest.Write
			for off := r.IntN(64) * 512; off < diskBytes; off += r.IntN(3) * r.IntN(40) * 512 {
				n := min((1+r.IntN(40))*512, diskBytes-off)
				w := overlaybdtest.Write{Offset: int64(off), Zeros: n}
				if clear(want[off : off+n]); r.IntN(4) > 0 {
					w.Data, w.Zeros = noise(r, n), 0
					copy(want[off:], w.Data)
				}
				writes, off = append(writes, w), off+n
			}
			blob := overlaybdtest.ZFile(overlaybdtest.LSMT(diskBytes, writes), overlaybdtest.Algorithm(1+r.IntN(2)), 512<<r.IntN(8))
			if r.IntN(2) == 0 {
				blob = overlaybdtest.Wrap(blob)
			}
			blobs = append(blobs, blobOf(blob))
		}
		d, err := Open(t.Context(), blobs)
		if err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		spans := []Span{{bytes.Repeat([]byte{1}, diskBytes), 0}}
		for range 20 {
			off := r.IntN(diskBytes)
			spans = append(spans, Span{make([]byte, 1+r.IntN(min(20000, diskBytes-off))), int64(off)})
		}
		if err := errors.Join(d.Read(t.Context(), spans[0]), d.Read(t.Context(), spans[1:]...)); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		for _, s := range spans {
			if !bytes.Equal(s.Buffer, want[s.Offset:][:len(s.Buffer)]) {
				t.Fatalf("seed %d: %d bytes at %d are wrong", seed, len(s.Buffer), s.Offset)
			}
		}
		for off, n := range d.Data {
			clear(want[off : off+n])
		}
		if !bytes.Equal(want, make([]byte, diskBytes)) {
			t.Fatalf("seed %d: there is data outside the ranges of Data", seed)
		}
	}
}

func TestAReadFetchesOnlyItsBlocksInOneRequest(t *testing.T) {
	data := noise(rand.New(rand.NewPCG(1, 0)), 4<<20)
	writes := []overlaybdtest.Write{{Data: data[:2<<20]}, {Offset: 3 << 20, Data: data[2<<20:]}}
	blob := blobOf(overlaybdtest.ZFile(overlaybdtest.LSMT(8<<20, writes), overlaybdtest.LZ4, 4096))
	var requests, fetched atomic.Int64
	d, err := Open(t.Context(), []Blob{{Bytes: blob.Bytes, Read: func(ctx context.Context, p []byte, off int64) error {
		requests.Add(1)
		fetched.Add(int64(len(p)))
		return blob.Read(ctx, p, off)
	}}})
	if err != nil {
		t.Fatal(err)
	}
	requests.Store(0)
	if err := d.Read(t.Context(), Span{make([]byte, 8192), 2<<20 - 8192}, Span{make([]byte, 8192), 3 << 20}); err != nil {
		t.Fatal(err)
	}
	if requests.Load() != 1 || fetched.Load() > 64<<10 {
		t.Errorf("the read took %d requests, and %d bytes with the indexes", requests.Load(), fetched.Load())
	}
}

func sampleLSMT() []byte {
	data := noise(rand.New(rand.NewPCG(2, 0)), 1024)
	return overlaybdtest.LSMT(16<<10, []overlaybdtest.Write{{Offset: 512, Data: data}, {Offset: 4096, Zeros: 512}, {Offset: 8192, Data: data[:512]}})
}

func TestADamagedByteNeverChangesWhatIsRead(t *testing.T) {
	for _, algorithm := range []overlaybdtest.Algorithm{overlaybdtest.LZ4, overlaybdtest.Zstd} {
		blob := overlaybdtest.Wrap(overlaybdtest.ZFile(sampleLSMT(), algorithm, 4096))
		want, err := readAll(t.Context(), blobOf(blob))
		if err != nil {
			t.Fatal(err)
		}
		for i := range blob {
			blob[i] ^= 1 << (i % 8)
			got, err := readAll(t.Context(), blobOf(blob))
			if err == nil && !bytes.Equal(got, want) || err != nil && !errors.Is(err, ErrMalformed) && !errors.Is(err, ErrUnsupported) {
				t.Fatalf("algorithm %d, byte %d: wrong data, or the error %v", algorithm, i, err)
			}
			blob[i] ^= 1 << (i % 8)
		}
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	compress := func(file []byte) []byte { return overlaybdtest.ZFile(file, overlaybdtest.LZ4, 4096) }
	withTrailer := func(at int, value byte) []byte {
		blob := compress(sampleLSMT())
		trailer := blob[len(blob)-zfileHeaderBytes:]
		trailer[at] = value
		clear(trailer[28:32])
		le.PutUint32(trailer[28:], checksum(0, trailer))
		return blob
	}
	sector := make([]byte, 512)
	for want, blob := range map[string][]byte{
		"neither a ZFile nor a tar": []byte("\x1f\x8b\x08 an ordinary layer"),
		"holds no ZFile":            overlaybdtest.Wrap(sector),
		"cut short":                 overlaybdtest.Wrap(compress(sampleLSMT()))[:2100],
		"not compressed":            sampleLSMT(),
		"no checksums":              withTrailer(88, 0),
		"dictionary":                withTrailer(78, 1),
		"neither LZ4 nor zstd":      withTrailer(76, 0),
		"sealed LSMT":               compress(make([]byte, 8192)),
		"limit is 1 TiB":            compress(overlaybdtest.LSMT(2<<40, nil)),
		"past the end":              compress(overlaybdtest.LSMT(4096, []overlaybdtest.Write{{Offset: 4096, Data: sector}})),
		"out of order":              compress(overlaybdtest.LSMT(4096, []overlaybdtest.Write{{Offset: 512, Data: sector}, {Data: sector}})),
	} {
		if _, err := Open(t.Context(), []Blob{blobOf(blob)}); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "overlaybd") {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestAHugeIndexIsRefusedBeforeItIsRead(t *testing.T) {
	file := sampleLSMT()
	trailer := file[len(file)-lsmtHeaderBytes:]
	le.PutUint64(trailer[40:], MaxIndexBytes/lsmtEntryBytes+1)
	_, err := openLSMT(t.Context(), Blob{Bytes: 1 << 40, Read: func(_ context.Context, p []byte, _ int64) error {
		if copy(p, trailer) != len(p) {
			t.Errorf("%d bytes were asked for", len(p))
		}
		return nil
	}}, 0, new(budget), sha256.New())
	if !errors.Is(err, ErrUnsupported) {
		t.Errorf("got %v", err)
	}
}

func wantNoOtherError(t *testing.T, err error) {
	if err != nil && !errors.Is(err, ErrMalformed) && !errors.Is(err, ErrUnsupported) {
		t.Error(err)
	}
}

func FuzzBlob(f *testing.F) {
	for _, algorithm := range []overlaybdtest.Algorithm{overlaybdtest.LZ4, overlaybdtest.Zstd} {
		blob := overlaybdtest.ZFile(sampleLSMT(), algorithm, 4096)
		f.Add(overlaybdtest.Wrap(blob))
		blob[len(blob)-zfileHeaderBytes+32] &^= flagDigest // so that changes get past the trailer's checksum
		f.Add(blob)
	}
	f.Fuzz(func(t *testing.T, blob []byte) {
		_, err := readAll(t.Context(), blobOf(blob))
		wantNoOtherError(t, err)
	})
}

// FuzzIndex compresses after the change, so that no checksum hides it from the LSMT parser.
func FuzzIndex(f *testing.F) {
	file := sampleLSMT()
	index, trailer := len(file)-2*lsmtHeaderBytes, len(file)-lsmtHeaderBytes+len(lsmtMagic)
	lower := blobOf(overlaybdtest.ZFile(file, overlaybdtest.LZ4, 4096))
	f.Add(file[index:index+64], file[trailer:trailer+32])
	f.Fuzz(func(t *testing.T, entries, fields []byte) {
		changed := slices.Clone(file)
		copy(changed[index:], entries)
		copy(changed[trailer:], fields)
		_, err := readAll(t.Context(), lower, blobOf(overlaybdtest.ZFile(changed, overlaybdtest.LZ4, 4096)))
		wantNoOtherError(t, err)
	})
}
