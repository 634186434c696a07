package monitor

import (
	"bytes"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// maxLoggedBytes bounds what a log line takes from a header or an error.
const maxLoggedBytes = 512

// PhaseBuckets are LatencyBuckets for the phases of a trace, many of which take under a millisecond.
var PhaseBuckets = append([]float64{.0001, .00025, .0005}, LatencyBuckets...)

// Calls counts, times and logs the calls that a host serves. One that a user's request has caused
// is logged with that request's ID, and any other only at the debug level.
func Calls(mux *http.ServeMux, metrics prometheus.Registerer, logger *slog.Logger) http.Handler {
	with := promauto.With(metrics)
	calls := with.NewCounterVec(prometheus.CounterOpts{
		Name: "warren_host_calls_total", Help: "Calls of the control plane that this host has answered.",
	}, []string{"method", "outcome"})
	seconds := with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "warren_host_call_duration_seconds", Help: "Time to answer a call of the control plane.", Buckets: LatencyBuckets,
	}, []string{"method"})
	phases := with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "warren_host_phase_duration_seconds", Help: "Time in each phase of a call that succeeded.", Buckets: PhaseBuckets,
	}, []string{"method", "phase"})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		began, reply := time.Now(), &replyWatcher{ResponseWriter: w}
		mux.ServeHTTP(reply, r)
		elapsed, method, outcome, level := time.Since(began), "unknown", "ok", slog.LevelDebug
		if r.Pattern != "" { // the mux has set it
			method = r.Pattern[strings.Index(r.Pattern, "/"):]
		}
		attrs := []any{"method", method, "elapsed", elapsed}
		if id := r.Header.Get(rpc.HeaderRequestID); id != "" {
			level, attrs = slog.LevelInfo, append(attrs, "request", id[:min(len(id), maxLoggedBytes)])
		}
		if reply.failed {
			outcome, attrs = "error", append(attrs, "error", string(bytes.TrimSpace(reply.failure)))
		}
		calls.WithLabelValues(method, outcome).Inc()
		seconds.WithLabelValues(method).Observe(elapsed.Seconds())
		for _, p := range trace.Read(w.Header()) {
			phases.WithLabelValues(method, p.Name).Observe(p.Elapsed.Seconds())
		}
		logger.Log(r.Context(), level, "call", attrs...)
	})
}

// replyWatcher keeps the beginning of a failure.
type replyWatcher struct {
	http.ResponseWriter
	failed  bool
	failure []byte
}

func (w *replyWatcher) WriteHeader(status int) {
	w.failed = status >= http.StatusBadRequest
	w.ResponseWriter.WriteHeader(status)
}

func (w *replyWatcher) Write(p []byte) (int, error) {
	if w.failed {
		w.failure = append(w.failure, p[:min(len(p), maxLoggedBytes-len(w.failure))]...)
	}
	return w.ResponseWriter.Write(p)
}

// Unwrap is for http.ResponseController.
func (w *replyWatcher) Unwrap() http.ResponseWriter { return w.ResponseWriter }
