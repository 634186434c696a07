package api

import (
	"cmp"
	"fmt"
	"iter"
	"net/http"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/leader/records"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// recordAPI has the handlers that read the archive.
type recordAPI struct{ *api }

// recordRoutes are below /warren/v1.
func (a recordAPI) recordRoutes() []route {
	return []route{
		{http.MethodGet, "/records", user, a.listRecords},
		{http.MethodGet, "/records/{id}", user, a.getRecord},
		{http.MethodGet, "/lineage/{id}", user, a.getLineage},
		{http.MethodGet, "/lineage/{id}/children", user, a.listChildren},
		{http.MethodGet, "/usage", user, a.getUsage},
	}
}

// belongs reports whether a record is the team's, and not that of a deleted team of the same name.
func belongs(view state.View, s archive.Subject, team string) bool {
	t, err := view.Teams().Find(team)
	return err == nil && s.Team == team && (team == state.DefaultTeam || s.End.At.IsZero() || s.End.At.After(t.CreatedAt))
}

// recorded returns the sandbox that the path names, in any state, and a reader that has all that its host has seen of it.
func (a *api) recorded(r request) (archive.Subject, *archive.Reader, records.Gathered, error) {
	reader := a.Archive.Read()
	s, found := reader.FindSandbox(r.param("id"))
	if !found || !belongs(reader.View, s, r.team) {
		return s, nil, records.Gathered{}, reader.NotFound("sandbox", r.param("id"))
	}
	gathered := r.leader.Records.Gather(r.Context(), s)
	return s, a.Archive.Read(), gathered, reader.Err()
}

func wireEnd(end state.End) *client.SandboxEnd {
	if end.At.IsZero() {
		return nil
	}
	return &client.SandboxEnd{Cause: string(end.Cause), Reason: end.Reason, At: end.At}
}

func wireRecord(reader *archive.Reader, gathered records.Gathered, s archive.Subject) client.Record {
	// The reader is later than s, and would count twice a run that has ended meanwhile.
	if s.Phase != state.Ended {
		if now, found := reader.FindSandbox(s.ID); found {
			s = now
		}
	}
	u := reader.Use(s)
	w := client.Record{
		ID: s.ID, Team: s.Team, TemplateID: s.TemplateID, TemplateName: s.TemplateName, State: client.SandboxState(s.Phase), ParentID: s.Parent,
		Host: s.Host, CPUCount: s.Machine.CPUs, MemoryMB: s.Machine.MemoryMiB, DiskMB: s.Machine.DiskMiB, Metadata: s.Metadata,
		CreatedAt: s.CreatedAt, End: wireEnd(s.End), RunningSeconds: rounded(u.Running.Seconds()), CPUSeconds: float64(u.CPUMillis) / 1e3,
		PeakMemoryMB: u.PeakMemoryMiB, Commands: u.Commands, OOMKills: u.OOMKills, OOMCommand: u.OOMCommand, Missing: reader.Lacks(s, u),
	}
	if gathered.Silent[s.Host] && s.Phase == state.Running {
		w.Missing = append(w.Missing, "Its host does not answer, so its latest commands and CPU time are missing.")
	}
	return w
}

func (a recordAPI) getRecord(r request) (reply, error) {
	s, reader, gathered, err := a.recorded(r)
	if err != nil {
		return reply{}, err
	}
	record := wireRecord(reader, gathered, s)
	return ok(record), reader.Err()
}

var recordCauses = []state.Cause{state.Deleted, state.TimedOut, state.WorkloadFault, state.PlatformFault, archive.OutOfMemory}

func (a recordAPI) listRecords(r request) (reply, error) {
	query := r.URL.Query()
	selected, err := a.readSelection(r)
	wanted := sandboxFilter{phases: []state.Phase{state.Running, state.Paused, state.Ended}}
	if all := wanted.phases; query.Has("state") {
		wanted.phases = nil
		err = cmp.Or(err, wanted.setPhases(query["state"], all...))
	}
	hint := archive.Hint{Cause: state.Cause(query.Get("cause")), Metadata: selected.metadata, Ended: slices.Contains(wanted.phases, state.Ended)}
	hint.Live = slices.Contains(wanted.phases, state.Running) || slices.Contains(wanted.phases, state.Paused)
	if hint.Cause != "" && !slices.Contains(recordCauses, hint.Cause) {
		err = cmp.Or(err, invalidf("cause is %.100q, and must be one of %v", hint.Cause, recordCauses))
	}
	if err != nil {
		return reply{}, err
	}
	page := client.RecordPage{Items: []client.Record{}}
	if hint.Cause == archive.OutOfMemory {
		page.Missing = silentHosts(r.leader.Records.GatherAll(r.Context(), false), "their latest kills for memory")
	}
	reader := a.Archive.Read()
	// Each team has its own names for templates.
	templates := map[string]*sandboxFilter{}
	for _, team := range selected.teams {
		templates[team] = &sandboxFilter{}
		templates[team].setTemplate(reader.View, team, query.Get("template"))
	}
	ofTeam := func(team string, after state.Position) iter.Seq[archive.Subject] {
		return reader.Sandboxes(team, after, hint)
	}
	found, token := search(selected, ofTeam, archive.Subject.Position, func(s archive.Subject) bool {
		t := templates[s.Team]
		return slices.Contains(wanted.phases, s.Phase) && hasMetadata(s.Metadata, hint.Metadata) &&
			(hint.Cause == "" || hint.Cause == archive.OutOfMemory || hint.Cause == s.End.Cause) &&
			(t.templateID == "" || t.templateID == s.TemplateID || query.Get("template") == s.TemplateName) && belongs(reader.View, s, s.Team)
	})
	if err := reader.Err(); err != nil {
		return reply{}, err
	}
	if page.NextToken = token; hint.Ended || hint.Cause != "" {
		page.Missing = append(page.Missing, reader.Missing(time.Time{})...)
		if query.Has("older_than") {
			page.Missing = append(page.Missing, reader.Expired(selected.after.CreatedAt)...)
		}
	}
	gathered := r.leader.Records.Gather(r.Context(), found...)
	reader = a.Archive.Read()
	for _, s := range found {
		page.Items = append(page.Items, wireRecord(reader, gathered, s))
	}
	return ok(page), reader.Err()
}

// silentHosts says that what is missing because some hosts do not answer, if any do not.
func silentHosts(gathered records.Gathered, what string) []string {
	if len(gathered.Silent) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("%d of the hosts did not answer, so this lacks %s.", len(gathered.Silent), what)}
}
