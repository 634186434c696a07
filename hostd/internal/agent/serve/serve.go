// Package serve is the server's side of the Connect protocol, with the JSON codec.
package serve

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/envd"
)

// MaxRequestBytes bounds one message of a request.
const MaxRequestBytes = 16 << 20

// Call is what a request says beside its message.
type Call struct {
	// User is empty for the default user.
	User string
	// Timeout is zero for none.
	Timeout time.Duration
	Header  http.Header
}

// Context returns ctx with the call's timeout, if it has one.
func (c Call) Context(ctx context.Context) (context.Context, context.CancelFunc) {
	if c.Timeout == 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, c.Timeout)
}

// Unary serves a method with one request and one reply.
func Unary[Req, Resp any](mux *http.ServeMux, path string, f func(context.Context, Call, Req) (Resp, error)) {
	Prepare[Req]()
	handle(mux, path, envd.ContentTypeUnary, func(w http.ResponseWriter, r *http.Request) {
		resp, err := unary(w, r, f)
		if err != nil {
			e := Classify(err)
			JSON(w, e.Code.Status(), e)
			return
		}
		JSON(w, http.StatusOK, resp)
	})
}

func unary[Req, Resp any](w http.ResponseWriter, r *http.Request, f func(context.Context, Call, Req) (Resp, error)) (resp Resp, err error) {
	call, err := parseCall(r)
	if err != nil {
		return resp, err
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, MaxRequestBytes))
	if err != nil {
		return resp, envd.Errorf(envd.InvalidArgument, "read the request (at most %d bytes): %v", MaxRequestBytes, err)
	}
	var req Req
	if err := decode(body, &req); err != nil {
		return resp, err
	}
	ctx, cancel := call.Context(r.Context())
	defer cancel()
	return f(ctx, call, req)
}

// ServerStream serves a method with one request and many replies. It leaves the timeout to f.
func ServerStream[Req any](mux *http.ServeMux, path string, f func(context.Context, Call, Req, *Stream) error) {
	Prepare[Req]()
	streaming(mux, path, func(ctx context.Context, call Call, frames *envd.FrameReader, s *Stream) error {
		var req Req
		if err := receive(frames, &req); errors.Is(err, io.EOF) {
			return envd.Errorf(envd.InvalidArgument, "the request has no message")
		} else if err != nil {
			return err
		}
		// Reading to the end also lets the server notice a caller that goes away.
		if _, _, err := frames.Next(); !errors.Is(err, io.EOF) {
			return envd.Errorf(envd.InvalidArgument, "the request must have exactly one message")
		}
		return f(ctx, call, req, s)
	})
}

// ClientStream serves a method with many requests and an empty reply. After the last request, next
// returns io.EOF.
func ClientStream[Req any](mux *http.ServeMux, path string, f func(ctx context.Context, next func() (Req, error)) error) {
	streaming(mux, path, func(ctx context.Context, call Call, frames *envd.FrameReader, s *Stream) error {
		ctx, cancel := call.Context(ctx)
		defer cancel()
		if deadline, ok := ctx.Deadline(); ok {
			_ = s.control.SetReadDeadline(deadline) // fails only on a closed connection
		}
		err := f(ctx, func() (req Req, err error) {
			err = receive(frames, &req)
			return req, err
		})
		if err != nil {
			// Otherwise the server would wait for more of the request before it sent the error.
			s.Header().Set("Connection", "close")
			return err
		}
		return s.Send(envd.Empty{})
	})
}

func streaming(mux *http.ServeMux, path string, f func(context.Context, Call, *envd.FrameReader, *Stream) error) {
	handle(mux, path, envd.ContentTypeStream, func(w http.ResponseWriter, r *http.Request) {
		s := newStream(w, r)
		call, err := parseCall(r)
		if err == nil {
			err = f(r.Context(), call, &envd.FrameReader{R: r.Body, MaxBytes: MaxRequestBytes}, s)
		}
		s.end(err)
	})
}

func handle(mux *http.ServeMux, path, contentType string, h http.HandlerFunc) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		got, _, _ := strings.Cut(r.Header.Get("Content-Type"), ";")
		if !strings.EqualFold(strings.TrimSpace(got), contentType) {
			w.Header().Set("Accept-Post", contentType)
			JSON(w, http.StatusUnsupportedMediaType, envd.Error{Code: envd.Unimplemented, Message: "this method takes only " + contentType})
			return
		}
		h(w, r)
	})
}

// Prepare fills encoding/json's cache for T before the template is captured, so that no sandbox
// pays for it.
func Prepare[T any]() {
	var v T
	if text, err := json.Marshal(v); err == nil {
		_ = json.Unmarshal(text, &v)
	}
}

func receive(frames *envd.FrameReader, v any) error {
	flags, payload, err := frames.Next()
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return envd.Errorf(envd.InvalidArgument, "the request ends inside a frame")
	case err != nil:
		return err
	case flags == envd.FlagEnd:
		return io.EOF
	}
	return decode(payload, v)
}

func decode(text []byte, v any) error {
	if err := json.Unmarshal(text, v); err != nil {
		return envd.Errorf(envd.InvalidArgument, "decode the request: %v", err)
	}
	return nil
}

func parseCall(r *http.Request) (Call, error) {
	call := Call{Header: r.Header}
	if text := r.Header.Get(envd.HeaderTimeout); text != "" {
		ms, err := strconv.ParseUint(text, 10, 40)
		if err != nil {
			return call, envd.Errorf(envd.InvalidArgument, "%s is %.40q, not a number of milliseconds", envd.HeaderTimeout, text)
		}
		call.Timeout = time.Duration(ms) * time.Millisecond
	}
	if scheme, encoded, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Basic") {
		text, err := base64.StdEncoding.DecodeString(encoded)
		if err != nil {
			return call, envd.Errorf(envd.Unauthenticated, "the Authorization header is not valid base64")
		}
		// The password follows the last colon, so that "uid:gid" can be a user.
		call.User = string(text)
		if i := strings.LastIndexByte(call.User, ':'); i >= 0 {
			call.User = call.User[:i]
		}
	}
	return call, nil
}
