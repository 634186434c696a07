package engine

import (
	"bytes"
	"encoding/json"
	"io"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/internal/contract/envd"
)

const maxBodyBytes = 4 << 20

// Request is a call and the way to answer it.
type Request struct {
	*http.Request
	W     http.ResponseWriter
	Query url.Values

	params map[string]string
	minor  int
}

func parseQuery(text string) (url.Values, error) {
	query, err := url.ParseQuery(text)
	if err != nil {
		return nil, Invalid("the query is malformed: %.200v", err)
	}
	return query, nil
}

// Param returns a variable of the route's path.
func (r *Request) Param(name string) string { return r.params[name] }

// AtLeast reports whether the client speaks version 1.minor of the API, or a later one.
func (r *Request) AtLeast(minor int) bool { return r.minor >= minor }

// Bool reads a query parameter as Docker does: all but a few spellings of "no" are true.
func (r *Request) Bool(name string) bool {
	return !slices.Contains([]string{"", "0", "no", "false", "none"}, strings.ToLower(strings.TrimSpace(r.Query.Get(name))))
}

// TerminalSize reads the query of a resize.
func (r *Request) TerminalSize() (envd.Size, error) {
	rows, badRows := strconv.ParseUint(r.Query.Get("h"), 10, 32)
	cols, badCols := strconv.ParseUint(r.Query.Get("w"), 10, 32)
	if badRows != nil || badCols != nil {
		return envd.Size{}, Invalid("a resize needs the numbers h and w, and has %.20q and %.20q", r.Query.Get("h"), r.Query.Get("w"))
	}
	return ConsoleSize([2]uint{uint(rows), uint(cols)}), nil
}

// ConsoleSize converts Docker's pair of a height and a width.
func ConsoleSize(size [2]uint) envd.Size {
	return envd.Size{Rows: uint16(min(size[0], math.MaxUint16)), Cols: uint16(min(size[1], math.MaxUint16))}
}

// Decode reads the whole body as JSON. An empty body leaves into as it is.
func (r *Request) Decode(into any) error {
	body, err := io.ReadAll(http.MaxBytesReader(r.W, r.Body, maxBodyBytes))
	if err != nil {
		return Invalid("cannot read the request's body: %v", err)
	}
	if len(bytes.TrimSpace(body)) == 0 {
		return nil
	}
	if err := json.Unmarshal(body, into); err != nil {
		return Invalid("invalid JSON: %.300v", err)
	}
	return nil
}

// JSON sends a whole reply. It returns nil, so that a handler can end with it.
func (r *Request) JSON(status int, body any) error {
	r.W.Header().Set("Content-Type", "application/json")
	r.W.WriteHeader(status)
	enc := json.NewEncoder(r.W)
	enc.SetEscapeHTML(false)
	_ = enc.Encode(body) // fails only if the client has gone
	return nil
}

// Status sends a reply without a body. It returns nil, so that a handler can end with it.
func (r *Request) Status(status int) error {
	r.W.WriteHeader(status)
	return nil
}
