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

// A session's locks are a record of the index. The record stays when the session ends or stops renewing, until another
// session wants one of its locks. Then the whole record goes, and the session's further changes fail. So safety rests on no
// clock: time only decides how long the other session must wait.
const (
	defaultLockLease = 30 * time.Second
	// lockWait bounds one AwaitLocks, since the end of a lease does not wake those who wait.
	lockWait = 3 * time.Second
	// maxHolders bounds the sessions that have locks on a volume.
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

func (hs *holders) renew(session string) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	hs.renewed[session] = time.Now()
}

// alive reports whether a session's lease holds. One that this home has not heard of yet gets a full lease.
func (hs *holders) alive(session string) bool {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if _, known := hs.renewed[session]; !known {
		hs.renewed[session] = time.Now()
	}
	return time.Since(hs.renewed[session]) < hs.lease
}

// announce wakes those who wait for a lock, after f has changed what is known of sessions.
func (hs *holders) announce(f func(renewed map[string]time.Time)) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	f(hs.renewed)
	hs.version = max(hs.version+1, time.Now().UnixNano()) // also above an earlier home's
	hs.changed.Raise()
}

func (hs *holders) watch() (version int64, changed <-chan struct{}) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	return hs.version, hs.changed.Next()
}

// holding is the record of a session's locks.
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

// sandboxOf returns the sandbox's ID from a session's name.
func sandboxOf(session string) string {
	sandbox, _, _ := strings.Cut(session, "-")
	return sandbox
}

// askLocks serves the requests about locks that change no record.
func (v *volume) askLocks(ctx context.Context, session string, req fileop.Request, reply *fileop.Reply) error {
	version, changed := v.holders.watch()
	if req.Op == fileop.AwaitLocks {
		if version == req.Offset {
			select {
			case <-changed:
			case <-time.After(min(lockWait, v.holders.lease)):
			case <-ctx.Done():
			}
		}
		return nil
	}
	return v.view(func(x *index) (err error) {
		switch {
		case req.Op == fileop.TestLock:
			reply.N = version
			reply.Data, err = v.holders.testLock(x, session, req.Data)
		case !x.hasLocks(session):
		case req.Op == fileop.RenewLocks:
			v.holders.renew(session)
			reply.N = 1
		default:
			v.holders.announce(func(renewed map[string]time.Time) { renewed[session] = time.Time{} })
		}
		return err
	})
}

// setLocks is change for SetLocks. The caller holds mu for writing.
func (v *volume) setLocks(session string, req fileop.Request, note func(*index, fileop.Result)) error {
	wanted, err := fileop.DecodeLocks(req.Data)
	if err != nil {
		return syscall.EINVAL
	}
	var ended []string
	err = v.update(func(x *index) (err error) {
		if ended, err = v.holders.displacedBy(x, holding{session, req.Other, wanted}); err != nil {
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
		v.holders.announce(func(renewed map[string]time.Time) {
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

func (hs *holders) testLock(x *index, session string, data []byte) ([]byte, error) {
	wanted, err := fileop.DecodeLocks(data)
	if err != nil || len(wanted) != 1 {
		return nil, syscall.EINVAL
	}
	all, err := x.holdings()
	for _, h := range all {
		if i := slices.IndexFunc(h.locks, wanted[0].Conflicts); i >= 0 && h.session != session && hs.alive(h.session) {
			return fileop.EncodeLocks(h.locks[i]), nil
		}
	}
	return nil, err
}

// displacedBy returns the sessions whose records must be deleted before want is granted, its own included.
func (hs *holders) displacedBy(x *index, want holding) (sessions []string, _ error) {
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
		if alive := hs.alive(h.session); alive && conflicts {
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
