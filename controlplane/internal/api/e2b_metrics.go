package api

import (
	"cmp"
	"context"
	"errors"
	"math"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	observeTimeout     = 30 * time.Second
	maxMetricSandboxes = 100
)

type e2bMetric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	MemCache      int64     `json:"memCache"`
	DiskUsed      int64     `json:"diskUsed"`
	DiskTotal     int64     `json:"diskTotal"`
}

func e2bMetricOf(sb state.Sandbox, s hostrpc.Sample) e2bMetric {
	return e2bMetric{
		Timestamp: s.At.Truncate(time.Second), TimestampUnix: s.At.Unix(),
		CPUCount: sb.Machine.CPUs, CPUUsedPct: math.Round(100*s.CPUUsedPercent) / 100,
		MemUsed: s.MemoryUsedBytes, MemTotal: s.MemoryTotalBytes, MemCache: s.MemoryCacheBytes,
		DiskUsed: s.DiskUsedBytes, DiskTotal: s.DiskTotalBytes,
	}
}

// observe asks the host about a sandbox's VM. It never wakes a sandbox: one without a VM has no items.
func observe[Item any](ctx context.Context, a *api, sb state.Sandbox, m rpc.Method[hostrpc.VM, []Item]) ([]Item, error) {
	if !sb.HasVM() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, observeTimeout)
	defer cancel()
	items, err := fleet.Repeat(ctx, a.Fleet, sb.Host, m, sb.VM())
	if err != nil && !errors.Is(err, rpc.NotFound) {
		return nil, rpc.Errorf(rpc.Unavailable, "ask host %s about sandbox %q: %v", sb.Host, sb.ID, err)
	}
	return items, nil
}

// number reads a parameter of the query that cannot be negative.
func (r request) number(name string, absent int64) (int64, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return absent, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 {
		return 0, invalidf("%s is %.100q, and must be a whole number from 0", name, text)
	}
	return n, nil
}

func (a e2bAPI) e2bMetrics(r request) (reply, error) {
	start, badStart := r.number("start", 0)
	end, badEnd := r.number("end", math.MaxInt64)
	sb, err := a.Store.View().Sandbox(r.team, r.param("id"))
	if err = cmp.Or(badStart, badEnd, err); err != nil {
		return reply{}, err
	}
	if start > end {
		return reply{}, invalidf("start is after end")
	}
	samples, err := observe(r.Context(), a.api, sb, hostrpc.Metrics)
	metrics := []e2bMetric{}
	for _, s := range samples {
		// A sandbox that was warm has samples from before it was created.
		if at := s.At.Unix(); at >= max(start, sb.CreatedAt.Unix()) && at <= end {
			metrics = append(metrics, e2bMetricOf(sb, s))
		}
	}
	return ok(metrics), err
}

// e2bLatestMetrics leaves out sandboxes that do not run or do not answer.
func (a e2bAPI) e2bLatestMetrics(r request) (reply, error) {
	ids := strings.FieldsFunc(strings.Join(r.URL.Query()["sandbox_ids"], ","), func(c rune) bool { return c == ',' })
	if err := checkRange("the number of sandbox_ids", len(ids), 1, maxMetricSandboxes); err != nil {
		return reply{}, err
	}
	latest := map[string]e2bMetric{}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for _, id := range ids {
		if sb, err := a.Store.View().Sandbox(r.team, id); err == nil {
			wg.Go(func() {
				if samples, _ := observe(r.Context(), a.api, sb, hostrpc.Metrics); len(samples) > 0 {
					mu.Lock()
					defer mu.Unlock()
					latest[id] = e2bMetricOf(sb, samples[len(samples)-1])
				}
			})
		}
	}
	wg.Wait()
	return ok(map[string]any{"sandboxes": latest}), nil
}
