package engine

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// Error is a failure with the status that Docker gives it.
type Error struct {
	Status  int
	Message string
}

func (e *Error) Error() string { return e.Message }

// Errorf returns an *Error.
func Errorf(status int, format string, args ...any) error {
	return &Error{Status: status, Message: fmt.Sprintf(format, args...)}
}

// Invalid is the error for a malformed request.
func Invalid(format string, args ...any) error { return Errorf(http.StatusBadRequest, format, args...) }

// Unsupported refuses an option of a request. The alternative is a whole sentence.
func Unsupported(what, alternative string) error {
	return Invalid("Warren does not support %s. %s", what, alternative)
}

// StatusOf returns the status for an error of this package, of Warren's API or of a guest's agent.
func StatusOf(err error) int {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Status
	}
	if e, ok := errors.AsType[*client.Error](err); ok {
		// Docker's clients take a 401 for a registry's, and any 404 for a missing container or image.
		switch {
		case e.Code == http.StatusUnauthorized:
			return http.StatusForbidden
		case e.Code != http.StatusNotFound || errors.Is(e, client.ErrNotFound):
			return e.Code
		}
	}
	switch {
	case errors.Is(err, envd.NotFound):
		return http.StatusNotFound
	case errors.Is(err, envd.InvalidArgument), errors.Is(err, envd.Unauthenticated):
		return http.StatusBadRequest
	case errors.Is(err, envd.PermissionDenied):
		return http.StatusForbidden
	}
	return http.StatusInternalServerError
}
