package registry

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// maxCuts bounds how often in a row a download is resumed without making progress.
const maxCuts = 5

// Download gives a layer's blob to consume, and succeeds only if its size and digest are right.
// Until then, consume has seen bytes that are not verified. It is called again, from the first
// byte, if a mirror fails. A reply that is cut short is taken up where it stopped.
func (c *Client) Download(ctx context.Context, src hostrpc.LayerSource, consume func(io.Reader) error) error {
	if !imageref.IsDigest(src.Layer.Digest) {
		return refuse(ErrFormat, "%.150q is not a SHA-256 digest", src.Layer.Digest)
	}
	return c.each(ctx, src.ImageSource, func(_ imageref.Ref, s *session) error {
		b := &blobReader{ctx: ctx, session: s, layer: src.Layer, hash: sha256.New(), firstWait: c.firstWait}
		defer b.hangUp()
		err := consume(b)
		// Damage in transit also looks like a malformed layer, and the digest tells which it was.
		if err == nil || errors.Is(err, ErrFormat) {
			_, _ = io.Copy(io.Discard, b)
		}
		switch {
		case b.err != nil && !errors.Is(b.err, io.EOF):
			return b.err
		case err != nil:
			return consumerError{err}
		}
		return nil
	})
}

// blobReader returns io.EOF only at the end of a blob that is right.
type blobReader struct {
	ctx       context.Context
	session   *session
	layer     hostrpc.ImageLayer
	firstWait time.Duration

	body   io.ReadCloser
	hash   hash.Hash
	offset int64
	cuts   int
	err    error
}

func (b *blobReader) Read(p []byte) (n int, _ error) {
	for n == 0 && b.err == nil && len(p) > 0 {
		n, b.err = b.read(p)
	}
	return n, b.err
}

func (b *blobReader) read(p []byte) (int, error) {
	if b.offset == b.layer.Bytes {
		if got := fmt.Sprintf("sha256:%x", b.hash.Sum(nil)); got != b.layer.Digest {
			return 0, refuse(ErrDigest, "%s sent %s for blob %s", b.session.host, got, b.layer.Digest)
		}
		return 0, io.EOF
	}
	if b.body == nil {
		if err := b.connect(); err != nil {
			return 0, err
		}
	}
	n, err := b.body.Read(p[:min(int64(len(p)), b.layer.Bytes-b.offset)])
	if n > 0 {
		b.hash.Write(p[:n])
		b.offset, b.cuts = b.offset+int64(n), 0
	}
	switch {
	case err == nil || b.offset == b.layer.Bytes:
		return n, nil
	case errors.Is(err, io.EOF):
		return n, refuse(ErrDigest, "%s sent %d bytes for blob %s, which has %d", b.session.host, b.offset, b.layer.Digest, b.layer.Bytes)
	}
	b.hangUp()
	if b.cuts++; b.cuts > maxCuts {
		return n, err
	}
	await.Sleep(b.ctx, b.firstWait<<(b.cuts-1))
	return n, context.Cause(b.ctx)
}

func (b *blobReader) connect() error {
	header := http.Header{"Accept": {"*/*"}}
	if b.offset > 0 {
		header.Set("Range", fmt.Sprintf("bytes=%d-", b.offset))
	}
	res, err := b.session.request(b.ctx, http.MethodGet, "blob", b.layer.Digest, header)
	if err != nil {
		return err
	}
	b.body = res.Body
	if res.StatusCode == http.StatusOK {
		if _, err := io.CopyN(io.Discard, b.body, b.offset); err != nil {
			return fmt.Errorf("it cut the blob short, and serves no ranges: %w", err)
		}
	} else if !strings.HasPrefix(res.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", b.offset)) {
		return errors.New("it sent another range than was asked for")
	}
	return nil
}

func (b *blobReader) hangUp() {
	if b.body != nil {
		b.body.Close()
		b.body = nil
	}
}
