package registry

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// Access returns the login and the client to connect with now.
type Access func(context.Context) (hostrpc.RegistryLogin, *Client, error)

// Repository reads ranges of one repository's blobs, for as long as it is needed. It stays with the
// mirror or the registry that last served it, and connects anew when that fails. It is safe for
// concurrent use.
type Repository struct {
	ref        string
	access     Access
	connecting chan struct{} // a lock
	current    atomic.Pointer[session]
}

// NewRepository returns the repository of a reference.
func NewRepository(ref string, access Access) *Repository {
	return &Repository{ref: ref, access: access, connecting: make(chan struct{}, 1)}
}

// ReadAt fills p, which is not empty, from a blob. A range cannot be checked against the blob's
// digest, so the caller needs checksums of its own.
func (r *Repository) ReadAt(ctx context.Context, blob hostrpc.ImageLayer, p []byte, off int64) error {
	if !imageref.IsDigest(blob.Digest) {
		return refuse(ErrFormat, "%.150q is not a SHA-256 digest", blob.Digest)
	}
	s := r.current.Load()
	if s != nil {
		if err := s.readRange(ctx, blob, p, off); err == nil || ctx.Err() != nil {
			return s.explain(err)
		}
		r.current.CompareAndSwap(s, nil)
	}
	select {
	case r.connecting <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if s = r.current.Load(); s != nil { // another reader has connected meanwhile
		<-r.connecting
		return s.explain(s.readRange(ctx, blob, p, off))
	}
	defer func() { <-r.connecting }()
	login, c, err := r.access(ctx)
	if err != nil {
		return err
	}
	return c.each(ctx, hostrpc.ImageSource{Ref: r.ref, Login: login}, func(_ imageref.Ref, s *session) error {
		err := s.readRange(ctx, blob, p, off)
		if err == nil {
			r.current.Store(s)
		}
		return err
	})
}

func (s *session) readRange(ctx context.Context, blob hostrpc.ImageLayer, p []byte, off int64) error {
	span := fmt.Sprintf("%d-%d", off, off+int64(len(p))-1)
	res, err := s.request(ctx, http.MethodGet, "blob", blob.Digest, http.Header{"Accept": {"*/*"}, "Range": {"bytes=" + span}})
	if err != nil {
		return err
	}
	defer res.Body.Close()
	switch got := res.Header.Get("Content-Range"); {
	case res.StatusCode == http.StatusOK:
		if int64(len(p)) != blob.Bytes {
			return refuse(ErrFormat, "%s serves no ranges of blobs, which an overlaybd image needs", s.host)
		}
	case got != fmt.Sprintf("bytes %s/%d", span, blob.Bytes) && got != "bytes "+span+"/*":
		return refuse(ErrDigest, "%s sent %.80q when asked for bytes %s of blob %s, which has %d", s.host, got, span, blob.Digest, blob.Bytes)
	}
	_, err = io.ReadFull(res.Body, p)
	return err
}
