package archive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// MaxGroups bounds the answer to a query of usage.
	MaxGroups = 100_000
	// exactBytes bounds the segments that a query reads only because an edge of its window cuts their summaries.
	exactBytes = 32 << 20
)

// UsageQuery selects and groups usage.
type UsageQuery struct {
	// Team is empty for all teams.
	Team         string
	Since, Until time.Time
	// ByTemplate groups by template, and else ByMetadata by the values of that key. With neither, the groups are teams.
	ByTemplate bool
	ByMetadata string
}

// Usage is what one group has used.
type Usage struct {
	SandboxSeconds, CPUSeconds, MemoryMBSeconds float64
	StoredBytes                                 int64
}

// tally adds up the answer to a query.
type tally struct {
	UsageQuery
	since, until float64
	groups       map[string]*Usage
	// names holds the templates' names that sandboxes have, by ID.
	names map[string]string
	// untold covers what the selected teams' CPU time lacks. unkeyed covers the use that has lost the key of metadata.
	untold, unkeyed hostrpc.Period
	// cutsHour says that an edge of the window cuts an hour of which only totals are left, and cutsMinute a summary's minute.
	cutsHour, cutsMinute bool
}

func (t *tally) selects(team string) bool { return t.Team == "" || team == t.Team }

// of returns the labels' group. It is a stray one if the query does not select them.
func (t *tally) of(l *Labels) *Usage {
	if !t.selects(l.Team) {
		return new(Usage)
	}
	name := l.Team
	if t.ByTemplate {
		name = cmp.Or(l.TemplateName, l.TemplateID)
		t.names[l.TemplateID] = name
	} else if t.ByMetadata != "" {
		name = l.Metadata[t.ByMetadata]
	}
	if t.groups[name] == nil {
		t.groups[name] = new(Usage)
	}
	return t.groups[name]
}

// add counts the part of some use that is inside the window.
func (t *tally) add(l *Labels, rates, from, to amounts) {
	var used amounts
	for i, rate := range rates {
		used[i] = rate * max(0, min(to[i], t.until)-max(from[i], t.since))
	}
	if used != (amounts{}) {
		u := t.of(l)
		u.SandboxSeconds, u.CPUSeconds, u.MemoryMBSeconds = u.SandboxSeconds+used[0], u.CPUSeconds+used[1], u.MemoryMBSeconds+used[2]
	}
}

func (t *tally) addSpan(l *Labels, s span) {
	t.add(l, s.rates, amounts{s.from, s.from, s.from}, amounts{s.to, s.to, s.to})
}

// Usage answers a query, and says what its figures leave out. It reads all of the team's live sandboxes and
// snapshots, so only one query runs at a time.
func (a *Archive) Usage(ctx context.Context, q UsageQuery) (groups map[string]*Usage, missing []string, _ error) {
	select {
	case a.usageTurn <- struct{}{}:
		defer func() { <-a.usageTurn }()
	case <-ctx.Done():
		return nil, nil, rpc.Errorf(rpc.Busy, "other queries of usage are under way")
	}
	r := a.Read()
	if horizon := a.totalsHorizon(); q.Since.Before(horizon) {
		if cluster, _ := r.View.Cluster(); cluster.CreatedAt.Before(horizon) {
			missing = append(missing, "Usage is kept no further back than "+Stamp(horizon)+", so the figures begin there.")
		}
		q.Since = horizon
	}
	t := &tally{UsageQuery: q, since: seconds(q.Since), until: seconds(q.Until), groups: map[string]*Usage{}, names: map[string]string{}}
	// trim replaces the newest totals and drops the oldest segments, so those are read first.
	all, newest := r.totals, max(0, len(r.totals)-1)
	if err := cmp.Or(t.addTotals(ctx, r, all[newest:]), t.addSegments(ctx, r), t.addTotals(ctx, r, all[:newest])); err != nil {
		return nil, nil, err
	}
	if unsized := t.addLive(r.View); unsized > 0 {
		missing = append(missing, fmt.Sprintf("The stored bytes leave out %d pauses and snapshots whose size an earlier release did not record.", unsized))
	}
	return t.groups, slices.Concat(r.describe(r.gapsInUsage(), q.Since), t.missing(), missing), cmp.Or(r.Err(), t.check(ctx))
}

func (t *tally) addSegments(ctx context.Context, r *Reader) error {
	exact := int64(exactBytes)
	for i, s := range r.segments {
		if s.First == 0 || s.Last < t.Since.Add(-skew).UnixMilli() {
			continue
		}
		if err := t.check(ctx); err != nil {
			return err
		}
		// The oldest segment has the last CPU time of sandboxes whose records were dropped, and only its summary knows whose that is.
		ownersGone := i == 0 && s.After > 0 && t.Since.UnixMilli() < s.Began && s.First-s.Began < skew.Milliseconds()
		sum := readSummary(s)
		cut := t.cuts(sum)
		switch {
		case sum.None || t.ByMetadata != "" && slices.Contains(sum.Omitted, t.ByMetadata):
		case !ownersGone && s.bytes <= exact && cut:
			exact -= s.bytes
		default:
			for _, g := range sum.Groups {
				for _, b := range g.Bundles {
					t.add(&g.Labels, b.Rates, b.From, b.To)
				}
			}
			t.addUntold(sum.Untold...)
			t.cutsMinute = t.cutsMinute || cut
			continue
		}
		unknown, err := r.eachSpan(s, t.addSpan)
		r.note(s.segment, err)
		t.addUntold(unknown...)
	}
	return nil
}

func (t *tally) addTotals(ctx context.Context, r *Reader, files []totalsFile) error {
	for _, f := range files {
		if f.Last < t.Since.Add(-skew).UnixMilli() {
			continue
		}
		totals, err := r.archive.readTotals(f)
		if errors.Is(err, fs.ErrNotExist) { // trim has just dropped it, so it is a gap
			r.totals = slices.DeleteFunc(slices.Clone(r.totals), func(other totalsFile) bool { return other == f })
		} else if err = cmp.Or(err, t.check(ctx)); err != nil {
			return err
		}
		t.addUntold(totals.Untold...)
		omitted := t.ByMetadata != "" && slices.Contains(totals.Omitted, t.ByMetadata)
		for _, g := range totals.Groups {
			for _, s := range g.Stretches {
				if !t.selects(g.Team) || s.To <= t.since || s.From >= t.until {
					continue
				}
				length := s.To - s.From
				t.addSpan(&g.Labels, span{s.From, s.To, amounts{s.Used[0] / length, s.Used[1] / length, s.Used[2] / length}})
				if t.cutsHour = t.cutsHour || s.cutBy(t.since) || s.cutBy(t.until); omitted && g.Metadata[t.ByMetadata] == "" {
					t.unkeyed = t.unkeyed.Cover(hostrpc.Period{From: int64(s.From * 1e3), To: int64(s.To * 1e3)})
				}
			}
		}
	}
	return nil
}

func (t *tally) addUntold(all ...untold) {
	for _, u := range all {
		if (u.Team == "" || t.selects(u.Team)) && u.To > t.Since.UnixMilli() && u.From < t.Until.UnixMilli() {
			t.untold = t.untold.Cover(u.Period)
		}
	}
}

// missing says, for people, where the figures are not exact.
func (t *tally) missing() (all []string) {
	between := func(p hostrpc.Period) string {
		return "between " + Stamp(time.UnixMilli(p.From)) + " and " + Stamp(time.UnixMilli(p.To).Add(time.Second-1))
	}
	if t.untold != (hostrpc.Period{}) {
		all = append(all, "Some of the CPU time that was used "+between(t.untold)+" may be lost, so the CPU seconds can be too low.")
	}
	if t.unkeyed != (hostrpc.Period{}) {
		all = append(all, "Only totals are left of the use "+between(t.unkeyed)+". The key of metadata had too many values for those, so they count under the empty one.")
	}
	if t.cutsMinute {
		all = append(all, "An edge of the window lies in a minute with too many records to read, so that minute's share is an estimate. Whole minutes give exact figures.")
	}
	if t.cutsHour {
		all = append(all, "An edge of the window lies in an hour of which only totals are left, so that hour's share is an estimate. Whole hours in UTC give exact figures.")
	}
	return all
}

func (t *tally) check(ctx context.Context) error {
	if len(t.groups) > MaxGroups {
		return rpc.Errorf(rpc.Invalid, "the answer would have more than %d rows; choose a shorter window, or a key with fewer values", MaxGroups)
	}
	if ctx.Err() != nil {
		return rpc.Errorf(rpc.Invalid, "the query takes too long; choose a shorter window, or a key with fewer values")
	}
	return nil
}

// cuts reports whether the summary can only estimate the selected use inside the window.
func (t *tally) cuts(sum summary) bool {
	return slices.ContainsFunc(sum.Groups, func(g group) bool {
		return t.selects(g.Team) && slices.ContainsFunc(g.Bundles, func(b *bundle) bool { return b.cutBy(t.since) || b.cutBy(t.until) })
	})
}

// addLive adds the runs that have not ended, and what is stored. It returns the number of captures without a size.
func (t *tally) addLive(view state.View) (unsized int) {
	counted := map[uint64]bool{}
	first := func(capture string) bool {
		hash := xxh3.HashString(capture)
		defer func() { counted[hash] = true }()
		return !counted[hash]
	}
	store := func(l *Labels, id string) {
		if _, ofSandbox := ids.CapturedSandbox(id); !ofSandbox || !first(id) {
			return
		}
		c, _ := view.Capture(id)
		bytes := c.Size.AddedBytes
		// The rest is its parent's. If that is gone, the first of its children stands in.
		if _, kept := view.Capture(c.Parent); !kept && first(c.Parent) {
			bytes = c.Size.Bytes
		}
		if c.Size.Bytes == 0 && !c.DiskOnly {
			unsized++
		} else if bytes > 0 {
			t.of(l).StoredBytes += bytes
		}
	}
	teams := []string{t.Team}
	if t.Team == "" {
		teams = nil
		for team := range view.Teams().All() {
			teams = append(teams, team.Name)
		}
	}
	now := time.Now()
	for _, team := range teams {
		// Snapshots come first, since a sandbox that runs from one holds the same capture.
		for s := range view.Snapshots(team, state.Position{}) {
			l := ofSnapshot(s).Labels
			if sb, ok := view.SandboxByID(s.SandboxID); ok {
				l = ofSandbox(sb).Labels
			} else if template, err := view.Templates().Find(team, l.TemplateID); t.names[l.TemplateID] != "" || err != nil {
				l.TemplateName = t.names[l.TemplateID]
			} else {
				l.TemplateName = template.Name
			}
			store(&l, s.Capture)
		}
		for _, phase := range []state.Phase{state.Running, state.Paused} {
			for sb := range view.TeamSandboxesIn(team, phase) {
				s := ofSandbox(sb)
				if store(&s.Labels, sb.Capture); phase == state.Running {
					t.addSpan(&s.Labels, runSpan(&s, s.RunningSince, now))
				}
			}
		}
	}
	return unsized
}
