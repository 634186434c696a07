package volumelink

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/await"
)

const (
	// renewInterval is a small part of the time for which a home keeps a silent session's locks.
	renewInterval = 5 * time.Second
	// leaveTimeout keeps a home that is down from holding up a sandbox's end.
	leaveTimeout = 2 * time.Second
)

// ErrGuestKeepsRunning keeps the guest's locks for the next hostd, if it is why a link's context ended.
var ErrGuestKeepsRunning = errors.New("the guest runs on")

func (l *Link) noteLocks() {
	l.hasLocks.Store(true)
	await.Nudge(l.locking)
}

// renewLocks tells the home that the session lives, for as long as that has locks. The guest takes no
// part, so it can be idle or frozen. It may have locks from the start, if it outlived the last hostd.
func (l *Link) renewLocks(ctx context.Context) {
	for {
		reply := l.cfg.Call(ctx, fileop.Request{Args: fileop.Args{Op: fileop.RenewLocks}})
		if reply.N > 0 {
			l.hasLocks.Store(true)
		} else if syscall.Errno(reply.Errno) != syscall.EIO {
			select {
			case <-l.locking:
			case <-ctx.Done():
			}
		}
		if !await.Sleep(ctx, renewInterval) {
			return
		}
	}
}

// leaveLocks frees the guest's locks now, instead of when their lease ends. ctx has ended.
func (l *Link) leaveLocks(ctx context.Context) {
	if l.hasLocks.Load() && !errors.Is(context.Cause(ctx), ErrGuestKeepsRunning) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
		defer cancel()
		l.cfg.Call(ctx, fileop.Request{Args: fileop.Args{Op: fileop.LeaveLocks}})
	}
}
