package ledger

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// firstLine begins a segment: the format's version, and the SHA-256 of the rest.
	firstLine = "warren-ledger 1 %x"
	// A segment ends once it has about segmentBytes.
	segmentBytes    = 8 << 20
	maxSegmentBytes = 256 << 20
	// maxExtraSegments is how many segments may follow those of the last rewrite.
	maxExtraSegments = 1024
	// numberDigits is the width of the number that begins a segment's name.
	numberDigits = 16
)

// log is how a ledger is kept in the store: as segments of changes, which are all written anew once most are out of date.
type log struct {
	collector string
	// segments holds all that are in the store, in order. They have that many entries, and the first rewritten of them
	// hold a whole ledger.
	segments           []Object
	entries, rewritten int
	mustRewrite        bool

	changedCaptures, changedCandidates map[string]bool
	headerChanged                      bool
}

// header is a segment's second line. The captures that it adds follow.
type header struct {
	Collector string `json:"collector,omitempty"`
	// After is the key of the segment before, so that a missing one is noticed. It is empty at the start of a rewrite.
	After string `json:"after,omitempty"`
	// Candidates has null for those that are no more.
	Candidates map[string]*candidate `json:"candidates,omitempty"`
	// Deleted names captures.
	Deleted []string `json:"deleted,omitempty"`
	// Last marks the last segment of a save, which alone has the fields below.
	Last      bool                 `json:"last,omitempty"`
	AuditedAt time.Time            `json:"audited_at,omitzero"`
	Losses    map[string]time.Time `json:"losses,omitempty"`
}

// load reads the ledger from the store. If a segment is missing or damaged, or is another cluster's, it keeps only the
// captures. Then an audit is due, and all grace periods start anew.
func (l *ledger) load(ctx context.Context) (err error) {
	if l.collector, err = l.store.Collector(ctx); err != nil {
		return err
	}
	if err := l.store.Walk(ctx, Folder, func(page []Object) {
		for _, o := range page {
			if _, ok := segmentNumber(o.Key); ok && !o.Partial() {
				l.segments = append(l.segments, o)
			}
		}
	}); err != nil {
		return err
	}
	slices.SortFunc(l.segments, func(a, b Object) int { return strings.Compare(a.Key, b.Key) })
	whole, previous, rewrites := true, "", 0
	for _, o := range l.segments {
		data, err := l.store.Get(ctx, o.Key, maxSegmentBytes)
		if err != nil && !errors.Is(err, rpc.Damaged) {
			return err
		}
		h, ok := l.apply(data)
		whole, previous = whole && ok && h.Collector == l.collector && (h.After == "" || h.After == previous), o.Key
		if h.After == "" {
			rewrites++
		}
	}
	if rewrites > 1 { // as when a sweeper that was replaced has gone on, whose candidates await none of the later losses
		l.losses = nil
	}
	if !whole {
		l.candidates, l.losses, l.auditedAt, l.mustRewrite = map[string]*candidate{}, nil, time.Time{}, true
	}
	return nil
}

func segmentNumber(key string) (uint64, bool) {
	text, _, _ := strings.Cut(strings.TrimPrefix(key, Folder), ".")
	n, err := strconv.ParseUint(text, 10, 64)
	return n, err == nil && len(text) == numberDigits
}

// apply reads one segment, and reports whether it was intact and of this version.
func (l *ledger) apply(data []byte) (h header, ok bool) {
	first, body, _ := bytes.Cut(data, []byte("\n"))
	line, rest, _ := bytes.Cut(body, []byte("\n"))
	if string(first) != fmt.Sprintf(firstLine, sha256.Sum256(body)) || json.Unmarshal(line, &h) != nil {
		return h, false
	}
	ok = true
	number := func() uint64 {
		n, size := binary.Uvarint(rest)
		ok, rest = ok && size > 0, rest[max(size, 0):]
		return n
	}
	field := func() (b []byte) {
		if n := number(); n > uint64(len(rest)) {
			ok = false
		} else {
			b, rest = rest[:n], rest[n:]
		}
		return b
	}
	for len(rest) > 0 {
		id, layers, size := field(), field(), number()
		if !ok {
			return h, false
		}
		l.put(string(id), layers, uint32(size))
		l.entries++
	}
	for _, id := range h.Deleted {
		delete(l.captures, id)
	}
	for name, c := range h.Candidates {
		if c == nil {
			delete(l.candidates, name)
		} else {
			c.stored, l.candidates[name] = true, c
		}
	}
	if l.entries += len(h.Deleted) + len(h.Candidates); h.Last {
		l.auditedAt, l.losses = h.AuditedAt, h.Losses
	}
	return h, true
}

// save writes what has changed. After an error, the next save writes that too.
func (l *ledger) save(ctx context.Context) error {
	live, changed := len(l.captures)+len(l.candidates), len(l.changedCaptures)+len(l.changedCandidates)
	var err error
	switch {
	case changed == 0 && !l.headerChanged && !l.mustRewrite:
		return nil
	case l.mustRewrite || len(l.segments) == 0 || l.entries+changed > 2*live || len(l.segments) >= l.rewritten+maxExtraSegments:
		err = l.rewrite(ctx, live)
	default:
		err = l.append(ctx, l.segments[len(l.segments)-1].Key, maps.Keys(l.changedCaptures), maps.Keys(l.changedCandidates))
	}
	if err != nil {
		return fmt.Errorf("save the ledger: %w", err)
	}
	l.changedCaptures, l.changedCandidates, l.headerChanged = map[string]bool{}, map[string]bool{}, false
	return nil
}

// rewrite replaces all segments. An empty ledger has none.
func (l *ledger) rewrite(ctx context.Context, live int) error {
	old := len(l.segments)
	if l.mustRewrite, l.entries = true, 0; live > 0 {
		if err := l.append(ctx, "", maps.Keys(l.captures), maps.Keys(l.candidates)); err != nil {
			if l.store.Delete(ctx, l.segments[old:]) == nil { // or each try would take more of a full store's room
				l.segments = l.segments[:old]
			}
			return err
		}
	}
	if err := l.store.Delete(ctx, l.segments[:old]); err != nil {
		return err
	}
	l.segments = slices.Delete(l.segments, 0, old)
	l.mustRewrite, l.rewritten = false, len(l.segments)
	return nil
}

// append writes segments with the present state of the captures and candidates.
func (l *ledger) append(ctx context.Context, after string, captures, candidates iter.Seq[string]) error {
	const bytesPerName = 100 // about what an entry of the header takes, and each of its objects
	var h header
	var added []byte
	headerBytes := 0
	flush := func(last bool) error {
		if !last && len(added)+headerBytes < segmentBytes {
			return nil
		}
		if h.Collector, h.After, h.Last = l.collector, after, last; last {
			h.AuditedAt, h.Losses = l.auditedAt, l.losses
		}
		key, err := l.putSegment(ctx, h, added)
		after, h, added, headerBytes = key, header{}, added[:0], 0
		return err
	}
	// Candidates come first. A known capture that is a candidate in the store then has its layers there too.
	for name := range candidates {
		if h.Candidates == nil {
			h.Candidates = map[string]*candidate{}
		}
		c := l.candidates[name]
		if h.Candidates[name], headerBytes = c, headerBytes+bytesPerName; c != nil {
			c.stored, headerBytes = true, headerBytes+bytesPerName*len(c.Listed)
		}
		l.entries++
		if err := flush(false); err != nil {
			return err
		}
	}
	for id := range captures {
		if c, known := l.captures[id]; known {
			for _, field := range [...]string{id, c.layers()} {
				added = append(binary.AppendUvarint(added, uint64(len(field))), field...)
			}
			added = binary.AppendUvarint(added, uint64(c.bytes))
		} else {
			h.Deleted, headerBytes = append(h.Deleted, id), headerBytes+bytesPerName
		}
		l.entries++
		if err := flush(false); err != nil {
			return err
		}
	}
	return flush(true)
}

func (l *ledger) putSegment(ctx context.Context, h header, added []byte) (key string, _ error) {
	line, err := json.Marshal(h)
	if err != nil {
		return "", err
	}
	var last uint64
	if len(l.segments) > 0 {
		last, _ = segmentNumber(l.segments[len(l.segments)-1].Key)
	}
	// The random part keeps the sweeper of a former leader from replacing a segment.
	key = fmt.Sprintf("%s%0*d.%s", Folder, numberDigits, last+1, strings.ToLower(rand.Text()))
	body := slices.Concat(line, []byte("\n"), added)
	// A write that fails may still take effect. Then the next save is a rewrite, which deletes it.
	l.segments = append(l.segments, Object{Key: key})
	if err := l.store.Put(ctx, key, append(fmt.Appendf(nil, firstLine+"\n", sha256.Sum256(body)), body...)); err != nil {
		l.mustRewrite = true
		return "", err
	}
	return key, nil
}
