package bench

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
)

// DensityName is the name of the benchmark that takes DensitySizes.
const DensityName = "density"

// DensitySizes say how many sandboxes run, and how long they are left alone before they are measured.
type DensitySizes struct {
	Sandboxes int
	Idle      time.Duration
}

// DefaultDensitySizes are those that the targets are for.
var DefaultDensitySizes = DensitySizes{Sandboxes: 40, Idle: 120 * time.Second}

const (
	densityMemoryMiB = 1024
	densityParallel  = 4
	readingInterval  = 100 * time.Millisecond
	// densityLifetime allows for a slow machine.
	densityLifetime = 6 * lifetimeSeconds

	// readImage reads that many MiB of the image's files, always the same, and prints a checksum of
	// the start of each read. Under emulation a checksum of every byte would take longer than the reading.
	readImage = `python3 -S -c '
import os, stat, sys, zlib
left, crc, seen = %d << 20, 0, set()
for top in "/usr/bin", "/usr/sbin", "/usr/lib/x86_64-linux-gnu", "/usr":
    for directory, below, names in os.walk(top):
        below.sort()
        for name in sorted(names):
            info = os.lstat(path := directory + "/" + name)
            if stat.S_ISREG(info.st_mode) and info.st_mode & stat.S_IROTH and info.st_ino not in seen:
                seen.add(info.st_ino)
                with open(path, "rb", 0) as f:
                    while data := f.read(min(left, 1 << 17)):
                        left, crc = left - len(data), zlib.crc32(data[:512], crc)
            if not left:
                print(crc)
                sys.exit()
sys.exit("the image is too small")'`
	useAndKeep = `python3 -S -c 'used = b"x" * (%d << 20)' && head -c %dM /dev/urandom > /dev/shm/kept && ` + checkKept
	checkKept  = `cksum < /dev/shm/kept`
)

// idleSandbox is a sandbox, and the checksums of what it has read and what it keeps.
type idleSandbox struct {
	client.Sandbox
	read, kept string
}

// densityBench measures the memory of idle sandboxes.
type densityBench struct{ *run }

func measureDensity(ctx context.Context, r *run) error {
	b := densityBench{r}
	if r.Density.Sandboxes < 1 || r.Density.Sandboxes > 1000 || r.Density.Idle < 0 || r.Density.Idle > time.Hour {
		return errors.New("--sandboxes must be from 1 to 1000, and --idle from 0 to 1h")
	}
	if r.Small {
		r.Density = DensitySizes{Sandboxes: min(r.Density.Sandboxes, 2), Idle: min(r.Density.Idle, 5*time.Second)}
	}
	r.report.addFigure("sandboxes", float64(r.Density.Sandboxes))
	r.report.addFigure("idle_seconds", r.Density.Idle.Seconds())
	r.say("building a template of %d MiB", densityMemoryMiB)
	template, _, err := r.build(ctx, client.TemplateSpec{Name: DensityName, CPUCount: 1, MemoryMB: densityMemoryMiB})
	if err != nil {
		return fmt.Errorf("build the template: %w", err)
	}
	r.report.Environment.GuestCPUCount, r.report.Environment.GuestMemoryMB = 1, densityMemoryMiB
	sandboxes := make([]idleSandbox, r.Density.Sandboxes)
	read := fmt.Sprintf(readImage, r.size(20, 100))
	stopWatching := watchPeak(readingInterval, func() float64 {
		use, _ := r.cgroup.read() // measureIdle reports a failure
		return use.total
	})
	defer stopWatching()

	err = b.forEach(ctx, "loaded", sandboxes, func(ctx context.Context, t *idleSandbox, keep record) (err error) {
		t.Sandbox, err = r.api.CreateSandbox(ctx, client.CreateSandboxRequest{Template: template.ID, TimeoutSeconds: densityLifetime})
		if err != nil {
			return err
		}
		began := time.Now()
		if err := b.expect(ctx, t, read, &t.read); err != nil {
			return err
		}
		keep("read", time.Since(began))
		return b.expect(ctx, t, fmt.Sprintf(useAndKeep, r.size(30, 300), r.size(2, 20)), &t.kept)
	})
	if err == nil {
		err = b.measureIdle(ctx, "")
	}
	if err != nil {
		return err
	}
	r.report.addFigure("peak_mib", stopWatching())

	if err := b.forEach(ctx, "read again", sandboxes, func(ctx context.Context, t *idleSandbox, keep record) error {
		began := time.Now()
		err := b.expect(ctx, t, read, &t.read)
		keep("reread", time.Since(began))
		return err
	}); err != nil {
		return err
	}
	r.report.addMedian("reread_ms", "reread")

	if err := b.forEach(ctx, "paused and resumed", sandboxes, func(ctx context.Context, t *idleSandbox, _ record) (err error) {
		// This pause waits for the store, so that no upload is running when the memory is measured.
		if _, err := r.api.Pause(ctx, t.ID, client.PauseRequest{}); err != nil {
			return err
		}
		if t.Sandbox, err = r.api.Resume(ctx, t.ID, client.ResumeRequest{TimeoutSeconds: densityLifetime}); err != nil {
			return err
		}
		return b.expect(ctx, t, checkKept, &t.kept)
	}); err != nil {
		return err
	}
	return b.measureIdle(ctx, "_after_resume")
}

// forEach works on densityParallel sandboxes at a time.
func (b densityBench) forEach(ctx context.Context, done string, sandboxes []idleSandbox, work func(context.Context, *idleSandbox, record) error) error {
	var mu sync.Mutex
	keep := func(series string, elapsed time.Duration) {
		mu.Lock()
		defer mu.Unlock()
		b.report.addTime(series, elapsed)
	}
	finished := 0
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(densityParallel)
	for i := range sandboxes {
		g.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, stepTimeout)
			defer cancel()
			if err := work(ctx, &sandboxes[i], keep); err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			finished++
			b.say("%s %d/%d", done, finished, len(sandboxes))
			return nil
		})
	}
	return g.Wait()
}

// expect runs a script. The first time it stores the output in want, and later compares with that.
func (b densityBench) expect(ctx context.Context, t *idleSandbox, script string, want *string) error {
	got, err := b.output(ctx, t.Sandbox, script)
	if err == nil && *want != "" && got != *want {
		return fmt.Errorf("%.40q printed %q in sandbox %s, and earlier %q", script, got, t.ID, *want)
	}
	*want = got
	return err
}

// measureIdle leaves the sandboxes alone, and then reports the memory under keys with the suffix.
func (b densityBench) measureIdle(ctx context.Context, suffix string) error {
	for end := time.Now().Add(b.Density.Idle); time.Until(end) > 0; {
		use, err := b.cgroup.read()
		if err != nil {
			return err
		}
		b.say("%.0f MiB in use, %.0f of them page cache, with %s of idling to go", use.total, use.pageCache, time.Until(end).Round(time.Second))
		if !await.Sleep(ctx, min(time.Until(end), 15*time.Second)) {
			return context.Cause(ctx)
		}
	}
	n := b.Density.Sandboxes
	keys := []string{"overcommit", "mib_per_sandbox", "anonymous_mib", "page_cache_mib"}
	for range b.Samples {
		use, err := b.cgroup.read()
		if err != nil {
			return err
		} else if use.swap > 0 {
			return errors.New("some of the memory is in swap; turn it off for this benchmark")
		}
		b.report.add(keys[0]+suffix, "times", float64(n)*densityMemoryMiB/use.total)
		for i, mib := range []float64{use.total / float64(n), use.anonymous, use.pageCache} {
			b.report.add(keys[i+1]+suffix, unitMiB, mib)
		}
		if !await.Sleep(ctx, readingInterval) {
			return context.Cause(ctx)
		}
	}
	for _, key := range keys {
		b.report.addMedian(key+suffix, key+suffix)
	}
	hosts, err := b.api.Hosts(ctx)
	if err == nil && hosts[0].Sandboxes != n {
		err = fmt.Errorf("only %d of %d sandboxes run; the machine may have too little memory", hosts[0].Sandboxes, n)
	}
	return err
}
