package api

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file serves E2B's descriptions and listings of templates and their builds.

// e2bTemplateBasics is what a template's description and its entry in a listing share.
type e2bTemplateBasics struct {
	TemplateID    string     `json:"templateID"`
	Names         []string   `json:"names"`
	Public        bool       `json:"public"`
	IsDefault     bool       `json:"isDefault"`
	BuildStatus   string     `json:"buildStatus"`
	BuildCount    int        `json:"buildCount"`
	CreatedAt     time.Time  `json:"createdAt"`
	UpdatedAt     time.Time  `json:"updatedAt"`
	CreatedBy     *struct{}  `json:"createdBy"`
	LastSpawnedAt *time.Time `json:"lastSpawnedAt"`
	// SpawnCount is required by clients, and not counted.
	SpawnCount int `json:"spawnCount"`
}

// e2bMachine describes the sandboxes that a build starts.
type e2bMachine struct {
	BuildID     string `json:"buildID"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int    `json:"memoryMB"`
	DiskSizeMB  int    `json:"diskSizeMB"`
	MaxCPUCount int    `json:"maxCpuCount,omitempty"`
	MaxMemoryMB int    `json:"maxMemoryMB,omitempty"`
	EnvdVersion string `json:"envdVersion"`
}

type e2bListedTemplate struct {
	e2bTemplateBasics
	e2bMachine
	Aliases []string `json:"aliases"`
}

type e2bBuild struct {
	e2bMachine
	Status     string    `json:"status"`
	CreatedAt  time.Time `json:"createdAt"`
	UpdatedAt  time.Time `json:"updatedAt"`
	FinishedAt time.Time `json:"finishedAt,omitzero"`
	// Tags are those that start sandboxes from the build.
	Tags []string `json:"tags"`
}

func e2bMachineOf(buildID string, size, most hostrpc.Machine) e2bMachine {
	return e2bMachine{
		BuildID: buildID, CPUCount: size.CPUs, MemoryMB: size.MemoryMiB, DiskSizeMB: size.DiskMiB,
		MaxCPUCount: most.CPUs, MaxMemoryMB: most.MemoryMiB, EnvdVersion: envd.Version,
	}
}

func e2bBuildOf(b state.Build) e2bBuild {
	return e2bBuild{
		e2bMachine: e2bMachineOf(b.ID, b.Traits.Machine, b.Recipe.MaxSize), Status: e2bBuildState(b), Tags: []string{},
		CreatedAt: b.StartedAt, UpdatedAt: cmp.Or(b.FinishedAt, b.StartedAt), FinishedAt: b.FinishedAt,
	}
}

func buildPosition(b e2bBuild) state.Position {
	return state.Position{CreatedAt: b.CreatedAt, ID: b.BuildID}
}

func templatePosition(t state.Template) state.Position {
	return state.Position{CreatedAt: t.CreatedAt, ID: t.ID}
}

// newestFirst orders records for page, and leaves out those up to the position unless that is zero.
func newestFirst[R any](records iter.Seq[R], position func(R) state.Position, after state.Position) iter.Seq[R] {
	order := func(a, b state.Position) int {
		return cmp.Or(b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(b.ID, a.ID))
	}
	sorted := slices.SortedFunc(records, func(a, b R) int { return order(position(a), position(b)) })
	return slices.Values(slices.DeleteFunc(sorted, func(r R) bool { return after.ID != "" && order(position(r), after) <= 0 }))
}

// e2bBuildsOf returns the builds that Warren knows of a template: each tag's active and latest one, and
// those that wait for their steps.
func e2bBuildsOf(view state.View, t state.Template) map[string]e2bBuild {
	all := map[string]e2bBuild{}
	for tagged := range view.Templates().Tags(t) {
		for _, b := range []state.Build{tagged.Active, tagged.Attempt} {
			if _, listed := all[b.ID]; !listed && b.ID != "" {
				all[b.ID] = e2bBuildOf(b)
			}
		}
		if b, ok := all[tagged.Active.ID]; ok {
			b.Tags = append(b.Tags, tagged.Tag())
			all[b.BuildID] = b
		}
	}
	for _, r := range t.Reservations {
		at := cmp.Or(r.At, t.CreatedAt)
		all[r.BuildID] = e2bBuild{e2bMachine: e2bMachineOf(r.BuildID, r.Machine, r.MaxSize), Status: buildWaiting, CreatedAt: at, UpdatedAt: at, Tags: []string{}}
	}
	return all
}

// e2bBuildsAfter yields a template's builds, newest first.
func e2bBuildsAfter(view state.View, t state.Template, after state.Position) iter.Seq[e2bBuild] {
	return newestFirst(maps.Values(e2bBuildsOf(view, t)), buildPosition, after)
}

func e2bBasicsOf(t state.Template, status string) e2bTemplateBasics {
	builtIn := t.Team == state.SystemTeam
	return e2bTemplateBasics{
		TemplateID: t.ID, Names: e2bNames(t), Public: builtIn, IsDefault: builtIn, BuildStatus: status, BuildCount: max(t.Builds, 1),
		CreatedAt: t.CreatedAt, UpdatedAt: t.UpdatedAt,
	}
}

// e2bListedTemplateOf has the status of the latest build, whatever its tag. It describes the build of the
// default tag, or else the newest that is ready, or else the latest.
func e2bListedTemplateOf(view state.View, t state.Template) e2bListedTemplate {
	var latest, shown e2bBuild
	for b := range e2bBuildsAfter(view, t, state.Position{}) {
		if latest.BuildID == "" {
			latest, shown = b, b
		}
		if b.BuildID == t.Active.ID || b.Status == buildReady && shown.Status != buildReady {
			shown = b
		}
	}
	shown.EnvdVersion = envd.Version // also if the template has no build left
	return e2bListedTemplate{e2bBasicsOf(t, cmp.Or(latest.Status, buildWaiting)), shown.e2bMachine, []string{t.Name}}
}

// e2bListAllTemplates is the unversioned listing, which has one page.
func (a e2bAPI) e2bListAllTemplates(r request) (reply, error) {
	view := a.Store.View()
	all := whole(view.Templates().OfTeam(r.team), func(t state.Template) e2bListedTemplate { return e2bListedTemplateOf(view, t) })
	return ok(all.Items), checkTeamID(r, r.URL.Query().Get("teamID"))
}

func (a e2bAPI) e2bListTemplates(r request) (reply, error) {
	query, view := r.URL.Query(), a.Store.View()
	p, err := parsePaging(query.Get("limit"), query.Get("nextToken"))
	if err = cmp.Or(err, checkTeamID(r, query.Get("teamID"))); err != nil {
		return reply{}, err
	}
	items, token := page(newestFirst(view.Templates().OfTeam(r.team), templatePosition, p.after), p.limit,
		func(state.Template) bool { return true }, templatePosition, func(t state.Template) e2bListedTemplate { return e2bListedTemplateOf(view, t) })
	return e2bPage(r, items, token), nil
}

// wholeTemplate returns the template that the route names. It refuses a tag, since the reply would not be about that.
func wholeTemplate(view state.View, r request) (state.Template, error) {
	ref := plainRef(r.team, r.param("ref"))
	if strings.Contains(ref, ":") {
		return state.Template{}, invalidf("the name %.200q must have no tag", ref)
	}
	return view.Templates().Find(r.team, ref)
}

func (a e2bAPI) e2bGetTemplate(r request) (reply, error) {
	t, err := wholeTemplate(a.Store.View(), r)
	if err != nil {
		return reply{}, err
	}
	detail := struct {
		e2bTemplateBasics
		DefaultBuild *e2bBuild `json:"defaultBuild,omitempty"`
	}{e2bTemplateBasics: e2bBasicsOf(t, e2bBuildState(t.Latest()))}
	if b, ok := e2bBuildsOf(a.Store.View(), t)[t.Active.ID]; ok {
		detail.DefaultBuild = &b
	}
	return ok(detail), nil
}

func (a e2bAPI) e2bListBuilds(r request) (reply, error) {
	query, view := r.URL.Query(), a.Store.View()
	p, badPaging := parsePaging(query.Get("limit"), query.Get("nextToken"))
	t, err := wholeTemplate(view, r)
	if err = cmp.Or(badPaging, err); err != nil {
		return reply{}, err
	}
	var statuses, tags []string
	if query.Has("statuses") {
		statuses = strings.Split(query.Get("statuses"), ",")
	}
	for _, status := range statuses {
		if known := []string{buildWaiting, buildRunning, buildReady, buildFailed}; !slices.Contains(known, status) {
			return reply{}, invalidf("statuses has %.100q, and each must be one of %v", status, known)
		}
	}
	if query.Has("tags") {
		if tags, err = checkTags(strings.Split(query.Get("tags"), ",")); err != nil {
			return reply{}, err
		}
	}
	items, token := page(e2bBuildsAfter(view, t, p.after), p.limit, func(b e2bBuild) bool {
		return (statuses == nil || slices.Contains(statuses, b.Status)) &&
			(tags == nil || slices.ContainsFunc(b.Tags, func(tag string) bool { return slices.Contains(tags, tag) }))
	}, buildPosition, func(b e2bBuild) e2bBuild { return b })
	return e2bPage(r, items, token), nil
}
