package client

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
)

// Kinds of failure, for use with [errors.Is].
var (
	// ErrInvalid is status 400 or 413: the request is malformed, out of range or too large.
	ErrInvalid = errors.New("invalid request")
	// ErrUnauthorized is status 401: the API key is missing or wrong.
	ErrUnauthorized = errors.New("unauthorized")
	// ErrForbidden is status 403: the key's role is too low, or a quota that waiting does not free is used up.
	ErrForbidden = errors.New("forbidden")
	// ErrNotFound is status 404 from Warren itself: the object does not exist. A 404 from a proxy,
	// or one with the ErrorCode "unknown_route", does not match.
	ErrNotFound = errors.New("not found")
	// ErrConflict is status 409: the name is taken, or the object is in use or in the wrong state.
	ErrConflict = errors.New("conflict")
	// ErrBusy is status 429, after the last retry: the cluster, the pool or the team's quota is full.
	ErrBusy = errors.New("busy")
	// ErrUnavailable is status 503: the cluster has no leader or no working host.
	ErrUnavailable = errors.New("unavailable")
)

// Error is the body of every failed call. It has the shape of E2B's errors.
type Error struct {
	// Code is the HTTP status.
	Code int `json:"code"`
	// Message is for people, and names the cause.
	Message string `json:"message"`
	// ErrorCode is for programs, where the status does not say enough.
	ErrorCode string `json:"error_code,omitempty"`
}

// Values of ErrorCode that say nothing about the object that was asked for.
const (
	codeUnknownRoute    = "unknown_route"
	codeUnexpectedReply = "unexpected_reply" // made by this package
)

func (e *Error) Error() string { return e.Message }

// Is matches the package's sentinel errors.
func (e *Error) Is(target error) bool {
	switch e.Code {
	case http.StatusBadRequest, http.StatusRequestEntityTooLarge:
		return target == ErrInvalid
	case http.StatusUnauthorized:
		return target == ErrUnauthorized
	case http.StatusForbidden:
		return target == ErrForbidden
	case http.StatusNotFound:
		return target == ErrNotFound && e.ErrorCode != codeUnknownRoute && e.ErrorCode != codeUnexpectedReply
	case http.StatusConflict:
		return target == ErrConflict
	case http.StatusTooManyRequests:
		return target == ErrBusy
	case http.StatusServiceUnavailable:
		return target == ErrUnavailable
	}
	return false
}

func decodeError(status int, body []byte) *Error {
	var e Error
	if json.Unmarshal(body, &e) == nil && e.Code == status && e.Message != "" {
		return &e
	}
	return &Error{
		Code:      status,
		Message:   fmt.Sprintf("unexpected reply %d %s: %.200q", status, http.StatusText(status), body),
		ErrorCode: codeUnexpectedReply,
	}
}
