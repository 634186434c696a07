package archive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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

// Piece is all that the commands of a range have left. Its range is empty if the node has nothing of what was asked.
type Piece struct {
	Range
	Began int64 `json:"began,omitempty"`
	Last  int64 `json:"last,omitempty"`
	// Lines are the entries, compressed.
	Lines []byte `json:"lines,omitempty"`
}

// Peer calls Export on another node.
type Peer func(context.Context, Range) (Piece, error)

// Export returns the newest part of the range that this node has, up to one segment.
func (a *Archive) Export(_ context.Context, want Range) (Piece, error) {
	for _, s := range slices.Backward(a.Read().segments) {
		p := Piece{Range: Range{max(s.After, want.After), min(s.Through, want.Through)}, Began: s.Began, Last: s.Last}
		if p.After >= p.Through {
			continue
		}
		var lines []byte
		err := s.each(func(e entry, line []byte) error {
			if e.Index > p.After && e.Index <= p.Through {
				lines = append(lines, line...)
			}
			return nil
		})
		p.Lines = compressor.EncodeAll(lines, nil)
		return p, err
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
		used, limit, _ := a.budget(r.segments) // tidy reports a failure
		copied, failure = false, nil
		for _, g := range slices.Backward(r.gaps()) {
			// trim would drop the oldest piece again at once. For any other, it makes room.
			headroom := min(4*a.segmentBytes(), limit/4)
			if g.After == 0 && used+headroom+2*a.segmentBytes() > limit || used+a.segmentBytes() > limit || time.Since(g.to) > a.cfg.Keep {
				continue
			}
			var err error
			if copied, err = a.copyPiece(ctx, peers, g.Range); copied {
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

func (a *Archive) copyPiece(ctx context.Context, peers []Peer, want Range) (copied bool, failure error) {
	for _, peer := range peers {
		p, err := peer(ctx, want)
		if err == nil && p.After < p.Through {
			if err = a.insert(p, want); err == nil {
				return true, nil
			}
		}
		failure = errors.Join(failure, err)
	}
	return false, failure
}

// insert makes a sealed segment of a piece of a gap.
func (a *Archive) insert(p Piece, gap Range) error {
	lines, err := decompressor.DecodeAll(p.Lines, nil)
	if err != nil || p.After < gap.After || p.Through > gap.Through {
		return fmt.Errorf("the records of commands %d to %d: %w", p.After, p.Through, errDamaged)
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
