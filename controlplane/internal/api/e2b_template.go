package api

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const maxTagsInCall = 32

var tagPattern = regexp.MustCompile(`^[a-z0-9_][a-z0-9._-]{0,127}$`)

func (a e2bAPI) e2bTemplateRoutes() []route {
	return []route{
		{http.MethodPost, "/v3/templates", operator, a.e2bReserveBuild},
		{http.MethodGet, "/templates/aliases/{ref}", user, a.e2bGetAlias},
		{http.MethodGet, "/templates/{ref}/files/{name}", operator, a.e2bGetUploadURL},
		{http.MethodPut, signedUploadPath, uploader, a.putSignedUpload},
		{http.MethodPost, "/v2/templates/{ref}/builds/{id}", operator, a.e2bStartBuild},
		{http.MethodGet, "/templates/{ref}/builds/{id}/status", operator, a.e2bBuildStatus},
		{http.MethodPost, "/templates/tags", operator, a.e2bAssignTags},
		{http.MethodDelete, "/templates/tags", operator, a.e2bRemoveTags},
		{http.MethodGet, "/templates/{ref}/tags", user, a.e2bListTags},
		{http.MethodGet, "/templates", user, a.e2bListAllTemplates},
		{http.MethodGet, "/v2/templates", user, a.e2bListTemplates},
		{http.MethodGet, "/v2/templates/{ref}", user, a.e2bGetTemplate},
		{http.MethodGet, "/templates/{ref}/builds", user, a.e2bListBuilds},
		{http.MethodPatch, "/templates/{ref}", operator, a.e2bPublish},
		{http.MethodPatch, "/v2/templates/{ref}", operator, a.e2bPublish},
	}
}

// checkTags returns the tags in lower case, each once.
func checkTags(given []string) (tags []string, _ error) {
	if len(given) == 0 || len(given) > maxTagsInCall {
		return nil, invalidf("there are %d tags, and there must be from 1 to %d", len(given), maxTagsInCall)
	}
	for _, tag := range given {
		if tag = strings.ToLower(tag); !tagPattern.MatchString(tag) {
			return nil, invalidf(`the tag %.200q must be 1 to 128 letters, digits, ".", "-" and "_"`, tag)
		}
		if !slices.Contains(tags, tag) {
			tags = append(tags, tag)
		}
	}
	return tags, nil
}

// e2bTemplate returns the template that ref names, whatever its tag.
func (a e2bAPI) e2bTemplate(team, ref string) (state.Template, error) {
	name, _, _ := strings.Cut(plainRef(team, ref), ":")
	return a.Store.View().Templates().Find(team, name)
}

func e2bNames(t state.Template) []string {
	if t.Team == state.SystemTeam {
		return []string{t.Name}
	}
	return []string{t.Team + "/" + t.Name}
}

func (a e2bAPI) e2bGetAlias(r request) (reply, error) {
	t, err := a.e2bTemplate(r.team, r.param("ref"))
	if err == nil && strings.Contains(plainRef(r.team, r.param("ref")), ":") {
		_, err = a.Store.View().Templates().Resolve(r.team, plainRef(r.team, r.param("ref")))
	}
	return ok(map[string]any{"templateID": t.ID, "public": t.Team == state.SystemTeam}), err
}

func (a e2bAPI) e2bAssignTags(r request) (reply, error) {
	var target string
	var tags []string
	err := r.decodeFields(fields{"target": &target, "tags": &tags})
	if err == nil {
		tags, err = checkTags(tags)
	}
	if err != nil {
		return reply{}, err
	}
	buildID, err := r.leader.Builds.AssignTags(r.team, plainRef(r.team, strings.ToLower(target)), tags)
	return reply{http.StatusCreated, map[string]any{"buildID": buildID, "tags": tags}}, err
}

func (a e2bAPI) e2bRemoveTags(r request) (reply, error) {
	var name string
	var tags []string
	err := r.decodeFields(fields{"name": &name, "tags": &tags})
	if err == nil {
		tags, err = checkTags(tags)
	}
	switch {
	case err != nil:
		return reply{}, err
	case strings.Contains(name, ":"):
		return reply{}, invalidf("the name %.200q must have no tag", name)
	case slices.Contains(tags, state.DefaultTag):
		return reply{}, invalidf("the tag %q cannot be removed; delete the template", state.DefaultTag)
	}
	return noContent, r.leader.Builds.RemoveTags(r.team, plainRef(r.team, name), tags)
}

func (a e2bAPI) e2bListTags(r request) (reply, error) {
	t, err := a.e2bTemplate(r.team, r.param("ref"))
	if err != nil {
		return reply{}, err
	}
	records, running := slices.Collect(a.Store.View().Templates().Tags(t)), map[string]state.Build{}
	for _, tagged := range records {
		if tagged.Building() {
			for _, tag := range append([]string{tagged.Tag()}, tagged.Attempt.OtherTags...) {
				running[tag] = tagged.Attempt
			}
		}
	}
	tags := []map[string]any{}
	for _, tagged := range records {
		b := tagged.Active
		if b.ID == "" {
			b = running[tagged.Tag()] // so that another client waits for it, instead of building it again
		}
		if b.ID != "" {
			tags = append(tags, map[string]any{"tag": tagged.Tag(), "buildID": b.ID, "createdAt": cmp.Or(tagged.TaggedAt, b.FinishedAt, b.StartedAt)})
		}
	}
	return ok(tags), nil
}

// checkTeamID refuses to act on the key's team for a caller that has named another.
func checkTeamID(r request, given string) error {
	if given != "" && given != r.team {
		return invalidf("teamID is %.100q, and the key is of team %q; name that team or none", given, r.team)
	}
	return nil
}

// e2bPublish agrees to what is so already: a template is its team's alone.
func (a e2bAPI) e2bPublish(r request) (reply, error) {
	var public bool
	if err := r.decodeFields(fields{"public": &public}); err != nil {
		return reply{}, err
	}
	t, err := a.e2bTemplate(r.team, r.param("ref"))
	switch {
	case err != nil:
		return reply{}, err
	case t.Team != r.team:
		return reply{}, rpc.Errorf(rpc.Conflict, "template %q is built in, and cannot be changed or deleted", t.Name)
	case public:
		return reply{}, invalidf("a template cannot be published: Warren shares no template between teams")
	}
	return ok(map[string]any{"names": e2bNames(t)}), nil
}
