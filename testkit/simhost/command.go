package simhost

import (
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// serveGuestOrCommand answers the start of a command with its PID and half a frame of output. The
// command never ends, and its stream is cut when its VM does.
func (h *Host) serveGuestOrCommand(w http.ResponseWriter, r *http.Request) {
	epoch, _ := strconv.ParseUint(r.Header.Get(hostrpc.HeaderEpoch), 10, 64)
	runs := func() bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		_, err := h.running(hostrpc.VM{Sandbox: r.Header.Get(hostrpc.HeaderSandbox), Epoch: epoch})
		return err == nil
	}
	if r.URL.Path != envd.PathStart || !runs() {
		h.serveGuest(w, r)
		return
	}
	_, _ = io.Copy(io.Discard, r.Body)
	started, _ := json.Marshal(envd.ProcessResponse{Event: envd.ProcessEvent{Start: &envd.Selector{PID: 1}}})
	w.Header().Set("Content-Type", envd.ContentTypeStream)
	_, _ = w.Write(append(envd.AppendFrameHeader(envd.AppendFrame(nil, 0, started), 0, 100), `{"event":`...))
	_ = http.NewResponseController(w).Flush()
	for runs() {
		if !await.Sleep(r.Context(), 10*time.Millisecond) {
			break
		}
	}
	panic(http.ErrAbortHandler)
}
