package simhost

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Hook runs in place of a method. It calls serve to let the host do the work. Panicking with
// http.ErrAbortHandler breaks the connection.
type Hook func(ctx context.Context, serve func()) error

// interceptor counts the calls that a host gets, and runs their hooks.
type interceptor struct {
	mu    sync.Mutex
	hooks map[string]Hook
	calls map[string]int
}

// Intercept sets the hook of the method with that path. Nil removes it.
func (i *interceptor) Intercept(method string, hook Hook) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.hooks[method] = hook
}

// Calls says how often the method with that path was called.
func (i *interceptor) Calls(method string) int {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.calls[method]
}

func (i *interceptor) intercept(w http.ResponseWriter, r *http.Request, methods http.Handler) {
	i.mu.Lock()
	i.calls[r.URL.Path]++
	hook := i.hooks[r.URL.Path]
	i.mu.Unlock()
	if hook == nil {
		methods.ServeHTTP(w, r)
		return
	}
	// Only a server that has read the body notices a caller that goes away.
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	reply := httptest.NewRecorder()
	if err := hook(r.Context(), func() { methods.ServeHTTP(reply, r) }); err != nil {
		rpc.WriteError(w, err)
		return
	}
	w.WriteHeader(reply.Code)
	_, _ = reply.Body.WriteTo(w)
}
