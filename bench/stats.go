package bench

import (
	"math"
	"math/rand/v2"
	"slices"
)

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
