package serve

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"os"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/envd"
)

// Classify gives an error its code.
func Classify(err error) *envd.Error {
	code := envd.Internal
	var errno unix.Errno
	switch {
	case errors.As(err, &code):
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		code = envd.DeadlineExceeded
	case errors.Is(err, context.Canceled):
		code = envd.Canceled
	case errors.As(err, &errno):
		code = errnoCode(errno)
	}
	return &envd.Error{Code: code, Message: err.Error()}
}

func errnoCode(errno unix.Errno) envd.Code {
	switch errno {
	case unix.ENOENT:
		return envd.NotFound
	case unix.EEXIST, unix.ENOTEMPTY:
		return envd.AlreadyExists
	case unix.EACCES, unix.EPERM, unix.EROFS:
		return envd.PermissionDenied
	case unix.ENOTDIR, unix.EISDIR, unix.EINVAL, unix.ENAMETOOLONG, unix.ELOOP, unix.EXDEV, unix.ENXIO, unix.ETXTBSY, unix.EBUSY:
		return envd.InvalidArgument
	case unix.ENOSPC, unix.EDQUOT, unix.ENOMEM, unix.EMFILE, unix.ENFILE:
		return envd.ResourceExhausted
	default:
		return envd.Internal
	}
}

// Error sends the failure of a plain HTTP route.
func Error(w http.ResponseWriter, err error) {
	status := Classify(err).Code.Status()
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		Refuse(w, http.StatusInsufficientStorage, "not enough disk space: "+err.Error())
		return
	}
	Refuse(w, status, err.Error())
}

// Refuse sends an error in the form that plain HTTP routes use.
func Refuse(w http.ResponseWriter, status int, message string) {
	JSON(w, status, struct {
		Code    int    `json:"code"`
		Message string `json:"message"`
	}{status, message})
}

// JSON sends a whole reply.
func JSON(w http.ResponseWriter, status int, v any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // fails only if the caller has gone
}
