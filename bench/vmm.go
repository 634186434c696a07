package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"runtime"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/machine/assetdir"
)

// VMMName is the benchmark that runs Firecracker with a tiny guest, and no cluster.
const VMMName = "vmm"

const pagesPerMiB = 256

// tinyGuests is the process that runs the trials, on both sides.
type tinyGuests struct {
	requests *json.Encoder
	replies  *json.Decoder
}

// checkVMM says why the benchmark cannot run with these flags on this machine.
func checkVMM(flags map[string]string) error {
	if flags["vmm"] == "qemu" {
		return errors.New("it measures Firecracker, and --vmm is qemu")
	}
	if _, err := os.Stat("/dev/kvm"); err != nil {
		return fmt.Errorf("it needs KVM or PVM: %w", err)
	}
	if _, _, err := assetdir.FindFirecracker(cmp.Or(flags["assets-dir"], assetdir.Default)); err != nil {
		return fmt.Errorf("%w; run `warren setup --vmm firecracker`", err)
	}
	return nil
}

func measureVMM(ctx context.Context, r *run) (err error) {
	hostd, err := dev.FindHostd()
	if err != nil {
		return err
	}
	if err := checkVMM(r.HostFlags); err != nil {
		return err
	}
	flags := maps.Clone(r.HostFlags)
	delete(flags, "vmm")
	delete(flags, "kernel") // it has a guest of its own
	var log tail
	cmd := childCommand(ctx, hostd, append([]string{"tiny-guests", "--data-dir", r.dataDir}, dev.FlagArgs(flags)...)...)
	cmd.Stderr, cmd.WaitDelay = &log, time.Minute
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	err = r.compareTinyGuests(ctx, tinyGuests{json.NewEncoder(stdin), json.NewDecoder(stdout)})
	_ = stdin.Close() // which ends it
	if exit := cmd.Wait(); exit != nil && (err == nil || errors.Is(err, io.EOF)) {
		return fmt.Errorf("%w: %s", exit, log.String())
	}
	return err
}

func (r *run) compareTinyGuests(ctx context.Context, guests tinyGuests) error {
	var host floorrpc.TinyHost
	if err := guests.replies.Decode(&host); err != nil {
		return err
	}
	if host.SlowCaptures != "" {
		r.say("%s", host.SlowCaptures)
	}
	changed, large := r.size(2, 64)*pagesPerMiB, r.size(8, 1024)*pagesPerMiB
	cases := []struct {
		prefix string
		floorrpc.TinyCase
	}{
		{"", floorrpc.TinyCase{GuestMiB: r.size(32, 512), Runs: changed / 2, RunPages: 2, GapPages: 6}},
		{"one_run_", floorrpc.TinyCase{GuestMiB: r.size(32, 512), Runs: 1, RunPages: changed}},
		{"large_", floorrpc.TinyCase{GuestMiB: r.size(32, 2048), Runs: 1, RunPages: large}},
	}
	r.report.Environment = describe(client.Host{Class: client.HostClass(host.Class), CPUCount: runtime.NumCPU(), MemoryMB: host.MemoryMiB}, client.Template{})
	if host.PVM {
		r.report.Environment.Accelerator = "pvm"
	}
	r.report.Environment.GuestCPUCount, r.report.Environment.GuestMemoryMB = 1, cases[0].GuestMiB
	for i, c := range cases {
		if i == len(cases)-1 { // whose samples take ten times as long
			r.Samples = (r.Samples + 1) / 2
		}
		side := func(series string, floor bool) trial {
			return func(_ context.Context, keep record) error {
				return r.tinyTrial(guests, floorrpc.TinyTrial{TinyCase: c.TinyCase, Floor: floor}, series, keep)
			}
		}
		if err := r.alternate(ctx, c.prefix+"round", side(c.prefix, false), side("floor_"+c.prefix, true)); err != nil {
			return err
		}
	}

	compare := func(key string, stat statistic, series string) {
		r.report.compare(key, stat, series, "floor_"+series)
	}
	for _, c := range cases {
		compare(c.prefix+"pause_ratio", medianRatio, c.prefix+"pause")
	}
	r.report.leadWithWorst("worst_pause_ratio")
	for _, series := range []string{"checkpoint", "resume", "start", "unprepared_resume"} {
		compare(series+"_ratio", medianRatio, series)
	}
	compare("repeat_overhead_ms", medianDifference, "large_repeat")
	for _, series := range []string{"pause", "one_run_pause", "large_pause", "checkpoint", "resume", "start", "unprepared_resume", "large_repeat"} {
		for _, series := range []string{series, "floor_" + series} {
			r.report.addMedian(series+"_ms", series)
		}
	}
	return nil
}

func (r *run) tinyTrial(guests tinyGuests, t floorrpc.TinyTrial, prefix string, keep record) error {
	var result floorrpc.TinyResult
	if err := errors.Join(guests.requests.Encode(t), guests.replies.Decode(&result)); err != nil {
		return err
	}
	r.report.Environment.BusyStarts += result.BusyStarts
	for _, step := range result.Steps {
		keep(prefix+step.Name, step.Elapsed)
		for _, p := range step.Phases {
			keep(prefix+step.Name+phaseSeparator+p.Name, p.Elapsed)
		}
	}
	return nil
}
