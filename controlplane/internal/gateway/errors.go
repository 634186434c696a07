package gateway

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// E2B's SDKs match these two texts.
const (
	messageNotFound   = "The sandbox was not found"
	messagePortClosed = "The sandbox is running but port is not open"
)

// messageNoRoom has the words on which Harbor waits for room.
const messageNoRoom = "There is no room to resume the sandbox now: the maximum number of concurrent sandboxes is reached"

// refusal is a reply that the gateway makes itself, in E2B's form.
type refusal struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	Sandbox string `json:"sandboxId,omitempty"`
	Port    int    `json:"port,omitempty"`
	Reason  string `json:"reason,omitempty"`
}

func (r refusal) Error() string { return r.Message }

func refuse(status int, message string) error { return refusal{Code: status, Message: message} }

// fail turns an error into a reply.
func (g *gateway) fail(w http.ResponseWriter, r *http.Request, to target, err error) {
	var (
		reply      refusal
		notRunning *NotRunningError
	)
	switch {
	case errors.As(err, &reply):
	case errors.As(err, &notRunning):
		reply = refusal{Code: http.StatusBadGateway, Message: messageNotFound, Sandbox: to.sandbox}
		if to.owner {
			reply.Reason = notRunning.Reason
		}
		// SDKs show only the message.
		if reply.Reason != "" && to.agent() {
			reply.Message += ": " + reply.Reason
		}
	case errors.Is(err, rpc.Busy):
		w.Header().Set("Retry-After", "1")
		reply = refusal{Code: http.StatusTooManyRequests, Message: messageNoRoom, Sandbox: to.sandbox}
	default:
		// Not 502, which tells an SDK that the sandbox is dead.
		reply = refusal{Code: http.StatusServiceUnavailable, Message: "The sandbox cannot be reached now", Sandbox: to.sandbox}
		if to.owner {
			reply.Message += ": " + err.Error()
		}
		if r.Context().Err() == nil {
			g.log.Warn("cannot reach a sandbox", "sandbox", to.sandbox, "port", to.port, "error", err)
		}
	}
	body, _ := json.Marshal(reply) // strings and numbers always encode
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Access-Control-Allow-Origin", "*")
	w.WriteHeader(reply.Code)
	_, _ = w.Write(body) // fails only if the caller has gone
}
