package archive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/await"
)

const (
	// A node asks again for what no peer gave it, at growing intervals.
	firstCopyRetry = time.Second
	lastCopyRetry  = time.Minute
)

// Range is the commands with an index above After, up to Through.
type Range struct {
	After   uint64 `json:"after"`
	Through uint64 `json:"through"`
}

func (r Range) has(index uint64) bool { return r.After < index && index <= r.Through }

// Request asks for the records of a range, or with Totals only for its usage.
type Request struct {
	Range
	Totals bool `json:"totals,omitempty"`
}

// Piece is all that the commands of a range have left. Its range is empty if the node has nothing of what was asked.
type Piece struct {
	coverage
	// Data is compressed. It holds the lines of the entries, or the totals.
	Data []byte `json:"data,omitempty"`
	// Summary comes with the entries of a whole segment. A node could not make it without the segments before.
	Summary []byte `json:"summary,omitempty"`
}

// Peer calls Export on another node.
type Peer func(context.Context, Request) (Piece, error)

// Export returns the newest part of the range that this node has, up to one segment.
func (a *Archive) Export(_ context.Context, want Request) (Piece, error) {
	r := a.Read()
	for _, s := range slices.Backward(r.segments) {
		p := Piece{coverage: coverage{Range{max(s.After, want.After), min(s.Through, want.Through)}, s.Began, s.Last}}
		if p.After >= p.Through {
			continue
		}
		s.After, s.Through, s.hasSummary = p.After, p.Through, s.hasSummary && p.coverage == s.coverage()
		if want.Totals {
			sum, err := r.summaryOf(s)
			if err == nil {
				var t totals
				t.add(sum)
				p.Data, err = t.encode()
			}
			return p, err
		}
		if sum := readSummary(s); !sum.None {
			p.Summary = sum.encode()
		}
		var lines []byte
		err := s.each(func(e entry, line []byte) error {
			if p.has(e.Index) {
				lines = append(lines, line...)
			}
			return nil
		})
		p.Data = compressor.EncodeAll(lines, nil)
		return p, err
	}
	// Totals cannot be divided.
	for _, f := range slices.Backward(r.totals) {
		if want.Totals && want.After <= f.After && f.Through <= want.Through {
			data, err := os.ReadFile(a.pathOf(f))
			return Piece{coverage: f.coverage, Data: data}, err
		}
	}
	return Piece{}, nil
}

func (a *Archive) copyRegularly(ctx context.Context, peers func() []Peer) {
	for wait := firstCopyRetry; ctx.Err() == nil; {
		if err := a.copyGaps(ctx, peers()); err != nil && ctx.Err() == nil {
			a.cfg.Logger.Debug("cannot copy records from another node", "error", err)
		}
		select {
		case <-a.gapOpened:
			// Raft learns of the other nodes just after a snapshot, and a full disk opens a gap with each block.
			await.Sleep(ctx, firstCopyRetry/10)
			wait = firstCopyRetry
		case <-time.After(wait):
			wait = min(2*wait, lastCopyRetry)
		case <-ctx.Done():
		}
	}
}

// copyGaps fills the gaps, from the newest on, for as long as a peer has something and there is room.
func (a *Archive) copyGaps(ctx context.Context, peers []Peer) (failure error) {
	for copied := true; copied && ctx.Err() == nil; {
		r := a.Read()
		used, limit, _ := r.budget() // tidy reports a failure
		copied, failure = false, nil
		for _, g := range slices.Backward(r.gapsInUsage()) {
			// trim would drop the oldest piece again at once. For any other, it makes room.
			headroom := min(4*a.segmentBytes(), limit/4)
			tooOld := g.Through <= r.segments[0].After && used+headroom+2*a.segmentBytes() > limit || time.Since(g.to) > a.cfg.Keep
			if !tooOld && used+a.segmentBytes() > limit || g.to.Before(a.totalsHorizon()) {
				continue
			}
			var err error
			if !tooOld {
				copied, err = copyPiece(ctx, peers, Request{Range: g.Range}, a.insert)
			}
			// Totals would close the gap for good, so they wait until every peer has said that it has no records of it.
			if !copied && err == nil {
				room := a.totalsRoom(limit) - bytesOfTotals(r.totals)
				copied, err = copyPiece(ctx, peers, Request{g.Range, true}, func(p Piece) error { return a.insertTotals(p, room) })
			}
			if copied {
				break
			}
			failure = errors.Join(failure, err)
		}
		a.mu.Lock()
		a.copying = copied || len(a.gapOpened) > 0
		a.mu.Unlock()
		a.copied.Raise()
	}
	return failure
}

// copyPiece inserts one peer's piece. Nodes divide their totals at different commands, and a file of them cannot be cut,
// so totals that end before the range does leave a gap for good. It takes those only once every peer has answered
// without better ones.
func copyPiece(ctx context.Context, peers []Peer, want Request, insert func(Piece) error) (copied bool, failure error) {
	take := func(p Piece) bool {
		err := errDamaged
		if want.After <= p.After && p.Through <= want.Through {
			err = insert(p)
		}
		if err != nil {
			failure = errors.Join(failure, fmt.Errorf("the records of commands %d to %d: %w", p.After, p.Through, err))
		}
		return err == nil
	}
	var nearest Piece
	for _, peer := range peers {
		switch p, err := peer(ctx, want); {
		case err != nil || p.After >= p.Through:
			failure = errors.Join(failure, err)
		case want.Totals && p.Through < want.Through:
			if p.Through > nearest.Through {
				nearest = p
			}
		case take(p):
			return true, nil
		}
	}
	copied = failure == nil && nearest.Through > 0 && take(nearest)
	return copied, failure
}

// insertTotals keeps the totals of a piece of a gap, if they fit.
func (a *Archive) insertTotals(p Piece, room int64) error {
	if int64(len(p.Data)) > room {
		return errNoRoom
	}
	if _, err := decodeTotals(p.Data); err != nil {
		return err
	}
	f, err := a.writeTotals(p.coverage, p.Data)
	if err == nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.totals = withTotals(a.totals, f)
	}
	return err
}

// insert makes a sealed segment of a piece of a gap.
func (a *Archive) insert(p Piece) error {
	lines, err := decompressor.DecodeAll(p.Data, nil)
	if err != nil {
		return errDamaged
	}
	s := newSegment(a.cfg.Dir, p.After, p.Began)
	previous := entry{Index: p.After, At: p.Began}
	err = eachEntry(lines, func(e entry, line []byte) (err error) {
		// A block ends between two commands.
		if e.Index != previous.Index && s.advance(previous.Index, previous.At) {
			err = s.flush()
		}
		s.add(e, line)
		previous = e
		return err
	})
	if s.advance(p.Through, p.Last); err == nil {
		err = s.flush()
	}
	if err == nil {
		err = s.seal()
	}
	if err == nil && len(p.Summary) > 0 {
		err = s.saveSummary(p.Summary)
	}
	if err != nil {
		return errors.Join(err, s.remove())
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	// After never changes, so it is read without the segment's lock.
	at, _ := slices.BinarySearchFunc(a.closed, s.After, func(other *segment, after uint64) int { return cmp.Compare(other.After, after) })
	a.closed = slices.Insert(slices.Clone(a.closed), at, s)
	await.Nudge(a.tidyDue)
	return nil
}

// AwaitCopies returns once this node has copied all that its peers could give it. It reports false if ctx ends first.
func (a *Archive) AwaitCopies(ctx context.Context) bool {
	for {
		a.mu.Lock()
		copying, changed := a.copying, a.copied.Next()
		a.mu.Unlock()
		if !copying {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}
