package volume

import (
	"context"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/testkit/ensure"
)

// lock sets a session's locks to exclusive ones on the files, and returns the new ticket.
func (h *host) lock(want syscall.Errno, session string, ticket uint64, files ...uint64) uint64 {
	h.t.Helper()
	h.lastID++
	req := tracked(fileop.Request{Args: fileop.Args{ID: h.lastID, Op: fileop.SetLocks, Other: ticket}}, 0)
	for _, file := range files {
		req.Data = append(req.Data, fileop.EncodeLocks(fileop.Lock{Node: file, Exclusive: true})...)
	}
	reply := ensure.Value(h.Call(context.Background(), volumeID, session, req))
	if got := syscall.Errno(reply.Errno); got != want {
		h.t.Fatalf("%s locks %v: got %v, want %v", session, files, got, want)
	}
	return uint64(reply.N)
}

func (h *host) leave(session string) {
	ensure.Value(h.Call(context.Background(), volumeID, session, fileop.Request{Args: fileop.Args{Op: fileop.LeaveLocks}}))
}

func TestARollbackKeepsOnlyLocksThatHaveNotChanged(t *testing.T) {
	h := newHost(t)
	snapshot := h.lock(0, "a-1", 0, 5)
	h.lock(0, "a-1", snapshot)
	later := h.lock(0, "a-1", 0, 5)
	h = h.successor()
	h.lock(syscall.EAGAIN, "b-1", 0, 5)
	h.leave("a-1")
	h.lock(fileop.LocksLost, "a-2", snapshot, 5)
	h.lock(0, "a-3", later, 5)
	h.lock(fileop.LocksLost, "a-1", later, 5)
}
