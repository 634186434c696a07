package api

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// usageTimeout bounds a query of usage, with its wait for others.
const usageTimeout = 50 * time.Second

// instant reads a parameter that is a time, or a duration before now.
func (r request) instant(name, absent string, now time.Time) (time.Time, error) {
	text := cmp.Or(r.URL.Query().Get(name), absent)
	if t, err := time.Parse(time.RFC3339, text); err == nil {
		return t.UTC(), nil
	}
	ago, err := time.ParseDuration(text)
	if days, inDays := strings.CutSuffix(text, "d"); inDays {
		var n uint64
		n, err = strconv.ParseUint(days, 10, 16)
		ago = time.Duration(n) * 24 * time.Hour
	}
	if err != nil || ago < 0 {
		return now, invalidf("%s is %.100q, and must be a duration before now, such as 90m or 7d, or a time such as 2030-01-31T00:00:00Z", name, text)
	}
	return now.Add(-ago), nil
}

func (a recordAPI) readUsageQuery(r request) (q archive.UsageQuery, _ error) {
	query, now := r.URL.Query(), time.Now().UTC()
	switch by := cmp.Or(query.Get("by"), "team"); {
	case by == "template":
		q.ByTemplate = true
	case strings.HasPrefix(by, "metadata.") && by != "metadata.":
		q.ByMetadata = strings.TrimPrefix(by, "metadata.")
	case by != "team":
		return q, invalidf("by is %.100q, and must be team, template or metadata.KEY", by)
	}
	var badSince, badUntil error
	q.Since, badSince = r.instant("since", "24h", now)
	q.Until, badUntil = r.instant("until", "0s", now)
	if err := cmp.Or(badSince, badUntil); err != nil {
		return q, err
	}
	if q.Until.After(now) {
		q.Until = now
	}
	if !q.Since.Before(q.Until) {
		return q, invalidf("the window from %s to %s is empty: since must be before until, and before now", archive.Stamp(q.Since), archive.Stamp(q.Until))
	}
	if !query.Has("team") && clusterAdmin.check(r.key) == nil {
		return q, nil
	}
	team, err := a.teamFor(r, query.Get("team"))
	q.Team = team.Name
	return q, err
}

func (a recordAPI) getUsage(r request) (reply, error) {
	q, err := a.readUsageQuery(r)
	if err != nil {
		return reply{}, err
	}
	report := client.UsageReport{By: cmp.Or(r.URL.Query().Get("by"), "team"), Since: q.Since, Until: q.Until, Items: []client.UsageItem{}}
	// What came before is the usage of a deleted team of the same name.
	if team, err := a.Store.View().Teams().Find(q.Team); err == nil && q.Team != state.DefaultTeam && team.CreatedAt.After(q.Since) {
		q.Since = team.CreatedAt
	}
	ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
	defer cancel()
	gathered := r.leader.Records.GatherAll(ctx, true)
	groups, missing, err := a.Archive.Usage(ctx, q)
	report.Missing = slices.Concat(missing, silentHosts(gathered, "the CPU time that they have not told of"))
	if gathered.UntoldCPU >= time.Second && time.Since(q.Until) < hostrpc.CPUInterval {
		// The amount would tell one team of the others' work.
		report.Missing = append(report.Missing, "So many sandboxes are busy that some CPU time since "+archive.Stamp(time.Now().Add(-hostrpc.CPUInterval))+" is yet to be counted.")
	}
	for key, u := range groups {
		report.Items = append(report.Items, client.UsageItem{
			Key: key, SandboxSeconds: rounded(u.SandboxSeconds), CPUSeconds: rounded(u.CPUSeconds), MemoryMBSeconds: rounded(u.MemoryMBSeconds), StoredBytes: u.StoredBytes,
		})
	}
	slices.SortFunc(report.Items, func(a, b client.UsageItem) int {
		return cmp.Or(cmp.Compare(b.SandboxSeconds, a.SandboxSeconds), cmp.Compare(a.Key, b.Key))
	})
	return ok(report), err
}

// rounded keeps three decimals.
func rounded(x float64) float64 { return math.Round(x*1e3) / 1e3 }
