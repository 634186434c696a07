package registry

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/warren-vm/warren/internal/contract/imageref"
)

// manifestReader reads the indexes and the manifest of one image. Docker Hub limits the GETs of these,
// so it takes them from what an earlier look-up read wherever their digests match.
type manifestReader struct {
	*session
	known map[string][]byte // by digest
	// read holds the documents that the image turned out to have.
	read [][]byte
}

func newManifestReader(s *session, known [][]byte) *manifestReader {
	r := &manifestReader{session: s, known: map[string][]byte{}}
	for _, data := range known {
		r.known[digestOf(data)] = data
	}
	return r
}

func digestOf(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }

// top returns the document that a tag or a digest names. It always asks the registry, whose answer
// proves that the login may read the document.
func (r *manifestReader) top(ctx context.Context, id string) (m document, digest string, err error) {
	var data []byte
	if len(r.known) > 0 {
		if digest, err = r.head(ctx, id); err != nil {
			return m, "", err
		}
		data = r.known[digest]
	}
	return r.decode(ctx, id, data)
}

// child returns a document that an index lists.
func (r *manifestReader) child(ctx context.Context, digest string) (document, error) {
	if err := checkDigest("manifest", digest); err != nil {
		return document{}, err
	}
	m, _, err := r.decode(ctx, digest, r.known[digest])
	return m, err
}

// decode parses a document, which it first downloads if data is nil.
func (r *manifestReader) decode(ctx context.Context, id string, data []byte) (m document, digest string, err error) {
	if data == nil {
		if data, err = r.get(ctx, "manifest", id); err != nil {
			return m, "", err
		}
	}
	r.read = append(r.read, data)
	err = unmarshal("manifest", id, data, &m)
	return m, digestOf(data), err
}

// head returns the digest of what id names, or nothing if only a GET can tell. Some registries omit
// the digest or refuse the method, so only one that is down or busy gives an error.
func (r *manifestReader) head(ctx context.Context, id string) (string, error) {
	res, err := r.request(ctx, http.MethodHead, "manifest", id, http.Header{"Accept": {manifestTypes}})
	if reply, ok := errors.AsType[*transport.Error](err); ok && triesFor(reply.StatusCode) == 1 || errors.Is(err, ErrMissing) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	defer res.Body.Close()
	if imageref.IsDigest(id) {
		return id, nil
	}
	return res.Header.Get("Docker-Content-Digest"), nil
}
