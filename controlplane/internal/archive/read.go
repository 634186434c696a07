package archive

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// skew is how far the time in an entry may be from the time at which its command was logged.
	skew = time.Minute
	// cachedBlocks bounds the blocks that a Reader keeps.
	cachedBlocks = 256
)

// Reader reads the archive and the state as of one command. It is for one goroutine. A method that
// meets an error leaves out what it cannot read, so callers must end with Err.
type Reader struct {
	// View is the state as of that command.
	View state.View

	archive  *Archive
	segments []status
	totals   []totalsFile
	through  uint64
	copying  bool
	blocks   map[blockID][]byte
	err      error
}

type blockID struct {
	*segment
	offset uint32
}

// Read returns a reader as of the last command.
func (a *Archive) Read() *Reader {
	a.mu.Lock()
	defer a.mu.Unlock()
	return &Reader{View: a.view, archive: a, segments: a.segments(), totals: a.totals, through: a.through, copying: a.copying, blocks: map[blockID][]byte{}}
}

// Err returns the first error.
func (r *Reader) Err() error {
	if r.err != nil {
		return fmt.Errorf("read the records of sandboxes: %w", r.err)
	}
	return nil
}

// note keeps an error. A segment that trim has dropped meanwhile is none, and becomes a gap.
func (r *Reader) note(s *segment, err error) {
	if err == nil || r.err != nil {
		return
	}
	r.archive.mu.Lock()
	defer r.archive.mu.Unlock()
	if errors.Is(err, fs.ErrNotExist) && !slices.Contains(r.archive.closed, s) && s != r.archive.active {
		r.segments = slices.DeleteFunc(slices.Clone(r.segments), func(other status) bool { return other.segment == s })
	} else {
		r.err = err
	}
}

// gap is a stretch of Raft's log that the archive has nothing of. from is zero for the first.
type gap struct {
	Range
	from, to time.Time
}

// gaps returns those in the records.
func (r *Reader) gaps() []gap { return r.gapsBeside(nil) }

// gapsInUsage returns the parts of the gaps that have no totals either.
func (r *Reader) gapsInUsage() []gap { return r.gapsBeside(r.totals) }

func (r *Reader) gapsBeside(totals []totalsFile) (gaps []gap) {
	covered := make([]coverage, 0, len(totals)+len(r.segments))
	for _, f := range totals {
		covered = append(covered, f.coverage)
	}
	for _, s := range r.segments {
		covered = append(covered, s.coverage())
	}
	slices.SortStableFunc(covered, func(a, b coverage) int { return cmp.Compare(a.After, b.After) })
	var g gap
	for _, s := range covered {
		if g.Through, g.to = s.After, time.UnixMilli(s.Began); s.Began == 0 {
			g.to = time.Now()
		}
		if g.After < g.Through {
			gaps = append(gaps, g)
		}
		g.After, g.from = s.Through, time.UnixMilli(s.Last)
	}
	return gaps
}

// Horizon returns the time before which nothing is meant to be kept.
func (r *Reader) Horizon() time.Time { return time.Now().Add(-r.archive.cfg.Keep) }

// Missing describes, for people, the stretches after since that the archive should have and lacks.
func (r *Reader) Missing(since time.Time) []string {
	if horizon := r.Horizon(); since.Before(horizon) {
		since = horizon
	}
	return r.describe(r.gaps(), since)
}

// Expired says, for people, that a search for what was created before that time reaches further back than records are kept, if it does.
func (r *Reader) Expired(before time.Time) []string {
	if cluster, _ := r.View.Cluster(); before.After(r.Horizon()) || cluster.CreatedAt.After(r.Horizon()) {
		return nil
	}
	return []string{"Records are kept for " + r.archive.cfg.Keep.String() + ", so this lacks the sandboxes that ended before " + Stamp(r.Horizon()) + "."}
}

func (r *Reader) describe(gaps []gap, since time.Time) (missing []string) {
	const mostNamed = 3
	if gaps = slices.DeleteFunc(gaps, func(g gap) bool { return g.to.Before(since) }); len(gaps) > mostNamed {
		gaps = []gap{{from: gaps[0].from, to: gaps[len(gaps)-1].to}}
		missing = append(missing, "The records have many gaps, and the next sentence gives their bounds.")
	}
	for _, g := range gaps {
		when := "before " + Stamp(g.to)
		if !g.from.IsZero() {
			when = "between " + Stamp(g.from) + " and " + Stamp(g.to)
		}
		if r.copying {
			missing = append(missing, "The records of what happened "+when+" are still being copied to the leader.")
		} else {
			missing = append(missing, "The leader has no records of what happened "+when+".")
		}
	}
	return missing
}

// Stamp writes a time in a sentence.
func Stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// NotFound returns the error for an ID that Find does not know.
func (r *Reader) NotFound(kind, id string) error {
	missing := r.Missing(time.Time{})
	switch {
	case r.err != nil:
		return r.Err()
	case len(missing) == 0:
		return rpc.Errorf(rpc.NotFound, "%s %.100q was not found", kind, id)
	case r.copying:
		return rpc.Errorf(rpc.Unavailable, "%s %.100q was not found yet. %s", kind, id, missing[len(missing)-1])
	}
	return rpc.Errorf(rpc.NotFound, "%s %.100q was not found. %s", kind, id, missing[len(missing)-1])
}

// hit is a row of a segment.
type hit struct {
	row
	in *segment
}

func (r *Reader) find(s *segment, k key, most int64, limit int) []hit {
	rows, err := s.find(k, most, limit)
	r.note(s, err)
	hits := make([]hit, len(rows))
	for i, row := range rows {
		hits[i] = hit{row, s}
	}
	return hits
}

func (r *Reader) all(s *segment, k key) []hit { return r.find(s, k, math.MaxInt64, math.MaxInt) }

// load returns the zero entry for one that is later than the reader, or cannot be read.
func (r *Reader) load(h hit) (e entry) {
	id := blockID{h.in, h.block}
	lines := r.blocks[id]
	// A block that was cached while it was being filled can be too short.
	if int(h.line) >= len(lines) {
		var err error
		if lines, _, err = h.in.lines(int64(h.block)); err != nil || int(h.line) >= len(lines) {
			r.note(h.in, err)
			return entry{}
		}
		if len(r.blocks) == cachedBlocks {
			clear(r.blocks)
		}
		r.blocks[id] = lines
	}
	line, _, _ := bytes.Cut(lines[h.line:], []byte("\n"))
	if err := json.Unmarshal(line, &e); err != nil || e.Index > r.through {
		r.note(h.in, err)
		return entry{}
	}
	return e
}

// goneIn returns the sandbox or the snapshot if the segment has its end.
func (r *Reader) goneIn(s *segment, id string) *Subject {
	for _, h := range r.all(s, idKey(id)) {
		if e := r.load(h); e.Gone != nil && e.Gone.ID == id {
			return e.Gone
		}
	}
	return nil
}

func (r *Reader) expired(s Subject) bool { return !s.End.At.IsZero() && s.End.At.Before(r.Horizon()) }

// FindSandbox returns a sandbox of any team, whether it has ended or not.
func (r *Reader) FindSandbox(id string) (Subject, bool) {
	sb, inState := r.View.SandboxByID(id)
	if inState && sb.Phase != state.Ended {
		return ofSandbox(sb), sb.Phase != state.Warm
	}
	s, ok := r.findGone(id)
	switch {
	case inState && ok:
		s.End.Reason = sb.End.Reason // the return of a lost host adds to it
	case inState:
		s, ok = ofSandbox(sb), true
	}
	return s, ok && !s.IsSnapshot() && !r.expired(s)
}

// FindSnapshot returns one of the team's snapshots, whether it was deleted or not.
func (r *Reader) FindSnapshot(team, id string) (Subject, bool) {
	if s, err := r.View.Snapshot(team, id); err == nil && s.ID == id {
		return ofSnapshot(s), true
	}
	s, ok := r.findGone(id)
	return s, ok && s.IsSnapshot() && s.Team == team && !r.expired(s)
}

func (r *Reader) findGone(id string) (Subject, bool) {
	for _, s := range slices.Backward(r.segments) {
		if gone := r.goneIn(s.segment, id); gone != nil {
			return *gone, true
		}
	}
	return Subject{}, false
}
