package api

import (
	"cmp"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// queryParameters lists all that each route's query may hold. A route that is not here takes none.
var queryParameters = map[string][]string{
	"GET /warren/v1/activity":                        {"window"},
	"GET /warren/v1/cluster/activity":                {"window"},
	"GET /warren/v1/audit":                           {"team", "limit", "next_token"},
	"GET /warren/v1/docker-images":                   {"limit", "next_token"},
	"GET /warren/v1/keys":                            {"team"},
	"GET /warren/v1/sandboxes":                       {"state", "template", "metadata", "older_than", "team", "all_teams", "limit", "next_token"},
	"GET /warren/v1/snapshots":                       {"sandbox_id", "metadata", "older_than", "team", "all_teams", "limit", "next_token"},
	"GET /warren/v1/live-use":                        {"template", "metadata", "older_than", "team", "all_teams", "limit", "next_token"},
	"GET /warren/v1/records":                         {"state", "template", "metadata", "cause", "older_than", "team", "all_teams", "limit", "next_token"},
	"GET /warren/v1/lineage/{id}":                    {"limit", "next_token"},
	"GET /warren/v1/lineage/{id}/children":           {"limit", "next_token"},
	"GET /warren/v1/usage":                           {"by", "since", "until", "team"},
	"PUT /warren/v1/templates/{ref}":                 {"rebuild"},
	"GET /warren/v1/templates/{ref}/builds/{id}":     {"wait"},
	"GET /warren/v1/templates/{ref}/builds/{id}/log": {"offset", "wait"},

	"GET /sandboxes":                          {"metadata"},
	"GET /v2/sandboxes":                       {"state", "template", "metadata", "startedAfter", "order", "limit", "nextToken"},
	"GET /sandboxes/metrics":                  {"sandbox_ids"},
	"GET /sandboxes/{id}/metrics":             {"start", "end"},
	"GET /sandboxes/{id}/logs":                {"start", "limit"},
	"GET /v2/sandboxes/{id}/logs":             {"cursor", "limit", "direction", "level", "search"},
	"GET /snapshots":                          {"sandboxID", "name", "limit", "nextToken"},
	"GET /templates":                          {"teamID"},
	"GET /v2/templates":                       {"teamID", "limit", "nextToken"},
	"GET /templates/{ref}/builds":             {"statuses", "tags", "limit", "nextToken"},
	"GET /templates/{ref}/builds/{id}/status": {"logsOffset", "limit", "level"},
	"PUT " + signedUploadPath:                 {"key", "expires", "token"},
	"GET /secrets":                            {"limit", "nextToken"},
	"GET /secrets/{ref}":                      {"includePlaceholder"},

	"GET /volumecontent/{id}/file":    {"path"},
	"PUT /volumecontent/{id}/file":    {"path", "uid", "gid", "mode", "force"},
	"GET /volumecontent/{id}/dir":     {"path", "depth"},
	"POST /volumecontent/{id}/dir":    {"path", "uid", "gid", "mode", "force"},
	"GET /volumecontent/{id}/path":    {"path"},
	"PATCH /volumecontent/{id}/path":  {"path"},
	"DELETE /volumecontent/{id}/path": {"path"},
}

// listParameters take values with commas between, and may also be repeated.
var listParameters = []string{"state", "sandbox_ids"}

// mayBeEmpty reports whether an empty value is a request in its own right. Any other is more likely
// a variable that was not set.
func (rt route) mayBeEmpty(parameter string) bool {
	// E2B's JavaScript SDK sends an empty metadata for a filter without pairs.
	return parameter == "next_token" || parameter == "nextToken" || parameter == "search" ||
		parameter == "metadata" && !strings.HasPrefix(rt.path, ownPrefix)
}

// checkQuery refuses whatever a handler that calls URL.Query().Get would pass over in silence. A
// filter that is dropped selects everything, and the caller may go on to delete what it has listed.
func (rt route) checkQuery(r *http.Request) error {
	if r.Method == http.MethodGet && r.ContentLength > 0 {
		return invalidf("a GET takes no body; its filters go in the query")
	}
	if r.URL.RawQuery == "" {
		return nil
	}
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return invalidf("the query is malformed: %.200v", err)
	}
	known := queryParameters[rt.method+" "+rt.path]
	for _, name := range slices.Sorted(maps.Keys(query)) {
		switch values := query[name]; {
		case !slices.Contains(known, name):
			return invalidf("the query parameter %.100q is not known; this route takes %s", name, cmp.Or(strings.Join(known, ", "), "none"))
		case len(values) > 1 && !slices.Contains(listParameters, name):
			return invalidf("the query parameter %s is given more than once", name)
		case slices.Contains(values, "") && !rt.mayBeEmpty(name):
			return invalidf("the query parameter %s is empty; give it a value, or leave it out", name)
		}
	}
	return nil
}
