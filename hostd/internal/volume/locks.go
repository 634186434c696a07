package volume

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/await"
)

// A session's locks are a record of the index. It stays when the session ends or falls silent, until
// another session wants one of its locks. Then all of it goes, and with it the session's right to
// change anything. So safety rests on no clock: time only decides how long the other must wait.
const (
	defaultLockLease = 30 * time.Second
	// lockWait bounds one AwaitLocks. A lease that ends wakes nobody.
	lockWait = 3 * time.Second
	// maxHolders bounds the sessions that have locks on a tree.
	maxHolders = 1024
)

// holders knows which sessions with locks are alive. It is safe for concurrent use.
type holders struct {
	lease time.Duration

	mu sync.Mutex
	// renewed is zero for a session that has ended.
	renewed map[string]time.Time
	// version rises whenever a lock may have become free.
	version int64
	changed await.Signal
}

func (h *holders) renew(session string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.renewed[session] = time.Now()
}

// alive gives a full lease to a session that this home has not heard of yet.
func (h *holders) alive(session string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, known := h.renewed[session]; !known {
		h.renewed[session] = time.Now()
	}
	return time.Since(h.renewed[session]) < h.lease
}

// announce wakes those who wait for a lock, after f has changed what is known of sessions.
func (h *holders) announce(f func(renewed map[string]time.Time)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f(h.renewed)
	h.version = max(h.version+1, time.Now().UnixNano()) // also above an earlier home's
	h.changed.Raise()
}

func (h *holders) watch() (version int64, changed <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.version, h.changed.Next()
}

// holding is a session's record.
type holding struct {
	session string
	ticket  uint64
	locks   []fileop.Lock
}

func (x *index) hasLocks(session string) bool {
	return x.Bucket(locksBucket).Get([]byte(session)) != nil
}

func (x *index) holdings() (all []holding, _ error) {
	err := x.Bucket(locksBucket).ForEach(func(session, value []byte) error {
		locks, err := fileop.DecodeLocks(value[8:])
		all = append(all, holding{string(session), binary.BigEndian.Uint64(value), locks})
		return err
	})
	return all, err
}

// sandboxOf cuts the epoch and the mount from a session's name.
func sandboxOf(session string) string {
	sandbox, _, _ := strings.Cut(session, "-")
	return sandbox
}

// askLocks serves the requests about locks that change no record.
func (t *tree) askLocks(ctx context.Context, session string, req fileop.Request, reply *fileop.Reply) error {
	version, changed := t.holders.watch()
	if req.Op == fileop.AwaitLocks {
		if version == req.Offset {
			select {
			case <-changed:
			case <-time.After(min(lockWait, t.holders.lease)):
			case <-ctx.Done():
			}
		}
		return nil
	}
	return t.view(func(x *index) (err error) {
		switch {
		case req.Op == fileop.TestLock:
			reply.N = version
			reply.Data, err = t.testLock(x, session, req.Data)
		case !x.hasLocks(session):
		case req.Op == fileop.RenewLocks:
			t.holders.renew(session)
			reply.N = 1
		default:
			t.holders.announce(func(renewed map[string]time.Time) { renewed[session] = time.Time{} })
		}
		return err
	})
}

func (t *tree) testLock(x *index, session string, data []byte) ([]byte, error) {
	wanted, err := fileop.DecodeLocks(data)
	if err != nil || len(wanted) != 1 {
		return nil, syscall.EINVAL
	}
	all, err := x.holdings()
	for _, h := range all {
		if i := slices.IndexFunc(h.locks, wanted[0].Conflicts); i >= 0 && h.session != session && t.holders.alive(h.session) {
			return fileop.EncodeLocks(h.locks[i]), nil
		}
	}
	return nil, err
}

// setLocks is change for SetLocks. It needs mu locked.
func (t *tree) setLocks(session string, req fileop.Request, note func(*index, fileop.Result)) error {
	wanted, err := fileop.DecodeLocks(req.Data)
	if err != nil {
		return syscall.EINVAL
	}
	var ended []string
	err = t.update(func(x *index) (err error) {
		if ended, err = t.displacedBy(x, holding{session, req.Other, wanted}); err != nil {
			return err
		}
		for _, other := range ended {
			x.delete(locksBucket, []byte(other))
		}
		var ticket uint64
		if len(wanted) > 0 {
			ticket = x.get(settingsBucket, ticketKey) + 1
			x.put(settingsBucket, ticketKey, number(ticket))
			x.put(locksBucket, []byte(session), append(number(ticket), req.Data...))
		}
		note(x, fileop.Result{ID: req.ID, N: int64(ticket)})
		return nil
	})
	if err == nil {
		t.holders.announce(func(renewed map[string]time.Time) {
			for _, other := range ended {
				delete(renewed, other)
			}
			if len(wanted) > 0 {
				renewed[session] = time.Now()
			}
		})
	}
	return err
}

// displacedBy names the sessions whose records must go if one is to have these locks, its own included.
func (t *tree) displacedBy(x *index, want holding) (sessions []string, _ error) {
	all, err := x.holdings()
	if err != nil {
		return nil, err
	}
	others := slices.DeleteFunc(all, func(h holding) bool {
		own := h.session == want.session || h.ticket == want.ticket && sandboxOf(h.session) == sandboxOf(want.session)
		if own {
			sessions = append(sessions, h.session)
		}
		return own
	})
	if len(want.locks) == 0 {
		return sessions, nil
	} else if want.ticket != 0 && len(sessions) == 0 {
		return nil, fileop.LocksLost
	}
	byNode := map[uint64][]fileop.Lock{}
	for _, l := range want.locks {
		byNode[l.Node] = append(byNode[l.Node], l)
	}
	// A lower ticket is older, and goes first when there are too many.
	slices.SortFunc(others, func(a, b holding) int { return cmp.Compare(a.ticket, b.ticket) })
	excess := len(others) + 1 - maxHolders
	for _, h := range others {
		conflicts := slices.ContainsFunc(h.locks, func(l fileop.Lock) bool { return slices.ContainsFunc(byNode[l.Node], l.Conflicts) })
		if alive := t.holders.alive(h.session); alive && conflicts {
			return nil, syscall.EAGAIN
		} else if !alive && (conflicts || excess > 0) {
			sessions, excess = append(sessions, h.session), excess-1
		}
	}
	if excess > 0 {
		return nil, syscall.ENOLCK
	}
	return sessions, nil
}
