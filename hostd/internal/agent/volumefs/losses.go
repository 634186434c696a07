package volumefs

import (
	"maps"
	"sync"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// anyFile is the key for changes to directories. The loss of one is reported by the next fsync of any file.
const anyFile = 0

// losses tracks which of the mount's changes may not be in the store yet, and which were lost when a home failed. It is
// safe for concurrent use.
type losses struct {
	mu sync.Mutex
	// last is the stamp of the last change, and stored the stamp up to which unstored was cleared.
	last, stored uint64
	// unstored has the stamp of each file's last change.
	unstored map[uint64]uint64
	// unreported has the files that lost a change, until an fsync reports it. The value is true while the file refuses
	// writes, so that no program keeps writing after the missing data.
	unreported map[uint64]bool
}

func (l *losses) latest() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.last
}

// note records the progress in the reply to a change or a Sync.
func (l *losses) note(req fileop.Request, reply fileop.Reply) {
	progress, _, err := fileop.CutFixed[fileop.Progress](reply.Data)
	if err != nil || reply.Errno != 0 {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	// The reply covers only the changes up to After. Later ones may have gone to another home.
	if stored := min(progress.Stored, req.After); stored > l.stored {
		l.stored = stored
		maps.DeleteFunc(l.unstored, func(_, stamp uint64) bool { return stamp <= stored })
	}
	if !req.Op.Changes() || req.Op == fileop.SetLocks { // that is stored before it is answered
		return
	}
	if l.unstored == nil {
		l.unstored, l.unreported = map[uint64]uint64{}, map[uint64]bool{}
	}
	l.last, l.unstored[req.Node] = progress.Stamp, progress.Stamp
	if req.Op != fileop.Write && req.Op != fileop.SetAttr {
		l.unstored[anyFile] = progress.Stamp
	}
	if req.Op == fileop.Rename {
		l.unstored[req.Other] = progress.Stamp
	}
}

// lose notes that the changes after one stamp and up to another were lost.
func (l *losses) lose(after, through uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for node, stamp := range l.unstored {
		if stamp > after && stamp <= through {
			l.unreported[node] = true
			delete(l.unstored, node)
		}
	}
	if l.last == through {
		l.last = after
	}
}

func (l *losses) refusesWrites(node uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.unreported[node]
}

// reopen accepts writes to a file again. It is called when the file is opened after the loss was found.
func (l *losses) reopen(node uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unreported[node] {
		l.unreported[node] = false
	}
}

// report returns true, once, if the file has lost a change. The calling fsync must then fail.
func (l *losses) report(node uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, own := l.unreported[node]
	_, names := l.unreported[anyFile]
	delete(l.unreported, node)
	delete(l.unreported, anyFile)
	return own || names
}
