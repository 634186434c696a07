package engine

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// Archive returns the request's body as a plain tar. Clients may compress it, and do not say how.
func (r *Request) Archive() (plain io.Reader, err error) {
	body := bufio.NewReader(r.Body)
	head, _ := body.Peek(10) // a body that is shorter or broken fails when it is read
	switch {
	case bytes.HasPrefix(head, []byte("\x1f\x8b\x08")):
		plain, err = gzip.NewReader(body)
	case bytes.HasPrefix(head, []byte("BZh")) && bytes.HasSuffix(head, []byte("1AY&SY")):
		plain = bzip2.NewReader(body)
	case bytes.HasPrefix(head, []byte("\xfd7zXZ\x00")):
		plain, err = xz.NewReader(body)
	case bytes.HasPrefix(head, []byte("\x28\xb5\x2f\xfd")):
		plain, err = zstd.NewReader(body, zstd.WithDecoderConcurrency(1)) // without goroutines, it needs no Close
	default:
		plain = body
	}
	if err != nil {
		return nil, Invalid("cannot decompress the archive: %v", err)
	}
	return plain, nil
}
