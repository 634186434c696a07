package bench

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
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
	// samples. One of every byte would take an emulator longer than the reading.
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

// tenant is a sandbox, and the checksums of what it has read and what it keeps.
type tenant struct {
	client.Sandbox
	read, kept string
}

func measureDensity(ctx context.Context, r *run) error {
	if r.Density.Sandboxes < 1 || r.Density.Sandboxes > 1000 || r.Density.Idle < 0 || r.Density.Idle > time.Hour {
		return errors.New("--sandboxes must be from 1 to 1000, and --idle from 0 to 1h")
	}
	if r.Small {
		r.Density = DensitySizes{Sandboxes: min(r.Density.Sandboxes, 2), Idle: min(r.Density.Idle, 5*time.Second)}
	}
	r.report.state("sandboxes", float64(r.Density.Sandboxes))
	r.report.state("idle_seconds", r.Density.Idle.Seconds())
	r.say("building a template of %d MiB", densityMemoryMiB)
	template, _, err := r.build(ctx, client.TemplateSpec{Name: DensityName, CPUCount: 1, MemoryMB: densityMemoryMiB})
	if err != nil {
		return fmt.Errorf("build the template: %w", err)
	}
	r.report.Environment.GuestCPUCount, r.report.Environment.GuestMemoryMB = 1, densityMemoryMiB
	tenants := make([]tenant, r.Density.Sandboxes)
	read := fmt.Sprintf(readImage, r.size(20, 100))
	stopWatching := r.enclosure.watchPeak()
	defer stopWatching()

	err = r.eachTenant(ctx, "loaded", tenants, func(ctx context.Context, t *tenant, keep record) (err error) {
		t.Sandbox, err = r.api.CreateSandbox(ctx, client.CreateSandboxRequest{Template: template.ID, TimeoutSeconds: densityLifetime})
		if err != nil {
			return err
		}
		began := time.Now()
		if err := r.expect(ctx, t, read, &t.read); err != nil {
			return err
		}
		keep("read", time.Since(began))
		return r.expect(ctx, t, fmt.Sprintf(useAndKeep, r.size(30, 300), r.size(2, 20)), &t.kept)
	})
	if err == nil {
		err = r.measureIdle(ctx, "")
	}
	if err != nil {
		return err
	}
	r.report.state("peak_mib", stopWatching())

	if err := r.eachTenant(ctx, "read again", tenants, func(ctx context.Context, t *tenant, keep record) error {
		began := time.Now()
		err := r.expect(ctx, t, read, &t.read)
		keep("reread", time.Since(began))
		return err
	}); err != nil {
		return err
	}
	r.report.compare("reread_ms", medianAlone, "reread", "reread")

	if err := r.eachTenant(ctx, "paused and resumed", tenants, func(ctx context.Context, t *tenant, _ record) (err error) {
		// Or an upload could still be running at the measurement.
		if _, err := r.api.Pause(ctx, t.ID, client.PauseRequest{}); err != nil {
			return err
		}
		if t.Sandbox, err = r.api.Resume(ctx, t.ID, client.ResumeRequest{TimeoutSeconds: densityLifetime}); err != nil {
			return err
		}
		return r.expect(ctx, t, checkKept, &t.kept)
	}); err != nil {
		return err
	}
	return r.measureIdle(ctx, "_after_resume")
}

// eachTenant works on densityParallel sandboxes at a time.
func (r *run) eachTenant(ctx context.Context, done string, tenants []tenant, work func(context.Context, *tenant, record) error) error {
	var mu sync.Mutex
	keep := func(series string, elapsed time.Duration) {
		mu.Lock()
		defer mu.Unlock()
		r.report.addTime(series, elapsed)
	}
	finished := 0
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(densityParallel)
	for i := range tenants {
		g.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, stepTimeout)
			defer cancel()
			if err := work(ctx, &tenants[i], keep); err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			finished++
			r.say("%s %d/%d", done, finished, len(tenants))
			return nil
		})
	}
	return g.Wait()
}

// expect runs a script. The first time it notes the output in want, and later compares with that.
func (r *run) expect(ctx context.Context, t *tenant, script string, want *string) error {
	var stdout strings.Builder
	var stderr tail
	switch exit, err := r.agent(t.Sandbox).Run(ctx, envd.Shell(script), &stdout, &stderr); {
	case err != nil:
		return fmt.Errorf("run %.40q: %w", script, err)
	case exit.Code != 0:
		return fmt.Errorf("run %.40q: %s: %s", script, exit.Status, stderr.String())
	case *want != "" && stdout.String() != *want:
		return fmt.Errorf("%.40q printed %q in sandbox %s, and earlier %q", script, stdout.String(), t.ID, *want)
	}
	*want = stdout.String()
	return nil
}

// measureIdle leaves the sandboxes alone, and then reports the memory under keys with the suffix.
func (r *run) measureIdle(ctx context.Context, suffix string) error {
	for end := time.Now().Add(r.Density.Idle); time.Until(end) > 0; {
		use, err := r.enclosure.read()
		if err != nil {
			return err
		}
		r.say("%.0f MiB in use, %.0f of them page cache, with %s of idling to go", use.total, use.pageCache, time.Until(end).Round(time.Second))
		if !await.Sleep(ctx, min(time.Until(end), 15*time.Second)) {
			return context.Cause(ctx)
		}
	}
	n := r.Density.Sandboxes
	keys := []string{"overcommit", "mib_per_sandbox", "anonymous_mib", "page_cache_mib"}
	for range r.Samples {
		use, err := r.enclosure.read()
		if err != nil {
			return err
		} else if use.swap > 0 {
			return errors.New("some of the memory is in swap; turn it off for this benchmark")
		}
		r.report.add(keys[0]+suffix, "times", float64(n)*densityMemoryMiB/use.total)
		for i, mib := range []float64{use.total / float64(n), use.anonymous, use.pageCache} {
			r.report.add(keys[i+1]+suffix, unitMiB, mib)
		}
		if !await.Sleep(ctx, readingInterval) {
			return context.Cause(ctx)
		}
	}
	for _, key := range keys {
		r.report.compare(key+suffix, medianAlone, key+suffix, key+suffix)
	}
	hosts, err := r.api.Hosts(ctx)
	if err == nil && hosts[0].Sandboxes != n {
		err = fmt.Errorf("only %d of %d sandboxes run; the machine may have too little memory", hosts[0].Sandboxes, n)
	}
	return err
}

// state adds a figure that is one value, so that its interval is the figure itself.
func (r *Report) state(key string, value float64) {
	r.Figures = append(r.Figures, Figure{Key: key, Value: round(value), Low: round(value), High: round(value)})
}

// watchPeak samples the total until stop is first called, which returns the highest.
func (e *enclosure) watchPeak() (stop func() float64) {
	stopped, peak := make(chan struct{}), make(chan float64)
	go func() {
		for highest := 0.0; ; {
			use, _ := e.read() // measureIdle reports a failure
			highest = max(highest, use.total)
			select {
			case <-time.After(readingInterval):
			case <-stopped:
				peak <- highest
				return
			}
		}
	}()
	return sync.OnceValue(func() float64 {
		close(stopped)
		return <-peak
	})
}
