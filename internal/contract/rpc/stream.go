package rpc

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
)

// Stream is a Method whose server sends events before its reply. It is for trusted servers.
type Stream[Req, Event, Resp any] string

// frame is one line of a stream. The last has no event.
type frame[Event, Resp any] struct {
	Event *Event `json:"event,omitempty"`
	Reply *Resp  `json:"reply,omitempty"`
	Error *Error `json:"error,omitempty"`
}

// Call invokes the method, and gives each event to onEvent. Errors are as for Method.Call.
func (s Stream[Req, Event, Resp]) Call(ctx context.Context, c Client, req Req, onEvent func(Event)) (resp Resp, _ error) {
	body, err := json.Marshal(req)
	if err != nil {
		return resp, fmt.Errorf("encode %s: %w", s, err)
	}
	reply, err := c.Post(ctx, string(s), bytes.NewReader(body))
	if err != nil {
		return resp, err
	}
	defer reply.Close()
	for dec := json.NewDecoder(reply); ; {
		var f frame[Event, Resp]
		switch err := dec.Decode(&f); {
		case err != nil:
			return resp, fmt.Errorf("read the reply to %s: %w", s, err)
		case f.Error != nil:
			return resp, f.Error
		case f.Reply != nil:
			return *f.Reply, nil
		case f.Event != nil:
			onEvent(*f.Event)
		}
	}
}

// Handle serves the method on mux with f, which may call emit from any goroutine until it returns.
func (s Stream[Req, Event, Resp]) Handle(mux *http.ServeMux, f func(ctx context.Context, req Req, emit func(Event)) (Resp, error)) {
	mux.HandleFunc("POST "+string(s), func(w http.ResponseWriter, r *http.Request) {
		req, err := read[Req](w, r, string(s))
		if err != nil {
			WriteError(w, err)
			return
		}
		var mu sync.Mutex
		send := func(f frame[Event, Resp]) {
			mu.Lock()
			defer mu.Unlock()
			// These fail only if the caller has gone, which ends the context.
			_ = json.NewEncoder(w).Encode(f)
			_ = http.NewResponseController(w).Flush()
		}
		resp, err := f(r.Context(), req, func(e Event) { send(frame[Event, Resp]{Event: &e}) })
		if err != nil {
			code := Internal
			errors.As(err, &code)
			send(frame[Event, Resp]{Error: &Error{Code: code, Message: err.Error()}})
			return
		}
		send(frame[Event, Resp]{Reply: &resp})
	})
}

// Post sends a body of any size, and returns the body of a successful reply. The server refuses
// with WriteError.
func (c Client) Post(ctx context.Context, path string, body io.Reader) (io.ReadCloser, error) {
	const maxErrorBytes = 64 << 10
	r, err := c.post(ctx, path, body)
	if err != nil {
		return nil, err
	}
	res, err := c.HTTP.Do(r)
	if err != nil {
		return nil, err
	}
	if res.StatusCode == http.StatusOK {
		return res.Body, nil
	}
	defer res.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(res.Body, maxErrorBytes)) // a cut reply is reported by its status
	return nil, decodeError(path, res.StatusCode, text)
}
