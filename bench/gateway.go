package bench

import (
	"context"
	"errors"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
)

// measureGateway uses one guest on each side for all rounds, so that its code and pages are warm.
func measureGateway(ctx context.Context, r *run) error {
	requests, mib := r.size(10, 200), r.size(1, 64)
	r.report.Sizes = map[string]int{"requests": requests, "transfer_mib": mib}
	steps := []struct {
		series  string
		traffic floorrpc.Traffic
		// The daemons' processor time is given for each unit of the step.
		units float64
		unit  string
	}{
		{"request", floorrpc.Traffic{Requests: requests}, float64(requests), "ms/request"},
		{"upload", floorrpc.Traffic{UploadMiB: mib}, float64(mib), "ms/MiB"},
		{"download", floorrpc.Traffic{DownloadMiB: mib}, float64(mib), "ms/MiB"},
	}
	vm, err := r.floor.restored(ctx, firstCommand)
	if err != nil {
		return err
	}
	direct := func(ctx context.Context, keep record) error {
		for _, step := range steps {
			r.settle(ctx)
			timing, err := floorrpc.Send.Call(ctx, r.floor.rpc, floorrpc.SendRequest{VM: vm, Traffic: step.traffic})
			if err != nil {
				return err
			}
			keep("floor_"+step.series, timing.Elapsed)
		}
		return nil
	}
	err = r.withSandbox(ctx, firstCommand, func(sb client.Sandbox) error {
		return r.alternate(ctx, "round", direct, func(ctx context.Context, keep record) error {
			if _, err := r.api.SetTimeout(ctx, sb.ID, client.TimeoutRequest{TimeoutSeconds: lifetimeSeconds}); err != nil {
				return err
			}
			for _, step := range steps {
				r.settle(ctx)
				before, err1 := r.proxyCPU()
				elapsed, err2 := step.traffic.Time(ctx, r.agent(sb))
				after, err3 := r.proxyCPU()
				if err := errors.Join(err1, err2, err3); err != nil {
					return err
				}
				if keep(step.series, elapsed); len(r.report.series(step.series).Values) > 0 { // not the warm-up
					r.report.add(step.series+"_cpu", step.unit, milliseconds(after-before)/step.units)
				}
			}
			return nil
		})
	})
	if err != nil {
		return err
	}

	rate := func(ms, _ []float64) float64 { return float64(mib) / median(ms) * 1000 }
	r.report.compare("overhead_ms", medianDifference, "request", "floor_request")
	r.report.addMedian("request_cpu_ms", "request_cpu")
	for _, way := range []string{"upload", "download"} {
		r.report.compare(way+"_ratio", medianRatio, way, "floor_"+way)
		r.report.compare(way+"_mib_per_second", rate, way, way)
		r.report.compare("floor_"+way+"_mib_per_second", rate, "floor_"+way, "floor_"+way)
		r.report.addMedian(way+"_cpu_ms_per_mib", way+"_cpu")
	}
	return nil
}

// proxyCPU returns the processor time that the two daemons on a request's way have used.
func (r *run) proxyCPU() (time.Duration, error) {
	pids := r.cluster.PIDs()
	server, err1 := cpuTime(pids["server"])
	hostd, err2 := cpuTime(pids["hostd"])
	return server + hostd, errors.Join(err1, err2)
}
