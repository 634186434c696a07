package unpack

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

const (
	// MaxPathBytes bounds a name and a link's target, as Linux does.
	MaxPathBytes = 4095
	// maxWindowBytes bounds the memory of a zstd stream. It is what the zstd program accepts unasked.
	maxWindowBytes = 128 << 20
	blockBytes     = 4096
	bufferBytes    = 256 << 10
)

var (
	// ErrMalformed is the error of a layer that is no tar, or that describes an impossible tree.
	ErrMalformed = errors.New("malformed layer")
	// ErrTooLarge is the error of a layer past the size in its Limits.
	ErrTooLarge = errors.New("too many bytes")
	// ErrTooManyFiles is the error of a layer past the count in its Limits.
	ErrTooManyFiles = errors.New("too many files")
)

// Decompress returns the tar in a plain, gzip or zstd stream. It goes by the content, since media
// types are often wrong.
func Decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, bufferBytes)
	magic, _ := buffered.Peek(4) // the next read meets the error again
	switch {
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b, 8}):
		z, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, fmt.Errorf("%w: %w", ErrMalformed, err)
		}
		return z, nil
	case string(magic) == "\x28\xb5\x2f\xfd", len(magic) == 4 && magic[0]&0xf0 == 0x50 && string(magic[1:]) == "\x2a\x4d\x18":
		z, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindowBytes))
		if err != nil {
			return nil, err
		}
		return z.IOReadCloser(), nil
	}
	return io.NopCloser(buffered), nil
}

// Limits bound one layer.
type Limits struct {
	// Bytes bounds both the tar and the files in it, which differ if some are sparse.
	Bytes int64
	Files int64
}

// Summary describes a layer.
type Summary struct {
	DiffID string
	// Bytes is the files' size in whole blocks.
	Bytes int64
	// Files counts the entries, and the directories that they imply.
	Files int64
}

// Scan reads a tar to its end in constant memory, and stops at the first header past the limits.
func Scan(ctx context.Context, r io.Reader, limits Limits) (Summary, error) {
	var sum Summary
	hash := sha256.New()
	// An entry's headers take a few blocks beside its data.
	stream := &io.LimitedReader{R: io.TeeReader(contextReader{ctx, r}, hash), N: min(limits.Bytes, 1<<60) + 1<<20}
	entries := tar.NewReader(stream)
	var previous string
	for {
		h, err := next(entries)
		if errors.Is(err, io.EOF) {
			if _, err = io.Copy(io.Discard, stream); err != nil {
				err = fmt.Errorf("%w: %w", ErrMalformed, err)
			}
			h = nil
		}
		switch {
		case ctx.Err() != nil:
			return sum, context.Cause(ctx)
		case stream.N <= 0 || err == nil && h != nil && h.Size > limits.Bytes-sum.Bytes:
			return sum, ErrTooLarge
		case err != nil:
			return sum, err
		case h == nil:
			sum.DiffID = fmt.Sprintf("sha256:%x", hash.Sum(nil))
			return sum, nil
		}
		stream.N += 4 * 512
		sum.Bytes += (h.Size + blockBytes - 1) / blockBytes * blockBytes
		sum.Files += newParts(previous, h.Name)
		if previous = h.Name; sum.Files > limits.Files {
			return sum, ErrTooManyFiles
		}
	}
}

// newParts counts the parts of a name that the one before it lacks, and at least one.
func newParts(previous, name string) int64 {
	previous += "/"
	shared := 0
	for i := 0; i < len(name) && i < len(previous) && name[i] == previous[i]; i++ {
		if name[i] == '/' {
			shared = i + 1
		}
	}
	return int64(strings.Count(name[shared:], "/")) + 1
}

// next returns the next entry, with its name made absolute and free of "." and "..".
func next(entries *tar.Reader) (*tar.Header, error) {
	for {
		h, err := entries.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil, io.EOF
		case err != nil && !errors.Is(err, tar.ErrInsecurePath):
			return nil, fmt.Errorf("%w: %w", ErrMalformed, err)
		case h.Typeflag == tar.TypeXGlobalHeader:
			continue
		case len(h.Name) > MaxPathBytes || len(h.Linkname) > MaxPathBytes:
			return nil, fmt.Errorf("%w: the name or target of %.100q is longer than %d bytes", ErrMalformed, h.Name, MaxPathBytes)
		case h.Size < 0 || h.Uid < 0 || h.Gid < 0 || h.Uid >= 1<<32-1 || h.Gid >= 1<<32-1:
			return nil, fmt.Errorf("%w: the size or owner of %.100q is out of range", ErrMalformed, h.Name)
		}
		h.Name = path.Clean("/" + h.Name)
		return h, nil
	}
}

type contextReader struct {
	ctx context.Context
	r   io.Reader
}

func (c contextReader) Read(p []byte) (int, error) {
	if c.ctx.Err() != nil {
		return 0, context.Cause(c.ctx)
	}
	return c.r.Read(p)
}
