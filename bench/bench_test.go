package bench

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

func TestQuantilesInterpolate(t *testing.T) {
	t.Parallel()
	for q, want := range map[float64]float64{0: 10, 0.5: 25, 0.99: 39.7, 1: 40} {
		if got := quantile([]float64{40, 10, 30, 20}, q); math.Abs(got-want) > 1e-9 {
			t.Errorf("quantile %v: got %v, want %v", q, got, want)
		}
	}
}

func TestIntervalHasTheWidthThatTheoryGives(t *testing.T) {
	t.Parallel()
	const n, sigma = 100, 10
	random := rand.New(rand.NewPCG(3, 4))
	var values, baseline []float64
	for range n {
		values, baseline = append(values, 115+sigma*random.NormFloat64()), append(baseline, 100+sigma*random.NormFloat64())
	}
	low, high := interval(medianDifference, values, baseline)
	// The median of normal samples has the standard error sigma * sqrt(pi / 2n).
	want := 2 * 1.96 * math.Sqrt2 * sigma * math.Sqrt(math.Pi/(2*n))
	if width := high - low; low > 15 || high < 15 || width < 0.6*want || width > 1.5*want {
		t.Errorf("got %.2f to %.2f, want about %.2f wide around 15", low, high, want)
	}
}

func TestTrialsTakeTurnsAndTheWarmUpIsNotASample(t *testing.T) {
	t.Parallel()
	r := &run{Config: Config{Samples: 3, Progress: io.Discard}}
	var order string
	side := func(name string) trial {
		return func(_ context.Context, keep record) error {
			order += name
			keep(name, time.Duration(len(order))*time.Millisecond)
			return nil
		}
	}
	if err := r.alternate(t.Context(), "round", side("w"), side("f")); err != nil {
		t.Fatal(err)
	}
	if got := r.report.series("w").Values; order != "wffwwffw" || !slices.Equal(got, []float64{4, 5, 8}) {
		t.Errorf("got the order %s and the samples %v", order, got)
	}

	r.report.compare("overhead_ms", medianDifference, "w", "f")
	data, err := json.Marshal(&r.report)
	if err != nil {
		t.Fatal(err)
	}
	var got struct {
		Overhead float64    `json:"overhead_ms"`
		Interval [2]float64 `json:"overhead_ms_ci95"`
		Series   map[string]Summary
	}
	if err := json.Unmarshal(data, &got); err != nil {
		t.Fatal(err)
	}
	if f := got.Series["f"]; got.Overhead != -1 || got.Interval[0] >= -1 || got.Interval[1] <= -1 || f.P50 != 6 || f.Samples != 3 {
		t.Errorf("got %s", data)
	}
}

func TestAFailedTrialEndsTheRun(t *testing.T) {
	t.Parallel()
	r := &run{Config: Config{Samples: 3, Progress: io.Discard}}
	if err := r.alternate(t.Context(), "round", func(context.Context, record) error { return io.ErrClosedPipe }); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func TestLongestGapCountsSilencesThatOverlapTheCall(t *testing.T) {
	t.Parallel()
	at := func(ms int64) time.Time { return time.UnixMilli(ms) }
	beats := arrivals{times: []time.Time{at(0), at(500), at(502), at(560), at(562), at(900)}}
	if got := beats.longestGap(at(510), at(561)); got != 58*time.Millisecond {
		t.Errorf("got %v", got)
	}
}

func TestDeletionsDoNotOffsetTheStoresGrowth(t *testing.T) {
	t.Parallel()
	g := growth{dir: t.TempDir(), seen: map[string]int64{}}
	add := func(name string, mib int) {
		t.Helper()
		if err := os.WriteFile(filepath.Join(g.dir, name), make([]byte, mib<<20), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := g.added(); err != nil || got != float64(mib) {
			t.Errorf("%s: got %v, %v, want %d", name, got, err, mib)
		}
	}
	add("a", 2)
	add("b", 1)
	if err := os.Remove(filepath.Join(g.dir, "a")); err != nil {
		t.Fatal(err)
	}
	add("c", 1)
}
