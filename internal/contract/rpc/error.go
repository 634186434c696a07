package rpc

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
)

// Code classifies a server's refusal. It is an error itself, so errors.Is(err, rpc.NotFound) works
// on both sides of a call.
type Code string

// The codes.
const (
	Invalid     Code = "invalid"     // the request is wrong, and repeating it cannot help
	NotFound    Code = "not_found"   // the object does not exist
	Conflict    Code = "conflict"    // the object is in a state that forbids the call
	Denied      Code = "denied"      // the caller may not do this
	Busy        Code = "busy"        // there is no room now; nothing was done
	Unavailable Code = "unavailable" // something that the server needs is down
	Damaged     Code = "damaged"     // stored data is missing or corrupt, for good
	Unloadable  Code = "unloadable"  // the VMM refused a capture that storage served without a fault
	Unmountable Code = "unmountable" // the guest refused to mount a volume at a path
	Unrunnable  Code = "unrunnable"  // the guest could not start its entrypoint
	Internal    Code = "internal"    // anything else
)

func (c Code) Error() string { return string(c) }

// Error is a refusal that a server sent.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// Unwrap returns the code.
func (e *Error) Unwrap() error { return e.Code }

// Errorf returns an error that keeps its code across a call, however it is wrapped.
func Errorf(code Code, format string, args ...any) error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// WriteError sends err as a failed call's reply.
func WriteError(w http.ResponseWriter, err error) {
	code := Internal
	errors.As(err, &code)
	write(w, http.StatusInternalServerError, Error{Code: code, Message: err.Error()})
}

func decodeError(method string, status int, body []byte) error {
	var e Error
	if json.Unmarshal(body, &e) != nil || e.Code == "" {
		return fmt.Errorf("call %s: status %d: %.200q", method, status, body)
	}
	return &e
}
