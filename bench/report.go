package bench

import (
	"cmp"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"time"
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
