package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	maxBodyBytes = 1 << 20
	// BodyTimeout is how long a caller has to send a body that is not a stream.
	BodyTimeout = 30 * time.Second
)

func writeJSON(w http.ResponseWriter, status int, body any) {
	if body == nil {
		w.WriteHeader(status)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	_ = enc.Encode(body) // fails only if the caller has gone
}

// body reads the request's JSON. No body counts as an empty object.
func (r request) body() ([]byte, error) {
	// The server has no read timeout, for the gateway's sake.
	conn := http.NewResponseController(r.w)
	_ = conn.SetReadDeadline(time.Now().Add(BodyTimeout))
	data, err := io.ReadAll(http.MaxBytesReader(r.w, r.Body, maxBodyBytes))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, statusErrorf(http.StatusRequestEntityTooLarge, "", "the request body is larger than %d bytes", maxBodyBytes)
	} else if err != nil {
		return nil, invalidf("cannot read the request body: %v", err)
	}
	_ = conn.SetReadDeadline(time.Time{})
	switch data = bytes.TrimSpace(data); {
	case len(data) == 0:
		return []byte("{}"), nil
	case !utf8.Valid(data):
		return nil, invalidf("the request body is not UTF-8")
	}
	if err := json.Unmarshal(data, new(json.RawMessage)); err != nil {
		return nil, invalidf("the request body is not JSON: %v", err)
	}
	return data, nil
}

// decode reads a body of Warren's API. A field that this release does not know is refused.
func (r request) decode(into any) error {
	data, err := r.body()
	if err != nil {
		return err
	}
	return decodeStrictly(data, "", into)
}

// withBody makes a handler of one that takes the decoded body.
func withBody[Body any](serve func(request, Body) (reply, error)) func(request) (reply, error) {
	return func(r request) (reply, error) {
		var body Body
		if err := r.decode(&body); err != nil {
			return reply{}, err
		}
		return serve(r, body)
	}
}

// noFields is the body of a request that takes no options.
type noFields struct{}

func decodeStrictly(data []byte, path string, into any) error {
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	err := dec.Decode(into)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if path = strings.Trim(path+"."+mismatch.Field, "."); path == "" {
			path = "the request body"
		}
		return invalidf("%s cannot be the JSON value %.100s", path, mismatch.Value)
	} else if err != nil {
		return invalidf("bad request body: %.200s", strings.TrimPrefix(err.Error(), "json: "))
	}
	return checkNulls(data, reflect.TypeOf(into), path)
}

// fields maps the keys of an object in E2B's API to where their values go: a pointer, the fields
// of a nested object, or unsupported.
type fields map[string]any

// unsupported marks an option of E2B's that is refused unless it is empty. It names the feature.
type unsupported string

// decodeFields reads a body of E2B's API.
func (r request) decodeFields(f fields) error {
	data, err := r.body()
	if err != nil {
		return err
	}
	return f.decode(data, "")
}

// decode matches keys exactly. One that it does not know is refused unless it is null, because
// ignoring an option would give the caller another sandbox than the one asked for.
func (f fields) decode(data []byte, path string) error {
	var object map[string]json.RawMessage
	if err := decodeStrictly(data, path, &object); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(object)) {
		value, name := object[key], strings.TrimPrefix(path+"."+key, ".")
		if string(value) == "null" {
			continue
		}
		var err error
		switch into := f[key].(type) {
		case nil:
			err = invalidf("the option %.100q is not supported", name)
		case unsupported:
			if bare := strings.Join(strings.Fields(string(value)), ""); bare != "[]" && bare != "{}" {
				err = invalidf("the option %q is not supported: Warren has no %s", name, into)
			}
		case fields:
			err = into.decode(value, name)
		default:
			err = decodeStrictly(value, name, into)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
