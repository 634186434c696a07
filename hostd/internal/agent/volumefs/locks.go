package volumefs

import (
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/await"
)

// confirmInterval is how often the guest retries telling an unreachable home which locks it has.
const confirmInterval = time.Second

// heldLock is a lock of one process or open file.
type heldLock struct {
	fileop.Lock
	// handle is the open file through which it was taken.
	owner, handle uint64
	pid           uint32
}

// without returns the locks, with l's range removed from those of l's owner.
func without(locks []heldLock, l heldLock) (rest []heldLock) {
	for _, h := range locks {
		if h.owner != l.owner || !h.Overlaps(l.Lock) {
			rest = append(rest, h)
			continue
		}
		if before := h; h.Start < l.Start {
			before.End = l.Start - 1
			rest = append(rest, before)
		}
		if h.End > l.End {
			h.Start = l.End + 1
			rest = append(rest, h)
		}
	}
	return rest
}

// with returns the locks with l added. It replaces its owner's locks in that range, and merges with adjacent ones of the
// same type.
func with(locks []heldLock, l heldLock) []heldLock {
	joined := l
	return append(slices.DeleteFunc(without(locks, l), func(h heldLock) bool {
		joins := h.owner == l.owner && h.Node == l.Node && h.Flock == l.Flock && h.Exclusive == l.Exclusive && (h.End+1 == l.Start || l.End+1 == h.Start)
		if joins {
			joined.Start, joined.End = min(joined.Start, h.Start), max(joined.End, h.End)
		}
		return joins
	}), joined)
}

// locks are those that the guest's processes have on one mount. It is safe for concurrent use.
type locks struct {
	client *client

	// sending is held while locks are sent to the home. It guards ticket.
	sending sync.Mutex
	ticket  uint64
	// unconfirmed says that the home may list locks for this guest that are not in held. sending guards it.
	unconfirmed bool
	confirming  atomic.Bool

	mu   sync.Mutex
	held []heldLock
	// changed is raised when a lock may have become free, here or in another sandbox.
	changed await.Signal
	// awaiting says that an AwaitLocks for the version awaited is in flight. All waiters share that request.
	awaiting bool
	awaited  int64
}

// current returns the guest's locks. The slice is never changed afterwards.
func (ls *locks) current() []heldLock {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.held
}

// edit replaces the locks with f's result, and reports whether they changed.
func (ls *locks) edit(f func([]heldLock) []heldLock) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	before := ls.held
	if ls.held = f(before); slices.Equal(before, ls.held) {
		return false
	}
	ls.changed.Raise()
	return true
}

// send asks the home to replace the locks in have with those in want. The caller holds sending.
func (ls *locks) send(have, want []heldLock) syscall.Errno {
	req := request(fileop.SetLocks, 0, "")
	if len(have) > 0 {
		req.Other = ls.ticket
	}
	for _, h := range want {
		req.Data = append(req.Data, fileop.EncodeLocks(h.Lock)...)
	}
	reply := ls.client.call(req)
	if reply.Errno == 0 {
		ls.ticket, ls.unconfirmed = uint64(reply.N), false
	}
	return syscall.Errno(reply.Errno)
}

// confirm tells the home which locks the guest has.
func (ls *locks) confirm() syscall.Errno {
	ls.sending.Lock()
	defer ls.sending.Unlock()
	held := ls.current()
	if len(held) == 0 && ls.ticket == 0 && !ls.unconfirmed {
		return 0
	}
	return ls.send(held, held)
}

// confirmLater repeats confirm until the home has answered it.
func (ls *locks) confirmLater() {
	if ls.confirming.Swap(true) {
		return
	}
	go func() {
		for {
			ls.confirming.Store(false)
			if errno := ls.confirm(); errno != syscall.EIO && errno != syscall.ENOSPC || ls.confirming.Swap(true) {
				return
			}
			time.Sleep(confirmInterval)
		}
	}()
}

// change sends a change to the home. It fails if the guest's processes rely on locks that the home has taken away.
func (ls *locks) change(req fileop.Request) fileop.Reply {
	for {
		if req.Flags &^= fileop.Locked; len(ls.current()) > 0 {
			req.Flags |= fileop.Locked
		}
		if reply := ls.client.call(req); syscall.Errno(reply.Errno) != fileop.LocksLost {
			return reply
		} else if ls.confirm() != 0 { // a new session must first show its ticket
			return fileop.Failure(0, syscall.EIO)
		}
	}
}

func (ls *locks) giveUp(f func([]heldLock) []heldLock) {
	if ls.edit(f) && ls.confirm() != 0 {
		ls.confirmLater()
	}
}

// unlock returns ENOLCK if it would split a lock, and there is no room for the second part.
func (ls *locks) unlock(l heldLock) (errno syscall.Errno) {
	ls.giveUp(func(held []heldLock) []heldLock {
		if rest := without(held, l); len(rest) <= fileop.MaxLocks {
			return rest
		}
		errno = syscall.ENOLCK
		return held
	})
	return errno
}

func (ls *locks) release(which func(heldLock) bool) {
	if slices.ContainsFunc(ls.current(), which) {
		ls.giveUp(func(held []heldLock) []heldLock { return slices.DeleteFunc(slices.Clone(held), which) })
	}
}

func conflicting(held []heldLock, l heldLock) (_ heldLock, found bool) {
	if i := slices.IndexFunc(held, func(h heldLock) bool { return h.owner != l.owner && h.Conflicts(l.Lock) }); i >= 0 {
		return held[i], true
	}
	return heldLock{}, false
}

func (ls *locks) testAtHome(l heldLock) fileop.Reply {
	req := request(fileop.TestLock, 0, "")
	req.Data = fileop.EncodeLocks(l.Lock)
	return ls.client.call(req)
}

// test returns a lock that conflicts with l.
func (ls *locks) test(l heldLock) (_ heldLock, found bool, _ syscall.Errno) {
	if other, found := conflicting(ls.current(), l); found {
		return other, true, 0
	}
	reply := ls.testAtHome(l)
	if others, _ := fileop.DecodeLocks(reply.Data); len(others) > 0 {
		return heldLock{Lock: others[0]}, true, 0
	}
	return heldLock{}, false, syscall.Errno(reply.Errno)
}

// try takes a lock, or returns EAGAIN.
func (ls *locks) try(l heldLock) syscall.Errno {
	errno := ls.take(l)
	if errno == syscall.EAGAIN && l.Flock {
		_ = ls.unlock(l) // as Linux does, or two readers who both want to write would wait for good
	}
	return errno
}

func (ls *locks) take(l heldLock) syscall.Errno {
	ls.sending.Lock()
	defer ls.sending.Unlock()
	held := ls.current()
	want := with(held, l)
	if _, found := conflicting(held, l); found {
		return syscall.EAGAIN
	} else if len(want) > fileop.MaxLocks {
		return syscall.ENOLCK
	}
	errno := ls.send(held, want)
	switch errno {
	case 0:
		ls.edit(func(held []heldLock) []heldLock { return with(held, l) })
	case syscall.EIO: // the home may have given the lock all the same
		ls.unconfirmed = true
		ls.confirmLater()
	}
	return errno
}

// await takes a lock once it is free, or returns EINTR.
func (ls *locks) await(interrupt <-chan struct{}, l heldLock) syscall.Errno {
	for errno := ls.try(l); ; errno = ls.try(l) {
		if errno != syscall.EAGAIN {
			return errno
		}
		for free := false; !free; {
			ls.mu.Lock()
			changed := ls.changed.Next()
			_, here := conflicting(ls.held, l)
			ls.mu.Unlock()
			if !here {
				reply := ls.testAtHome(l)
				if reply.Errno != 0 {
					return syscall.Errno(reply.Errno)
				}
				if free = len(reply.Data) == 0; free || !ls.watchHome(reply.N) {
					changed = alreadyChanged
				}
			}
			select {
			case <-interrupt:
				return syscall.EINTR
			case <-changed:
			}
		}
	}
}

var alreadyChanged = func() <-chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// watchHome raises changed once the version of the home's locks differs from the given one. It reports false if it already
// does.
func (ls *locks) watchHome(version int64) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.awaiting {
		return ls.awaited <= version
	}
	ls.awaiting, ls.awaited = true, version
	go func() {
		req := request(fileop.AwaitLocks, 0, "")
		req.Offset = version
		ls.client.call(req) // the next TestLock reports a failure
		ls.mu.Lock()
		defer ls.mu.Unlock()
		ls.awaiting = false
		ls.changed.Raise()
	}()
	return true
}
