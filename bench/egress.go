package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
)

// EgressName is the benchmark of the egress proxy. It has no VM and no cluster.
const EgressName = "egress"

func measureEgress(ctx context.Context, r *run) error {
	hostd, err := dev.FindHostd()
	if err != nil {
		return err
	}
	var log tail
	cmd := childCommand(ctx, hostd, "egress-trials", r.dataDir)
	cmd.Stderr, cmd.WaitDelay = &log, time.Minute
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	err = r.compareEgress(ctx, json.NewEncoder(stdin), json.NewDecoder(stdout))
	_ = stdin.Close() // which ends it
	if exit := cmd.Wait(); exit != nil && (err == nil || errors.Is(err, io.EOF)) {
		return fmt.Errorf("%w: %s", exit, log.String())
	}
	return err
}

func (r *run) compareEgress(ctx context.Context, requests *json.Encoder, replies *json.Decoder) error {
	count, mib := r.size(10, 200), r.size(1, 128)
	r.report.Sizes = map[string]int{"requests": count, "transfer_mib": mib}
	r.report.Environment = describe(client.Host{Class: client.HostClass{Arch: runtime.GOARCH}, CPUCount: runtime.NumCPU()}, client.Template{})
	var trials []trial
	for _, way := range []floorrpc.EgressWay{floorrpc.DirectTLS, floorrpc.NamedTLS, floorrpc.OpenedTLS, floorrpc.DirectHTTP, floorrpc.NamedHTTP} {
		trials = append(trials, func(ctx context.Context, keep record) error {
			r.settle(ctx)
			var result floorrpc.EgressResult
			if err := errors.Join(requests.Encode(floorrpc.EgressTrial{Way: way, Requests: count, MiB: mib}), replies.Decode(&result)); err != nil {
				return err
			}
			keep(string(way)+"_connect", result.Connect)
			keep(string(way)+"_request", result.Request)
			keep(string(way)+"_download", result.Download)
			keep(string(way)+"_upload", result.Upload)
			return nil
		})
	}
	if err := r.alternate(ctx, "round", trials...); err != nil {
		return err
	}

	compare := func(key string, stat statistic, steps ...string) {
		for _, step := range steps {
			for _, pair := range [][2]floorrpc.EgressWay{
				{floorrpc.NamedTLS, floorrpc.DirectTLS}, {floorrpc.OpenedTLS, floorrpc.DirectTLS}, {floorrpc.NamedHTTP, floorrpc.DirectHTTP},
			} {
				series := string(pair[0]) + "_" + step
				r.report.compare(series+"_"+key, stat, series, string(pair[1])+"_"+step)
			}
		}
	}
	compare("ratio", medianRatio, "download", "upload")
	r.report.leadWithWorst("throughput_ratio")
	ratios := r.report.Figures
	r.report.Figures = nil
	compare("overhead_ms", medianDifference, "request")
	r.report.leadWithWorst("overhead_ms")
	r.report.Figures = append(r.report.Figures, ratios...)
	compare("overhead_ms", medianDifference, "connect")
	rate := func(ms, _ []float64) float64 { return float64(mib) / median(ms) * 1000 }
	for _, way := range []floorrpc.EgressWay{floorrpc.DirectTLS, floorrpc.OpenedTLS} {
		series := string(way) + "_download"
		r.report.compare(series+"_mib_per_second", rate, series, series)
	}
	return nil
}
