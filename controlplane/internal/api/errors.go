package api

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/leader/sandboxes"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func statusErrorf(status int, errorCode, format string, args ...any) error {
	return &client.Error{Code: status, ErrorCode: errorCode, Message: fmt.Sprintf(format, args...)}
}

func invalidf(format string, args ...any) error { return rpc.Errorf(rpc.Invalid, format, args...) }

// wireError is the one place where an error gets its status.
func wireError(err error) *client.Error {
	if e, ok := errors.AsType[*client.Error](err); ok {
		return e
	}
	e := &client.Error{Code: http.StatusInternalServerError, Message: err.Error()}
	if errors.As(err, new(state.QuotaError)) {
		e.ErrorCode = "quota"
	}
	switch {
	case errors.Is(err, sandboxes.ErrKeyMismatch):
		e.Code, e.ErrorCode = http.StatusConflict, "idempotency_request_mismatch"
	case errors.Is(err, sandboxes.ErrNotUnique):
		e.Code, e.ErrorCode = http.StatusConflict, client.CodeNotUnique
	case errors.Is(err, consensus.ErrUnknownOutcome):
		e.ErrorCode = client.CodeUnknownOutcome
	case errors.Is(err, rpc.Invalid):
		e.Code = http.StatusBadRequest
	case errors.Is(err, rpc.Denied):
		e.Code = http.StatusForbidden
	case errors.Is(err, rpc.NotFound):
		e.Code = http.StatusNotFound
	case errors.Is(err, rpc.Conflict):
		e.Code = http.StatusConflict
	case errors.Is(err, rpc.Busy):
		e.Code = http.StatusTooManyRequests
	case errors.Is(err, rpc.Unavailable):
		e.Code = http.StatusServiceUnavailable
	}
	return e
}

// reword adds to every 429 of E2B's routes the words that E2B has for a full team. Harbor waits for
// room when it sees them, and otherwise fails its trial.
func (rt route) reword(err error) error {
	if !errors.Is(err, rpc.Busy) || strings.HasPrefix(rt.path, ownPrefix) {
		return err
	}
	return fmt.Errorf("%w; try again later, as when the maximum number of concurrent sandboxes or builds is reached", err)
}

func fail(w http.ResponseWriter, err error) {
	e := wireError(err)
	switch e.Code {
	case http.StatusTooManyRequests:
		w.Header().Set("Retry-After", "1")
	case http.StatusInternalServerError:
		// The call may have taken effect.
		w.Header().Set("Should-Retry", "false")
	}
	writeJSON(w, e.Code, e)
}
