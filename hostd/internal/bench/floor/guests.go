package floor

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

type guest struct {
	*slot.Slot
	capture   string
	transport *microvm.Transport
}

func (f *floor) launch(ctx context.Context, req floorrpc.LaunchRequest) (out floorrpc.Launched, err error) {
	capture := f.capture
	if req.FromSnapshot {
		capture = f.snapshot
	}
	if req.FromKept && req.Count > len(f.kept) {
		return out, fmt.Errorf("only %d snapshots were kept", len(f.kept))
	}
	for i := range req.Count {
		if req.FromKept {
			capture = f.kept[i]
		}
		s, err := f.maker.Make(ctx)
		if err != nil {
			return out, err
		}
		out.VMs = append(out.VMs, floorrpc.VM{ID: len(f.guests)})
		f.guests = append(f.guests, &guest{Slot: s, capture: capture, transport: microvm.NewTransport(s.Net.Dial)})
		if err := f.files.Attach(ctx, storageapi.AttachRequest{Slot: storageapi.Slot{Name: s.Name}, Capture: capture}); err != nil {
			return out, err
		}
	}
	timing, err := f.each(ctx, out.VMs, func(ctx context.Context, g *guest) (time.Time, error) {
		err := g.VM.Prepare(ctx, f.meta.Machine)
		return time.Now(), err
	})
	out.Elapsed = timing.Elapsed
	return out, err
}

// each works on all the VMs at once, and measures until the latest of the times that work returns.
func (f *floor) each(ctx context.Context, vms []floorrpc.VM, work func(context.Context, *guest) (time.Time, error)) (floorrpc.Timing, error) {
	if len(vms) == 0 || slices.ContainsFunc(vms, func(vm floorrpc.VM) bool { return vm.ID < 0 || vm.ID >= len(f.guests) }) {
		return floorrpc.Timing{}, fmt.Errorf("no such VMs: %v", vms)
	}
	ends := make([]time.Time, len(vms))
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	for i, vm := range vms {
		group.Go(func() (err error) {
			ends[i], err = work(ctx, f.guests[vm.ID])
			return err
		})
	}
	err := group.Wait()
	return floorrpc.Timing{Elapsed: slices.MaxFunc(ends, time.Time.Compare).Sub(start)}, err
}

func (f *floor) restore(ctx context.Context, req floorrpc.RunRequest) (floorrpc.Timing, error) {
	return f.each(ctx, req.VMs, func(ctx context.Context, g *guest) (time.Time, error) {
		if err := g.start(ctx, f.meta.Defaults); err != nil || req.Script == "" {
			return time.Now(), err
		}
		return g.run(ctx, req.Script)
	})
}

// start restores and greets a guest. It takes a turn first, as Warren's restores do.
func (g *guest) start(ctx context.Context, defaults agentapi.Defaults) error {
	done, err := microvm.TakeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	if err := g.VM.Restore(ctx); err != nil {
		return err
	}
	_, err = g.transport.Greet(ctx, agentapi.Identity{Defaults: defaults, SandboxID: g.Name, Epoch: 1})
	return err
}

func (f *floor) run(ctx context.Context, req floorrpc.RunRequest) (floorrpc.Timing, error) {
	return f.each(ctx, req.VMs, func(ctx context.Context, g *guest) (time.Time, error) { return g.run(ctx, req.Script) })
}

func (f *floor) send(ctx context.Context, req floorrpc.SendRequest) (out floorrpc.Timing, err error) {
	_, err = f.each(ctx, []floorrpc.VM{req.VM}, func(ctx context.Context, g *guest) (_ time.Time, err error) {
		out.Elapsed, err = req.Traffic.Time(ctx, g.agent())
		return time.Time{}, err
	})
	return out, err
}

func (g *guest) agent() envd.Client {
	return envd.Client{HTTP: &http.Client{Transport: g.transport}, Base: microvm.URL(agentapi.Port)}
}

// run returns the time of the script's first output, or of its exit if it had none.
func (g *guest) run(ctx context.Context, script string) (time.Time, error) {
	var first firstWrite
	exit, err := g.agent().Run(ctx, envd.Shell(script), &first, nil)
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("%q: %s", script, exit.Status)
	}
	_, _ = first.Write(nil)
	return first.at, err
}

type firstWrite struct{ at time.Time }

func (w *firstWrite) Write(p []byte) (int, error) {
	if w.at.IsZero() {
		w.at = time.Now()
	}
	return len(p), nil
}

func (f *floor) takeSnapshot(ctx context.Context, vm floorrpc.VM) (out floorrpc.Snapshotted, err error) {
	_, err = f.each(ctx, []floorrpc.VM{vm}, func(ctx context.Context, g *guest) (time.Time, error) {
		memory := filepath.Join(g.Jail.FilesDir, storageapi.MemoryOutFile)
		err := errors.Join(os.WriteFile(memory, nil, 0o600), os.Chown(memory, g.Jail.UID, g.Jail.UID),
			os.Truncate(memory, int64(f.meta.Machine.MemoryMiB)<<20))
		if err != nil {
			return time.Time{}, err
		}
		diff, err := os.OpenFile(memory, os.O_WRONLY, 0)
		if err != nil {
			return time.Time{}, err
		}
		defer diff.Close()
		start := time.Now()
		if err := g.VM.Pause(ctx); err != nil {
			return time.Time{}, err
		}
		if err := g.VM.Capture(ctx, false, guestmem.File{File: diff}); err != nil {
			return time.Time{}, err
		}
		out.Elapsed = time.Since(start)
		var st unix.Stat_t
		err = errors.Join(unix.Stat(memory, &st), f.merge(g), g.VM.Resume(ctx))
		out.Bytes = st.Blocks * 512
		return time.Time{}, err
	})
	return out, err
}

// merge makes a paused guest's diff into the last snapshot.
func (f *floor) merge(g *guest) error {
	name := "snapshot-" + g.Name
	to := f.files.Path(name)
	if err := os.Mkdir(to, 0o700); err != nil {
		return err
	}
	if err := f.files.gather(g.Name, to); err != nil {
		return err
	}
	old := f.snapshot
	f.snapshot = name
	if old == "" {
		return nil
	}
	return f.files.Remove(context.Background(), old)
}

func (f *floor) keep(context.Context, rpc.Empty) (rpc.Empty, error) {
	if f.snapshot == "" {
		return rpc.Empty{}, errors.New("there is no snapshot to keep")
	}
	f.kept, f.snapshot = append(f.kept, f.snapshot), ""
	return rpc.Empty{}, nil
}

func (f *floor) reset() {
	for _, g := range f.guests {
		g.Kill()
	}
	for _, g := range f.guests {
		g.transport.CloseIdleConnections()
		f.maker.Destroy(g.Slot)
	}
	f.guests = nil
}
