package archive

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/atomicfile"
)

const (
	// KeepTotals is how long usage outlives the records that it was counted from, unless those are kept for longer.
	KeepTotals = 400 * 24 * time.Hour
	hour       = 3600.0

	totalsSuffix = ".totals"
	totalsName   = "%016x-%016x-%d-%d" + totalsSuffix
)

// totals is what is left of the usage of segments that were dropped. Its file is compressed JSON, and a stored format.
type totals struct {
	Groups []hourlyGroup `json:"groups,omitempty"`
	// Omitted and Untold are as in a summary.
	Omitted []string `json:"omitted,omitempty"`
	Untold  []untold `json:"untold,omitempty"`
}

type hourlyGroup struct {
	Labels
	Stretches []stretch `json:"stretches"`
}

// stretch is the use between two times, in seconds since 1970. Either they are in one hour, or they are whole hours
// between which the rate was even.
type stretch struct {
	From float64 `json:"from"`
	To   float64 `json:"to"`
	Used amounts `json:"used"`
}

func (s stretch) hours() [2]float64 {
	return [2]float64{math.Floor(s.From / hour), math.Ceil(s.To / hour)}
}

// cutBy reports whether the use on each side of a window's edge can only be estimated.
func (s stretch) cutBy(edge float64) bool {
	return s.From < edge && edge < s.To && s.To-s.From <= hour
}

// stretches divides a bundle into its first hour, its last, and those between. That is exact, since no hour begins among
// its starts or among its ends.
func (b *bundle) stretches() (all []stretch) {
	firstEnds, lastBegins := (math.Floor(b.Began[0]/hour)+1)*hour, math.Floor(b.Ended[0]/hour)*hour
	edges := []float64{b.Began[0], b.Ended[1]}
	if firstEnds <= lastBegins {
		edges = slices.Insert(edges, 1, firstEnds, lastBegins)
	}
	for i := range len(edges) - 1 {
		s := stretch{From: edges[i], To: edges[i+1]}
		for j, rate := range b.Rates {
			s.Used[j] = rate * max(0, min(b.To[j], s.To)-max(b.From[j], s.From))
		}
		if s.Used != (amounts{}) {
			all = append(all, s)
		}
	}
	return all
}

func (t *totals) add(sum summary) {
	places := make(map[string]int, len(t.Groups))
	for i, g := range t.Groups {
		places[g.text()] = i
	}
	for _, g := range sum.Groups {
		i, ok := places[g.text()]
		if !ok {
			i, t.Groups = len(t.Groups), append(t.Groups, hourlyGroup{Labels: g.Labels})
		}
		all := t.Groups[i].Stretches
		for _, b := range g.Bundles {
			all = append(all, b.stretches()...)
		}
		t.Groups[i].Stretches = joinByHours(all)
	}
	t.Omitted = slices.Compact(slices.Sorted(slices.Values(slices.Concat(t.Omitted, sum.Omitted))))
	for _, u := range sum.Untold {
		t.Untold = addUntold(t.Untold, u)
	}
}

func joinByHours(all []stretch) (joined []stretch) {
	places := map[[2]float64]int{}
	for _, s := range all {
		i, ok := places[s.hours()]
		if !ok {
			places[s.hours()], joined = len(joined), append(joined, s)
			continue
		}
		j := &joined[i]
		j.From, j.To = min(j.From, s.From), max(j.To, s.To)
		for k, used := range s.Used {
			j.Used[k] += used
		}
	}
	return joined
}

func (t *totals) encode() ([]byte, error) {
	data, err := json.Marshal(t)
	return compressor.EncodeAll(data, nil), err
}

func decodeTotals(data []byte) (t totals, err error) {
	if data, err = decompressor.DecodeAll(data, nil); err != nil || json.Unmarshal(data, &t) != nil {
		return totals{}, errDamaged
	}
	return t, nil
}

// coverage is a range of commands, with the times of its ends in milliseconds since 1970.
type coverage struct {
	Range
	Began int64 `json:"began,omitempty"`
	Last  int64 `json:"last,omitempty"`
}

func (s status) coverage() coverage { return coverage{Range{s.After, s.Through}, s.Began, s.Last} }

// totalsFile holds the totals of a range of commands that no segment has. It is never changed, and its name says what it covers.
type totalsFile struct {
	coverage
	bytes int64
}

func (a *Archive) pathOf(f totalsFile) string {
	return filepath.Join(a.cfg.Dir, fmt.Sprintf(totalsName, f.After, f.Through, f.Began, f.Last))
}

func (a *Archive) readTotals(f totalsFile) (totals, error) {
	data, err := os.ReadFile(a.pathOf(f))
	if err != nil {
		return totals{}, err
	}
	t, err := decodeTotals(data)
	if err != nil {
		return t, fmt.Errorf("read %s: %w", a.pathOf(f), err)
	}
	return t, nil
}

// loadTotals takes in the files of totals among a directory's, which are sorted by name.
func (a *Archive) loadTotals(files []os.DirEntry) error {
	for _, file := range files {
		var f totalsFile
		if _, err := fmt.Sscanf(file.Name(), totalsName, &f.After, &f.Through, &f.Began, &f.Last); err != nil {
			continue
		}
		info, err := file.Info()
		if err != nil {
			return err
		}
		f.bytes = info.Size()
		// A crash has left the file that this one was to replace.
		if last := len(a.totals) - 1; last >= 0 && a.totals[last].After == f.After {
			if err := os.Remove(a.pathOf(a.totals[last])); err != nil {
				return err
			}
			a.totals = a.totals[:last]
		}
		a.totals = append(a.totals, f)
	}
	return nil
}

// writeTotals returns once the file and its name are on disk, so that what it was made from may be removed.
func (a *Archive) writeTotals(c coverage, data []byte) (totalsFile, error) {
	f := totalsFile{c, int64(len(data))}
	return f, atomicfile.Write(a.pathOf(f), data, 0o600)
}

// withTotals returns the list with the file in its place, instead of any that begins where it does.
func withTotals(all []totalsFile, f totalsFile) []totalsFile {
	at, found := slices.BinarySearchFunc(all, f.After, func(other totalsFile, after uint64) int { return cmp.Compare(other.After, after) })
	if all = slices.Clone(all); found {
		all = slices.Delete(all, at, at+1)
	}
	return slices.Insert(all, at, f)
}

// summaryOf returns the summary of a segment, or of the part of one that s has been narrowed to.
func (r *Reader) summaryOf(s status) (summary, error) {
	if sum := readSummary(s); !sum.None {
		return sum, nil
	}
	sum, err := r.summarise(s)
	return sum, cmp.Or(err, r.err)
}

// addToTotals writes the totals of a segment that is about to be dropped. They join those before it while those cover
// less than an hour, and it then returns the file that they replace too.
func (r *Reader) addToTotals(s status) (written totalsFile, replaced []totalsFile, _ error) {
	sum, err := r.summaryOf(s)
	if err != nil {
		return written, nil, err
	}
	var t totals
	c := s.coverage()
	if i := slices.IndexFunc(r.totals, func(f totalsFile) bool { return f.Through == s.After }); i >= 0 && s.Last-r.totals[i].Began < time.Hour.Milliseconds() {
		if earlier, err := r.archive.readTotals(r.totals[i]); err == nil && len(earlier.Groups) < maxSummaryGroups {
			t, c.After, c.Began, replaced = earlier, r.totals[i].After, r.totals[i].Began, r.totals[i:i+1]
		}
	}
	t.add(sum)
	data, err := t.encode()
	if err == nil {
		written, err = r.archive.writeTotals(c, data)
	}
	return written, replaced, err
}

// totalsHorizon returns the time before which no usage is meant to be kept.
func (a *Archive) totalsHorizon() time.Time { return time.Now().Add(-max(KeepTotals, a.cfg.Keep)) }

// totalsRoom returns what the totals may take of the archive's limit. They are the last to go when the disk fills.
func (a *Archive) totalsRoom(limit int64) int64 { return min(a.cfg.MaxBytes/8, limit/2) }

func bytesOfTotals(all []totalsFile) (bytes int64) {
	for _, f := range all {
		bytes += f.bytes
	}
	return bytes
}

// trimTotals drops the oldest totals while they have expired, or take more than room.
func (a *Archive) trimTotals(room int64) error {
	a.mu.Lock()
	all, n := a.totals, 0
	for used := bytesOfTotals(all); n < len(all) && (used > room || time.UnixMilli(all[n].Last).Before(a.totalsHorizon())); n++ {
		used -= all[n].bytes
	}
	a.totals = all[n:]
	a.mu.Unlock()
	return a.removeTotals(all[:n])
}

func (a *Archive) removeTotals(files []totalsFile) (all error) {
	for _, f := range files {
		all = errors.Join(all, os.Remove(a.pathOf(f)))
	}
	return all
}
