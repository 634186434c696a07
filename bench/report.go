package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/trace"
)

const (
	unitMilliseconds = "ms"
	unitMiB          = "MiB"
)

// Report is the outcome of a benchmark.
type Report struct {
	Benchmark   string
	Samples     int
	Small       bool
	Figures     []Figure
	Series      []*Series
	Environment Environment
	// Sizes, if set, says how large the run was.
	Sizes any
}

// Figure is a difference or a ratio, with its 95% confidence interval.
type Figure struct {
	Key              string
	Value, Low, High float64
}

// Series holds the samples of one quantity, in the order in which they were taken.
type Series struct {
	Name   string
	Unit   string
	Values []float64
	// Phases divide its samples, if they were traced.
	Phases []*Series
}

// Summary describes a Series.
type Summary struct {
	Unit    string    `json:"unit"`
	P50     float64   `json:"p50"`
	P99     float64   `json:"p99"`
	Mean    float64   `json:"mean"`
	Samples int       `json:"samples"`
	Values  []float64 `json:"values"`
	Phases  []Phase   `json:"phases,omitempty"`
}

// Phase is a part of a series' time. A sample that lacks the phase counts as zero.
type Phase struct {
	Name string  `json:"name"`
	P50  float64 `json:"p50"`
	Mean float64 `json:"mean"`
}

// Summary rounds to three decimals.
func (s *Series) Summary() Summary {
	values := make([]float64, len(s.Values))
	for i, v := range s.Values {
		values[i] = round(v)
	}
	var phases []Phase
	for _, p := range s.Phases {
		padded := append(make([]float64, max(0, len(values)-len(p.Values))), p.Values...)
		phases = append(phases, Phase{p.Name, round(median(padded)), round(mean(padded))})
	}
	return Summary{s.Unit, round(median(s.Values)), round(quantile(s.Values, 0.99)), round(mean(s.Values)), len(values), values, phases}
}

func round(v float64) float64 { return math.Round(v*1000) / 1000 }

func (r *Report) series(name string) *Series { return findOrAdd(&r.Series, name) }

func findOrAdd(all *[]*Series, name string) *Series {
	i := slices.IndexFunc(*all, func(s *Series) bool { return s.Name == name })
	if i < 0 {
		i, *all = len(*all), append(*all, &Series{Name: name})
	}
	return (*all)[i]
}

// addTime adds a sample to a series or, if the name is "series/phase", to one of its phases.
func (r *Report) addTime(name string, elapsed time.Duration) {
	series, phase, isPhase := strings.Cut(name, phaseSeparator)
	if !isPhase {
		r.add(series, unitMilliseconds, milliseconds(elapsed))
		return
	}
	p := findOrAdd(&r.series(series).Phases, phase)
	p.Values = append(p.Values, milliseconds(elapsed))
}

func (r *Report) add(name, unit string, value float64) {
	s := r.series(name)
	s.Unit, s.Values = unit, append(s.Values, value)
}

// compare adds the figure that stat gives for two series.
func (r *Report) compare(key string, stat statistic, series, baseline string) {
	a, b := r.series(series).Values, r.series(baseline).Values
	low, high := interval(stat, a, b)
	r.Figures = append(r.Figures, Figure{key, round(stat(a, b)), round(low), round(high)})
}

// addMedian adds the median of a series as a figure.
func (r *Report) addMedian(key, series string) {
	r.compare(key, func(values, _ []float64) float64 { return median(values) }, series, series)
}

// addHighest adds the highest value of a series as a figure.
func (r *Report) addHighest(key, series string) {
	r.compare(key, func(values, _ []float64) float64 { return slices.Max(values) }, series, series)
}

// addFigure adds a figure that was measured once, so it has no interval around it.
func (r *Report) addFigure(key string, value float64) {
	r.Figures = append(r.Figures, Figure{Key: key, Value: round(value), Low: round(value), High: round(value)})
}

// leadWithWorst repeats the highest figure so far under the key, before the others.
func (r *Report) leadWithWorst(key string) {
	worst := slices.MaxFunc(r.Figures, func(a, b Figure) int { return cmp.Compare(a.Value, b.Value) })
	worst.Key = key
	r.Figures = slices.Insert(r.Figures, 0, worst)
}

// MarshalJSON gives one object, in which each figure's key and "<key>_ci95" are at the top level.
func (r *Report) MarshalJSON() ([]byte, error) {
	series := map[string]Summary{}
	for _, s := range r.Series {
		series[s.Name] = s.Summary()
	}
	object := map[string]any{"benchmark": r.Benchmark, "samples": r.Samples, "series": series, "environment": r.Environment}
	if r.Small {
		object["small"] = true
	}
	if r.Sizes != nil {
		object["sizes"] = r.Sizes
	}
	for _, f := range r.Figures {
		object[f.Key], object[f.Key+"_ci95"] = f.Value, [2]float64{f.Low, f.High}
	}
	return json.Marshal(object)
}

// phaseSeparator stands between a series and one of its phases in the name that a record takes.
const phaseSeparator = "/"

// connect gives the run a client of its cluster that adds the server's phases to a call's trace.
func (r *run) connect() (err error) {
	r.api, err = client.New(client.Config{
		Endpoint: r.cluster.Access.Endpoints, APIKey: r.cluster.Access.APIKey,
		HTTPClient: &http.Client{Transport: tracing{r.cluster.HTTP.Transport}},
	})
	return err
}

type tracing struct{ next http.RoundTripper }

func (t tracing) RoundTrip(r *http.Request) (*http.Response, error) {
	res, err := t.next.RoundTrip(r)
	if err == nil {
		trace.Merge(r.Context(), res.Header)
		trace.Mark(r.Context(), "api_call")
	}
	return res, err
}

// traced records a sample and the phases of ctx's trace. The time outside those phases, such as that
// of a command in the guest, is recorded as the phase "rest".
func (keep record) traced(ctx context.Context, series string, elapsed time.Duration) {
	keep(series, elapsed)
	_, phases := trace.Result(ctx)
	for _, p := range phases {
		keep(series+phaseSeparator+p.Name, p.Elapsed)
		elapsed -= p.Elapsed
	}
	keep(series+phaseSeparator+"rest", max(0, elapsed))
}

// resamples is the size of a bootstrap.
const resamples = 10_000

// quantile interpolates between the two nearest values.
func quantile(values []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	whole, fraction := math.Modf(q * float64(len(sorted)-1))
	low := sorted[int(whole)]
	if fraction == 0 {
		return low
	}
	return low + fraction*(sorted[int(whole)+1]-low)
}

func median(values []float64) float64 { return quantile(values, 0.5) }

func mean(values []float64) float64 {
	var sum float64
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

// statistic compares a series with its baseline.
type statistic func(values, baseline []float64) float64

func medianDifference(values, baseline []float64) float64 { return median(values) - median(baseline) }
func medianRatio(values, baseline []float64) float64      { return median(values) / median(baseline) }
func meanRatio(values, baseline []float64) float64        { return mean(values) / mean(baseline) }

// interval returns the statistic's 95% confidence interval, by the percentile bootstrap. The same
// samples always give the same interval.
func interval(stat statistic, values, baseline []float64) (low, high float64) {
	random := rand.New(rand.NewPCG(1, 2))
	resample := func(from []float64) []float64 {
		to := make([]float64, len(from))
		for i := range to {
			to[i] = from[random.IntN(len(from))]
		}
		return to
	}
	results := make([]float64, resamples)
	for i := range results {
		results[i] = stat(resample(values), resample(baseline))
	}
	return quantile(results, 0.025), quantile(results, 0.975)
}
