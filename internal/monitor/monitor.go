// Package monitor gives Warren's daemons their listener for metrics and probes, and their logger.
package monitor

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/internal/version"
)

const (
	requestTimeout = 30 * time.Second
	maxScrapes     = 8
)

// LatencyBuckets are the bounds of every histogram of seconds.
var LatencyBuckets = []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10, 60}

// NewRegistry returns a registry with the metrics of the process.
func NewRegistry() *prometheus.Registry {
	r := prometheus.NewRegistry()
	r.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	promauto.With(r).NewGauge(prometheus.GaugeOpts{
		Name: "warren_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version.String()},
	}).Set(1)
	return r
}

// Emit gives one sample to a scrape. Labels are pairs of a name and a value. A name that ends in
// "_total" is a counter's, and any other a gauge's.
type Emit func(name, help string, value float64, labels ...string)

// Samples is a collector of values that are read at the time of the scrape.
type Samples func(Emit)

// Describe sends nothing, because the set of metrics can differ from one scrape to the next.
func (Samples) Describe(chan<- *prometheus.Desc) {}

// Collect calls the function.
func (s Samples) Collect(to chan<- prometheus.Metric) {
	s(func(name, help string, value float64, labels ...string) {
		fixed, kind := prometheus.Labels{}, prometheus.GaugeValue
		for i := 0; i+1 < len(labels); i += 2 {
			fixed[labels[i]] = labels[i+1]
		}
		if strings.HasSuffix(name, "_total") {
			kind = prometheus.CounterValue
		}
		to <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, fixed), kind, value)
	})
}

// Bool is a gauge's value for b.
func Bool(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// Listen serves /metrics, /livez and /readyz on the address until stop is called, and returns the
// address that it got. ready says why the daemon should get no work. An empty address serves nothing.
func Listen(address string, metrics prometheus.Gatherer, ready func(context.Context) error) (bound string, stop func(), err error) {
	if address == "" {
		return "", func() {}, nil
	}
	l, err := new(net.ListenConfig).Listen(context.Background(), "tcp", address)
	if err != nil {
		return "", nil, fmt.Errorf("listen for metrics: %w", err)
	}
	probe := func(check func(context.Context) error) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if err := check(r.Context()); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
				return
			}
			_, _ = fmt.Fprintln(w, "ok") // fails only if the caller has gone
		}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	mux.Handle("GET /livez", probe(func(context.Context) error { return nil }))
	mux.Handle("GET /readyz", probe(ready))
	server := &http.Server{Handler: mux, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout}
	var wg sync.WaitGroup
	wg.Go(func() { _ = server.Serve(l) }) // a failure shows as a probe that gets no answer
	return l.Addr().String(), func() { _ = server.Close(); wg.Wait() }, nil
}

// LogFlags adds --log-format and --log-level, and returns what makes the logger once they are parsed.
func LogFlags(flags *pflag.FlagSet) func(io.Writer) (*slog.Logger, error) {
	format := flags.String("log-format", "text", "text or json")
	levelName := flags.String("log-level", "info", "debug, info, warn or error")
	return func(w io.Writer) (*slog.Logger, error) {
		var level slog.Level
		if level.UnmarshalText([]byte(*levelName)) != nil {
			return nil, fmt.Errorf("--log-level is %q, and must be debug, info, warn or error", *levelName)
		}
		switch options := (&slog.HandlerOptions{Level: level}); *format {
		case "text":
			return slog.New(slog.NewTextHandler(w, options)), nil
		case "json":
			return slog.New(slog.NewJSONHandler(w, options)), nil
		}
		return nil, fmt.Errorf("--log-format is %q, and must be text or json", *format)
	}
}
