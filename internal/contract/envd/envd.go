// Package envd holds the wire format of E2B's in-guest protocol, and a client for it.
//
// The protocol is Connect with the JSON codec, plus plain HTTP for file contents. The client treats
// the agent as hostile: every frame and reply is bounded.
package envd

import (
	"fmt"
	"net/http"
)

// Version is the release of E2B's agent whose features Warren's agent has. SDKs gate calls on it.
const Version = "0.6.13"

// The routes.
const (
	PathHealth = "/health"
	PathFiles  = "/files"

	PathStart       = "/process.Process/Start"
	PathConnect     = "/process.Process/Connect"
	PathList        = "/process.Process/List"
	PathSendInput   = "/process.Process/SendInput"
	PathStreamInput = "/process.Process/StreamInput"
	PathSendSignal  = "/process.Process/SendSignal"
	PathCloseStdin  = "/process.Process/CloseStdin"
	PathUpdate      = "/process.Process/Update"

	PathStat             = "/filesystem.Filesystem/Stat"
	PathListDir          = "/filesystem.Filesystem/ListDir"
	PathMakeDir          = "/filesystem.Filesystem/MakeDir"
	PathMove             = "/filesystem.Filesystem/Move"
	PathRemove           = "/filesystem.Filesystem/Remove"
	PathWatchDir         = "/filesystem.Filesystem/WatchDir"
	PathCreateWatcher    = "/filesystem.Filesystem/CreateWatcher"
	PathGetWatcherEvents = "/filesystem.Filesystem/GetWatcherEvents"
	PathRemoveWatcher    = "/filesystem.Filesystem/RemoveWatcher"
)

// Content types and headers.
const (
	ContentTypeUnary  = "application/json"
	ContentTypeStream = "application/connect+json"

	// HeaderTimeout bounds a call, in milliseconds. On Start it also bounds the command.
	HeaderTimeout = "Connect-Timeout-Ms"
	// HeaderKeepalive asks for a keepalive event after that many idle seconds.
	HeaderKeepalive = "Keepalive-Ping-Interval"
	// HeaderOffset is Warren's addition. It counts the bytes of a command's output, of all kinds
	// together. On a Connect request it says where to resume; on the reply, where the stream begins.
	HeaderOffset = "Warren-Output-Offset"
)

// Code classifies a refusal. It is an error itself, so errors.Is(err, envd.NotFound) works.
type Code string

// The codes of the Connect protocol that Warren uses.
const (
	Canceled           Code = "canceled"
	Unknown            Code = "unknown"
	InvalidArgument    Code = "invalid_argument"
	DeadlineExceeded   Code = "deadline_exceeded" // on Start: the command was killed
	NotFound           Code = "not_found"
	AlreadyExists      Code = "already_exists"
	PermissionDenied   Code = "permission_denied"
	ResourceExhausted  Code = "resource_exhausted"
	FailedPrecondition Code = "failed_precondition"
	OutOfRange         Code = "out_of_range"
	Unimplemented      Code = "unimplemented"
	Internal           Code = "internal"
	Unavailable        Code = "unavailable" // the sandbox is gone, or the connection broke
	DataLoss           Code = "data_loss"
	Unauthenticated    Code = "unauthenticated" // also an unknown guest user
)

func (c Code) Error() string { return string(c) }

// Status returns the HTTP status of a unary call that fails with the code.
func (c Code) Status() int {
	switch c {
	case Canceled:
		return 499
	case InvalidArgument, FailedPrecondition, OutOfRange:
		return http.StatusBadRequest
	case DeadlineExceeded:
		return http.StatusGatewayTimeout
	case NotFound:
		return http.StatusNotFound
	case AlreadyExists:
		return http.StatusConflict
	case PermissionDenied:
		return http.StatusForbidden
	case ResourceExhausted:
		return http.StatusTooManyRequests
	case Unimplemented:
		return http.StatusNotImplemented
	case Unavailable:
		return http.StatusServiceUnavailable
	case Unauthenticated:
		return http.StatusUnauthorized
	default:
		return http.StatusInternalServerError
	}
}

func codeOf(status int) Code {
	switch status {
	case http.StatusBadRequest:
		return InvalidArgument
	case http.StatusUnauthorized:
		return Unauthenticated
	case http.StatusForbidden:
		return PermissionDenied
	case http.StatusNotFound:
		return NotFound
	case http.StatusTooManyRequests, http.StatusInsufficientStorage:
		return ResourceExhausted
	case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return Unavailable
	case http.StatusInternalServerError:
		return Internal
	default:
		return Unknown
	}
}

// Error is a refusal. Its message comes from the guest, so it is not to be trusted.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// Unwrap returns the code.
func (e *Error) Unwrap() error { return e.Code }

// Errorf returns an *Error.
func Errorf(code Code, format string, args ...any) error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Empty is a message without fields.
type Empty struct{}
