package rpc

import (
	"context"
	"fmt"
	"io"
	"net/http"
)

// HeaderRequestID carries the ID of the user's request that a call is made for.
const HeaderRequestID = "X-Request-Id"

type requestIDKey struct{}

// WithRequestID returns a context whose calls carry the ID.
func WithRequestID(ctx context.Context, id string) context.Context {
	return context.WithValue(ctx, requestIDKey{}, id)
}

// post returns a call's request, with its context's request ID.
func (c Client) post(ctx context.Context, path string, body io.Reader) (*http.Request, error) {
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, c.Base+path, body)
	if err != nil {
		return nil, fmt.Errorf("call %s: %w", path, err)
	}
	if id, ok := ctx.Value(requestIDKey{}).(string); ok {
		r.Header.Set(HeaderRequestID, id)
	}
	return r, nil
}
