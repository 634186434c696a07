package api

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/monitor"
	"github.com/warren-vm/warren/internal/trace"
)

// This file accounts for each request: in the metrics, the server's log and the audit log.

const maxLoggedPath = 256

var (
	requestIDPattern = regexp.MustCompile(`^[A-Za-z0-9._-]{1,64}$`)
	apiKeyPattern    = regexp.MustCompile(`e2b_[0-9a-f]{40}`)
)

// requestID keeps an ID that the caller or a proxy has given, so that their logs can be joined.
func requestID(r *http.Request) string {
	if id := r.Header.Get(rpc.HeaderRequestID); id != "" && requestIDPattern.MatchString(id) {
		return id
	}
	return ids.New(ids.Request)
}

// made notes, for the audit log, the ID of something that the request has made.
func (r request) made(id string) { *r.results = append(*r.results, id) }

type metrics struct {
	requests *prometheus.CounterVec
	seconds  *prometheus.HistogramVec
	phases   *prometheus.HistogramVec
}

func (a *api) register() {
	with := promauto.With(a.Metrics)
	a.metrics = metrics{
		requests: with.NewCounterVec(prometheus.CounterOpts{
			Name: "warren_api_requests_total", Help: "API requests that this node has answered.",
		}, []string{"method", "route", "status"}),
		seconds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "warren_api_request_duration_seconds", Help: "Time to answer an API request.", Buckets: monitor.LatencyBuckets,
		}, []string{"method", "route"}),
		phases: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "warren_phase_duration_seconds", Help: "Time in each phase of an operation that succeeded.", Buckets: monitor.PhaseBuckets,
		}, []string{"operation", "phase"}),
	}
	for name, g := range a.gates {
		with.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "warren_api_requests_in_progress", Help: "API requests that are being served or are queued.", ConstLabels: prometheus.Labels{"lane": string(name)},
		}, g.inside)
	}
}

// reportPhases gives the trace of an operation that has succeeded to its caller and to the metrics.
func (a *api) reportPhases(r request) {
	operation, phases := trace.Result(r.Context())
	if operation == "" {
		return
	}
	trace.Write(r.w.Header(), phases)
	for _, p := range phases {
		a.metrics.phases.WithLabelValues(operation, p.Name).Observe(p.Elapsed.Seconds())
	}
}

// loggedPath is bounded, and hides a key that was given in place of its ID.
func loggedPath(r *http.Request) string {
	path := r.URL.EscapedPath()
	if strings.Contains(path, "e2b_") {
		path = apiKeyPattern.ReplaceAllLiteralString(path, "e2b_...")
	}
	return strings.Clone(path[:min(len(path), maxLoggedPath)])
}

// account runs before the answer is sent.
func (a *api) account(rt route, r request, began time.Time, status int, failure error) {
	elapsed := time.Since(began)
	a.metrics.requests.WithLabelValues(rt.method, rt.path, strconv.Itoa(status)).Inc()
	a.metrics.seconds.WithLabelValues(rt.method, rt.path).Observe(elapsed.Seconds())

	level := slog.LevelDebug
	if status == http.StatusInternalServerError && r.Context().Err() == nil {
		level = slog.LevelError
	} else if r.audited || status == http.StatusUnauthorized || status == http.StatusForbidden {
		level = slog.LevelInfo
	}
	from, _, _ := net.SplitHostPort(r.RemoteAddr)
	e := state.AuditEntry{At: time.Now().UTC(), Request: r.id, Key: r.key.ID, KeyName: r.key.Name, Method: r.Method, Path: loggedPath(r.Request), Status: status}
	if failure == nil {
		e.Made = strings.Join(*r.results, " ")
	}
	if a.Logger.Enabled(context.Background(), level) {
		attrs := append(make([]slog.Attr, 0, 9), slog.String("request", r.id), slog.String("method", e.Method), slog.String("path", e.Path),
			slog.Int("status", status), slog.Duration("elapsed", elapsed), slog.String("team", r.team), slog.String("key", e.Key), slog.String("from", from))
		if failure != nil {
			attrs = append(attrs, slog.String("error", apiKeyPattern.ReplaceAllLiteralString(failure.Error(), "e2b_...")))
		} else if e.Made != "" {
			attrs = append(attrs, slog.String("made", e.Made))
		}
		a.Logger.LogAttrs(context.Background(), level, "request", attrs...)
	}
	if r.audited {
		countActivity(rt, r, elapsed, failure)
		// Refusals are routine too, or any key could push its team's real changes out of the log.
		r.leader.Teams.Audit(r.team, failure != nil || strings.Contains(rt.path, "/sandboxes"), e)
	}
}
