package archive

import (
	"encoding/json"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// span is what one sandbox used at an even rate between two times, which are in seconds since 1970.
type span struct {
	from, to float64
	// rates is the use in each second.
	rates amounts
}

// amounts holds sandbox-seconds, CPU seconds and MB-seconds of memory.
type amounts [3]float64

func seconds(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }

func runSpan(s *Subject, from, to time.Time) span {
	return span{seconds(from), seconds(to), amounts{1, 0, float64(s.Machine.MemoryMiB)}}
}

// untold is a period of which some CPU time will never be known. It is a team's, or if Team is empty, any team's.
type untold struct {
	Team string `json:"team,omitempty"`
	hostrpc.Period
}

// addUntold joins the periods of a team that overlap, since a host's crash gives one for each of its VMs.
func addUntold(all []untold, u untold) []untold {
	i := slices.IndexFunc(all, func(other untold) bool { return other.Team == u.Team && other.From <= u.To && u.From <= other.To })
	if i < 0 {
		return append(all, u)
	}
	all[i].Period = all[i].Cover(u.Period)
	return all
}

// eachSpan calls f with all the use that the segment tells of, and returns what it says is unknown.
func (r *Reader) eachSpan(s status, f func(*Labels, span)) (unknown []untold, _ error) {
	// A sandbox's end can come before or after its items, and is the cheapest source of its labels.
	owners := map[string]*Subject{}
	var rest []entry
	err := s.each(func(e entry, _ []byte) error {
		switch {
		case e.Index > r.through:
		case e.Gone != nil:
			if owners[e.Gone.ID] = e.Gone; s.coverage().has(e.Index) && !e.Gone.RunningSince.IsZero() {
				f(&e.Gone.Labels, runSpan(e.Gone, e.Gone.RunningSince, e.Gone.End.At))
			}
		case !s.coverage().has(e.Index):
		case e.Step != nil && e.Step.Epoch != 0:
			rest = append(rest, e)
		case e.Activity != nil && (len(e.Activity.CPU) > 0 || e.Activity.Untold != hostrpc.Period{}):
			e.Activity.Events, e.Activity.Egress = nil, nil
			rest = append(rest, e)
		}
		return nil
	})
	owner := func(id string, alive time.Time) *Subject {
		if _, known := owners[id]; !known {
			owners[id] = r.findNear(s, id, alive)
		}
		return owners[id]
	}
	gaps := r.gaps()
	for _, e := range rest {
		if step := e.Step; step != nil {
			if sb := owner(step.Sandbox, step.At); sb != nil {
				f(&sb.Labels, runSpan(sb, step.RunningSince, step.At))
			}
			continue
		}
		item, period := e.Activity, e.Activity.Untold
		if item.Sandbox == "" {
			unknown = addUntold(unknown, untold{Period: period})
			continue
		}
		all := period
		for _, cpu := range item.CPU {
			all = all.Cover(hostrpc.Period{From: cpu.From, To: cpu.To})
		}
		sb := owner(item.Sandbox, time.UnixMilli(all.From))
		if sb == nil {
			// Unless its end is in a gap, the VM never became a sandbox.
			if _, warm := r.View.SandboxByID(item.Sandbox); !warm && slices.ContainsFunc(gaps, func(g gap) bool { return g.to.UnixMilli() > all.From }) {
				unknown = addUntold(unknown, untold{Period: all})
			}
			continue
		}
		for _, cpu := range item.CPU {
			// What a VM used while it waited in a pool is nobody's.
			from, to := max(float64(cpu.From)/1e3, seconds(sb.CreatedAt)), float64(cpu.To)/1e3
			if from < to {
				f(&sb.Labels, span{from, to, amounts{1: float64(cpu.Millis) / float64(cpu.To-cpu.From)}})
			}
		}
		if !sb.End.At.IsZero() {
			period.To = min(period.To, sb.End.At.UnixMilli())
		}
		if period.From < period.To {
			unknown = addUntold(unknown, untold{sb.Team, period})
		}
	}
	return unknown, err
}

// findNear returns a sandbox that had not ended at that time, and has entries in the segment. It returns nil for
// a VM that never became one.
func (r *Reader) findNear(near status, id string, alive time.Time) *Subject {
	if sb, ok := r.View.SandboxByID(id); ok && sb.Phase == state.Warm {
		return nil
	} else if ok {
		return new(ofSandbox(sb))
	}
	// An item mostly comes seconds after the end, or else before it.
	for _, s := range slices.Backward(r.segments) {
		if s.After < near.After && s.Last >= alive.Add(-skew).UnixMilli() {
			if gone := r.goneIn(s.segment, id); gone != nil {
				return gone
			}
		}
	}
	for _, s := range r.segments {
		if s.After > near.After {
			if gone := r.goneIn(s.segment, id); gone != nil {
				return gone
			}
		}
	}
	return nil
}

// summary is a sealed segment's use in few words. It follows from the segment, and is made again if it is lost.
type summary struct {
	Groups []group `json:"groups,omitempty"`
	// Omitted lists the keys of metadata that have too many values to be in the groups' labels.
	Omitted []string `json:"omitted,omitempty"`
	Untold  []untold `json:"untold,omitempty"`
	// None says that the segment could not be summarised.
	None bool `json:"none,omitempty"`
}

// A summary leaves out the keys of metadata that have more than 256 values. While it is too large, it lowers that bound.
var summaryValues = []int{256, 16, 0}

const maxSummaryGroups = 4096

type group struct {
	Labels
	Bundles []*bundle `json:"bundles"`
}

// bundle stands for the spans that began in one minute, and ended in one minute.
type bundle struct {
	// Rates, and the mean times that are weighted by them, give the exact use in any window whose edges lie
	// outside of Began and Ended.
	Rates amounts `json:"rates"`
	From  amounts `json:"from"`
	To    amounts `json:"to"`
	// Began and Ended hold the earliest and the latest start and end.
	Began [2]float64 `json:"began"`
	Ended [2]float64 `json:"ended"`
}

func (b *bundle) add(s span) {
	for i, rate := range s.rates {
		if b.Rates[i] += rate; rate > 0 {
			b.From[i] += (s.from - b.From[i]) * rate / b.Rates[i]
			b.To[i] += (s.to - b.To[i]) * rate / b.Rates[i]
		}
	}
	b.Began, b.Ended = [2]float64{min(b.Began[0], s.from), max(b.Began[1], s.from)}, [2]float64{min(b.Ended[0], s.to), max(b.Ended[1], s.to)}
}

// cutBy reports whether an edge of a window lies among the spans' starts or ends.
func (b *bundle) cutBy(edge float64) bool {
	return b.Began[0] < edge && edge < b.Began[1] || b.Ended[0] < edge && edge < b.Ended[1]
}

func (r *Reader) summarise(s status) (sum summary, _ error) {
	spans := map[*Labels][]span{}
	unknown, err := r.eachSpan(s, func(l *Labels, used span) { spans[l] = append(spans[l], used) })
	for _, most := range summaryValues {
		sum = groupSpans(spans, most)
		if sum.Untold = unknown; len(sum.Groups) <= maxSummaryGroups && int64(len(sum.encode())) <= max(s.bytes/4, 4<<10) {
			break
		}
	}
	return sum, err
}

// text is the same for equal labels.
func (l Labels) text() string {
	text, _ := json.Marshal(l) // strings
	return string(text)
}

// groupSpans leaves out the keys of metadata that have more than most values.
func groupSpans(spans map[*Labels][]span, most int) summary {
	values := map[string]map[string]bool{}
	for l := range spans {
		for name, value := range l.Metadata {
			if values[name] == nil {
				values[name] = map[string]bool{}
			}
			if len(values[name]) <= most {
				values[name][value] = true
			}
		}
	}
	var sum summary
	for name := range values {
		if len(values[name]) > most {
			sum.Omitted = append(sum.Omitted, name)
		}
	}
	type bundleID struct{ group, from, to int }
	groups, bundles := map[string]int{}, map[bundleID]*bundle{}
	for l, all := range spans {
		kept := *l
		kept.Metadata = maps.Clone(l.Metadata)
		maps.DeleteFunc(kept.Metadata, func(name, _ string) bool { return len(values[name]) > most })
		text := kept.text()
		i, ok := groups[text]
		if !ok {
			i, sum.Groups = len(sum.Groups), append(sum.Groups, group{Labels: kept})
			groups[text] = i
		}
		for _, used := range all {
			id := bundleID{i, int(used.from / 60), int(used.to / 60)}
			if bundles[id] == nil {
				bundles[id] = &bundle{Began: [2]float64{used.from, used.from}, Ended: [2]float64{used.to, used.to}}
				sum.Groups[i].Bundles = append(sum.Groups[i].Bundles, bundles[id])
			}
			if used.from < used.to {
				bundles[id].add(used)
			}
		}
	}
	return sum
}

func (sum summary) encode() []byte {
	data, _ := json.Marshal(sum) // strings and finite numbers
	return compressor.EncodeAll(data, nil)
}

func (r *Reader) writeSummary(s status) error {
	sum, err := r.summarise(s)
	if r.note(s.segment, err); r.Err() != nil {
		// Without a summary, a query reads the segment, and fails with the cause.
		r.archive.cfg.Logger.Error("cannot summarise the records of sandboxes", "file", s.path, "error", r.Err())
		sum = summary{None: true}
	}
	return s.saveSummary(sum.encode())
}

func (s *segment) saveSummary(data []byte) error {
	err := atomicfile.Fill(s.path+summarySuffix, 0o600, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.summaryBytes = int64(len(data))
	}
	return err
}

// readSummary gives one with None if the segment has none that can be read.
func readSummary(s status) (sum summary) {
	data, err := os.ReadFile(s.path + summarySuffix)
	if err == nil {
		data, err = decompressor.DecodeAll(data, nil)
	}
	if !s.hasSummary || err != nil || json.Unmarshal(data, &sum) != nil {
		return summary{None: true}
	}
	return sum
}
