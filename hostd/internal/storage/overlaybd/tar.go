package overlaybd

import (
	"archive/tar"
	"bytes"
	"context"
)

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
