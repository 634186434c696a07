package archive

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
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
}

// of returns the labels' group. It is a stray one if the query does not select them.
func (t *tally) of(l *Labels) *Usage {
	if t.Team != "" && l.Team != t.Team {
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
	if horizon := r.Horizon(); q.Since.Before(horizon.Add(-skew)) {
		if cluster, _ := r.View.Cluster(); cluster.CreatedAt.Before(horizon) {
			missing = append(missing, "Records are kept for "+a.cfg.Keep.String()+", so the figures begin at "+Stamp(horizon)+".")
		}
		q.Since = horizon
	}
	t := &tally{UsageQuery: q, since: seconds(q.Since), until: seconds(q.Until), groups: map[string]*Usage{}, names: map[string]string{}}
	exact := int64(exactBytes)
	for _, s := range r.segments {
		if s.First == 0 || s.Last < q.Since.Add(-skew).UnixMilli() {
			continue
		}
		if err := t.check(ctx); err != nil {
			return nil, nil, err
		}
		sum := readSummary(s)
		switch {
		case sum.None || slices.Contains(sum.Omitted, q.ByMetadata) && q.ByMetadata != "":
			r.note(s.segment, r.eachSpan(s, t.addSpan))
		case s.bytes <= exact && (sum.cutBy(t.since) || sum.cutBy(t.until)):
			exact -= s.bytes
			r.note(s.segment, r.eachSpan(s, t.addSpan))
		default:
			for _, g := range sum.Groups {
				for _, b := range g.Bundles {
					t.add(&g.Labels, b.Rates, b.From, b.To)
				}
			}
		}
	}
	if unsized := t.addLive(r.View); unsized > 0 {
		missing = append(missing, fmt.Sprintf("The stored bytes leave out %d pauses and snapshots whose size an earlier release did not record.", unsized))
	}
	return t.groups, append(r.Missing(q.Since), missing...), cmp.Or(r.Err(), t.check(ctx))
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

func (sum summary) cutBy(edge float64) bool {
	return slices.ContainsFunc(sum.Groups, func(g group) bool {
		return slices.ContainsFunc(g.Bundles, func(b *bundle) bool { return b.cutBy(edge) })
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
