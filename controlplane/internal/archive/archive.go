// Package archive keeps the records of sandboxes on a node's disk, outside Raft's state: what each was, what it
// did and used, and why it ended.
//
// Every node writes its own archive from the commands that it applies, so all hold the same. Raft's log is the
// archive's write-ahead log: the archive is synced before each Raft snapshot, and a start applies the rest again.
// A node knows which stretches of the log it has. It copies the others from its peers, and its answers name
// those that are still missing. No fault of the archive stops Raft.
package archive

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
)

// Defaults of Config.
const (
	DefaultKeep     = 7 * 24 * time.Hour
	DefaultMaxBytes = 16 << 30
)

// Config says where an archive is and how much it keeps.
type Config struct {
	Dir string
	// Keep is how long an entry is kept. The oldest go sooner if the archive would pass MaxBytes, or the disk is short.
	Keep     time.Duration
	MaxBytes int64
	Logger   *slog.Logger

	// free returns the bytes that are available on the disk. Tests replace it.
	free func() (int64, error)
}

// Archive is safe for concurrent use.
type Archive struct {
	cfg Config
	// tidyDue and gapOpened wake Run's two loops.
	tidyDue, gapOpened chan struct{}
	// usageTurn is held by the one query of usage that runs.
	usageTurn chan struct{}

	mu sync.Mutex
	// closed holds the segments that take no more entries, in order. The slice is replaced, never edited.
	closed []*segment
	active *segment
	// totals holds what is left of dropped segments, in order. The slice is replaced, never edited.
	totals []totalsFile
	// through is the active segment's Through, and view is the state as of the last command.
	through uint64
	view    state.View
	// room is what the active segment may grow to.
	room int64
	// copying says that other nodes may have what this one lacks. copied is raised after each try.
	copying  bool
	copied   await.Signal
	warnedAt time.Time
}

// New returns an archive that needs Open. view is the state before the first command.
func New(cfg Config, view state.View) *Archive {
	cfg.Keep, cfg.MaxBytes = cmp.Or(cfg.Keep, DefaultKeep), cmp.Or(cfg.MaxBytes, DefaultMaxBytes)
	if cfg.free == nil {
		cfg.free = func() (int64, error) { return freeBytes(cfg.Dir) }
	}
	return &Archive{
		cfg: cfg, view: view, room: cfg.MaxBytes,
		tidyDue: make(chan struct{}, 1), gapOpened: make(chan struct{}, 1), usageTurn: make(chan struct{}, 1),
	}
}

// Open reads or makes the archive's directory, which no other process may be using.
func (a *Archive) Open() error {
	if err := a.load(); err != nil {
		return fmt.Errorf("open the records in %s: %w", a.cfg.Dir, err)
	}
	a.copying = len(a.Read().gapsInUsage()) > 0
	return nil
}

func (a *Archive) load() error {
	if err := os.MkdirAll(a.cfg.Dir, 0o700); err != nil {
		return err
	}
	files, err := os.ReadDir(a.cfg.Dir) // sorted by name, and so by After
	if err != nil {
		return err
	}
	if err := a.loadTotals(files); err != nil {
		return err
	}
	for _, f := range files {
		path := filepath.Join(a.cfg.Dir, f.Name())
		switch suffix := filepath.Ext(path); suffix {
		case indexSuffix, summarySuffix, totalsSuffix:
		case logSuffix:
			path = strings.TrimSuffix(path, suffix)
			s, err := loadSegment(path)
			if errors.Is(err, errDamaged) || err == nil && s.After < a.through {
				a.cfg.Logger.Warn("dropping a damaged file of records", "file", path+suffix)
				err = (&segment{path: path}).remove()
			} else if err == nil && slices.ContainsFunc(a.totals, func(f totalsFile) bool { return f.After <= s.After && s.After < f.Through }) {
				err = s.remove() // a crash has come between writing its totals and dropping it
			} else if err == nil {
				a.closed, a.through = append(a.closed, s), s.Through
			}
			if err != nil {
				return err
			}
		default: // an index, a summary or totals that a crash left unfinished
			if err := os.Remove(path); err != nil {
				return err
			}
		}
	}
	switch last := len(a.closed) - 1; {
	case len(a.totals) > 0 && a.totals[len(a.totals)-1].Through > a.through:
		newest := a.totals[len(a.totals)-1]
		a.through, a.active = newest.Through, newSegment(a.cfg.Dir, newest.Through, newest.Last)
	case last < 0:
		a.active = newSegment(a.cfg.Dir, 0, 0)
	case a.closed[last].sealed == nil:
		a.active, a.closed = a.closed[last], a.closed[:last:last]
	default:
		a.active = newSegment(a.cfg.Dir, a.through, a.closed[last].Last)
	}
	return nil
}

// Append takes what the command with that index has left, and the state after it. It must be called for every
// command, in order. It passes over those that it has from before a restart.
func (a *Archive) Append(index uint64, at time.Time, view state.View, changes state.Changes) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.view = view; index <= a.through {
		return
	}
	if at.IsZero() {
		at = time.Now()
	}
	for _, e := range entriesOf(changes, at) {
		e.Index, e.At = index, at.UnixMilli()
		if line, err := json.Marshal(e); err == nil { // it was read from JSON
			a.active.add(e, append(line, '\n'))
		}
	}
	if a.through = index; a.active.advance(index, at.UnixMilli()) {
		a.flush()
	}
}

// Skip says that the state is now that of a Raft snapshot, whose last command had that index.
func (a *Archive) Skip(index uint64, view state.View) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.view = view; index > a.through {
		a.flush()
		a.through = index
		a.roll()
	}
}

// Sync returns once all that Append has taken is on disk, or is known to be missing. Append must have had every
// command up to the index.
func (a *Archive) Sync(index uint64) {
	a.mu.Lock()
	if index > a.through {
		a.through = index
		a.active.advance(index, time.Now().UnixMilli())
	}
	a.flush()
	segments := a.segments()
	a.mu.Unlock()
	var err error
	for _, s := range segments {
		if !s.isSealed {
			err = errors.Join(err, s.sync())
		}
	}
	dir, openErr := os.Open(a.cfg.Dir)
	if openErr == nil {
		err = errors.Join(err, dir.Sync(), dir.Close())
	}
	if err = errors.Join(err, openErr); err != nil {
		a.cfg.Logger.Error("cannot sync the records of sandboxes", "error", err)
	}
}

// LogBytes returns how much of Raft's log the commands that only feed the archive should take, before it is trimmed.
func (a *Archive) LogBytes() int64 { return min(max(a.cfg.MaxBytes/64, 8<<20), 256<<20) }

var errNoRoom = errors.New("the records have used the room that they may take on the disk")

// flush writes the active segment's next block. If it cannot, the block's commands become a gap. The caller holds mu.
func (a *Archive) flush() {
	s, err := a.active.status(), errNoRoom
	if s.bytes < a.room {
		err = s.flush()
	} else {
		s.mu.Lock()
		s.dropPending()
		s.mu.Unlock()
	}
	if a.active.status().Through != a.through {
		if time.Since(a.warnedAt) > time.Minute {
			a.warnedAt = time.Now()
			a.cfg.Logger.Error("cannot write the records of sandboxes; some are missing on this node", "error", err)
		}
		a.roll()
	} else if a.isFull(s) {
		await.Nudge(a.tidyDue)
	}
}

// roll closes the active segment, which has no pending lines, and begins the next. The caller holds mu.
func (a *Archive) roll() {
	s := a.active.status()
	if s.Through > s.After {
		a.closed, a.room = append(slices.Clip(a.closed), s.segment), a.room-s.bytes
	} else if err := s.remove(); err != nil {
		a.cfg.Logger.Warn("cannot remove an empty file of records", "error", err)
	}
	if s.Through == a.through {
		a.active = newSegment(a.cfg.Dir, a.through, s.Last)
	} else {
		a.active, a.copying = newSegment(a.cfg.Dir, a.through, 0), true
		await.Nudge(a.gapOpened)
	}
	await.Nudge(a.tidyDue)
}

// segments returns all, oldest first. The caller holds mu.
func (a *Archive) segments() []status {
	all := make([]status, 0, len(a.closed)+1)
	for _, s := range a.closed {
		all = append(all, s.status())
	}
	return append(all, a.active.status())
}
