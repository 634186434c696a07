package api

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/activity"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/trace"
)

// This file counts starts, latencies and failed starts, and serves the counts.

// activityRoutes are below /warren/v1.
func (a clusterAPI) activityRoutes() []route {
	return []route{
		{http.MethodGet, "/activity", user, func(r request) (reply, error) {
			return readActivity(r, r.team, a.Store.View().Teams().Usage(r.team))
		}},
		{http.MethodGet, "/cluster/activity", clusterOperator, func(r request) (reply, error) {
			teams := a.Store.View().Teams()
			var usage state.Usage
			for t := range teams.All() {
				usage = usage.Plus(1, teams.Usage(t.Name))
			}
			return readActivity(r, activity.AllTeams, usage)
		}},
	}
}

func readActivity(r request, team string, usage state.Usage) (reply, error) {
	text := cmp.Or(r.URL.Query().Get("window"), "15m")
	window, _ := time.ParseDuration(text) // zero is not a window
	if !slices.Contains(activity.Windows[:], window) {
		return reply{}, invalidf("window is %.100q, and must be 5m, 15m or 1h", text)
	}
	counted := r.leader.Activity().Read(team, window)
	counted.Usage = wireUsage(usage)
	return ok(counted), nil
}

// countActivity notes the outcome of a request that asked for a change.
func countActivity(rt route, r request, elapsed time.Duration, failure error) {
	if failure != nil {
		if rt.startsSandboxes() {
			countFailedStart(r, failure)
		}
		return
	}
	log := r.leader.Activity()
	operation, _ := trace.Result(r.Context())
	switch operation = strings.TrimSuffix(operation, "_warm"); operation {
	case "create", "resume":
		log.Started(r.team, 1)
	case "fork":
		log.Started(r.team, len(*r.results))
	case "pause", "snapshot":
	default:
		return
	}
	log.Took(r.team, operation, elapsed)
}

func (rt route) startsSandboxes() bool {
	return rt.method == http.MethodPost && slices.ContainsFunc([]string{"/sandboxes", "/fork", "/resume", "/connect"},
		func(end string) bool { return strings.HasSuffix(rt.path, end) })
}

// countFailedStart leaves out the caller's own mistakes, such as a name that does not exist.
func countFailedStart(r request, failure error) {
	switch log, status := r.leader.Activity(), wireError(failure).Code; {
	case errors.As(failure, new(state.QuotaError)):
		log.Failed(r.team, "quota")
	case status == http.StatusTooManyRequests:
		log.Failed(r.team, "no_room")
	case status >= http.StatusInternalServerError && r.Context().Err() == nil:
		log.Failed(r.team, "start_failed")
	}
}
