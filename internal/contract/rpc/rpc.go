// Package rpc carries typed calls between Warren's own processes, as JSON over HTTP.
//
// A method's path holds its version. Within a version, fields are only added, and both sides
// ignore fields that they do not know.
package rpc

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/warren-vm/warren/internal/trace"
)

// MaxMessageBytes bounds a request and a reply.
const MaxMessageBytes = 256 << 20

// Empty is the request or reply of a method that needs none.
type Empty struct{}

// Client reaches one server.
type Client struct {
	HTTP *http.Client
	// Base is the scheme and address, such as "https://10.0.0.2:8002".
	Base string
	// MaxReplyBytes lowers MaxMessageBytes for a server that is not trusted.
	MaxReplyBytes int64
}

// Method names one call and fixes its types. Its value is the URL path.
type Method[Req, Resp any] string

// Call invokes the method. An *Error is the server's answer. Any other error leaves it unknown
// whether the call took effect.
func (m Method[Req, Resp]) Call(ctx context.Context, c Client, req Req) (Resp, error) {
	var resp Resp
	body, err := json.Marshal(req)
	if err != nil {
		return resp, fmt.Errorf("encode %s: %w", m, err)
	}
	r, err := c.post(ctx, string(m), bytes.NewReader(body))
	if err != nil {
		return resp, err
	}
	r.Header.Set("Content-Type", "application/json")
	res, err := c.HTTP.Do(r)
	if err != nil {
		return resp, err
	}
	defer res.Body.Close()

	limit := c.MaxReplyBytes
	if limit == 0 { // the server is trusted
		limit = MaxMessageBytes
		trace.Merge(ctx, res.Header)
	}
	body, err = io.ReadAll(io.LimitReader(res.Body, limit+1))
	switch {
	case err != nil:
		return resp, fmt.Errorf("read the reply to %s: %w", m, err)
	case int64(len(body)) > limit:
		return resp, fmt.Errorf("the reply to %s exceeds %d bytes", m, limit)
	case res.StatusCode != http.StatusOK:
		return resp, decodeError(string(m), res.StatusCode, body)
	}
	if err := json.Unmarshal(body, &resp); err != nil {
		return resp, fmt.Errorf("decode the reply to %s: %w", m, err)
	}
	return resp, nil
}

// Handle serves the method on mux with f.
func (m Method[Req, Resp]) Handle(mux *http.ServeMux, f func(context.Context, Req) (Resp, error)) {
	mux.HandleFunc("POST "+string(m), func(w http.ResponseWriter, r *http.Request) {
		req, err := read[Req](w, r, string(m))
		if err != nil {
			WriteError(w, err)
			return
		}
		ctx := trace.Start(r.Context())
		resp, err := f(ctx, req)
		if err != nil {
			WriteError(w, err)
			return
		}
		_, phases := trace.Result(ctx)
		trace.Write(w.Header(), phases)
		write(w, http.StatusOK, resp)
	})
}

func read[Req any](w http.ResponseWriter, r *http.Request, method string) (req Req, _ error) {
	// Reading to the end lets the server notice a caller that goes away.
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, MaxMessageBytes))
	if err == nil {
		err = json.Unmarshal(body, &req)
	}
	if err != nil {
		return req, Errorf(Invalid, "decode %s: %v", method, err)
	}
	return req, nil
}

func write(w http.ResponseWriter, status int, v any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // fails only if the caller has gone
}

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
