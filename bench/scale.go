package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/trace"
	"github.com/warren-vm/warren/testkit/imagetest"
)

// scaleSizes are the usual sizes, each of which is multiplied by Factor in turn.
type scaleSizes struct {
	Factor int `json:"factor"`
	Burst  int `json:"burst"`
	shape
	// LargeGuestMiB is the guest whose pause is compared with that of the template "base".
	LargeGuestMiB int `json:"large_guest_mib"`
}

// shape describes a template, whose image has nothing but incompressible files, one in each layer.
type shape struct {
	Layers    int `json:"layers"`
	ImageMiB  int `json:"image_mib"`
	MemoryMiB int `json:"guest_mib"`
}

// scaleBench compares the usual sizes with multiples of them.
type scaleBench struct{ *run }

func measureScale(ctx context.Context, r *run) error {
	b := scaleBench{r}
	sizes := scaleSizes{
		Factor: r.size(2, 10), Burst: r.size(1, 4), LargeGuestMiB: r.size(1024, 4096),
		shape: shape{Layers: r.size(1, 10), ImageMiB: r.size(1, 128), MemoryMiB: r.size(256, 512)},
	}
	r.report.Sizes = sizes
	perUnit := func(large, usual []float64) float64 { return medianRatio(large, usual) / float64(sizes.Factor) }

	if err := r.withSandbox(ctx, firstCommand, func(client.Sandbox) error { return nil }); err != nil { // the warm-up
		return err
	}
	for i := range r.Samples {
		if err := b.timeBurst(ctx, "usual_burst", sizes.Burst, i); err != nil {
			return err
		}
		if err := b.timeBurst(ctx, "burst", sizes.Burst*sizes.Factor, i); err != nil {
			return err
		}
	}
	r.report.compare("burst_time_ratio", perUnit, "burst_time", "usual_burst_time")
	r.report.compare("burst_memory_ratio", perUnit, "burst_memory", "usual_burst_memory")

	u, f := sizes.shape, sizes.Factor
	for _, c := range []struct {
		name  string
		shape shape
	}{
		{"usual", u},
		{"layers", shape{f * u.Layers, u.ImageMiB, u.MemoryMiB}},
		{"image", shape{u.Layers, f * u.ImageMiB, u.MemoryMiB}},
		{"guest", shape{u.Layers, u.ImageMiB, f * u.MemoryMiB}},
	} {
		if err := b.timeShape(ctx, c.name, c.shape); err != nil {
			return fmt.Errorf("the template %q: %w", c.name, err)
		}
		if c.shape != u {
			for _, quantity := range []string{"_build", "_time", "_memory"} {
				r.report.compare(c.name+quantity+"_ratio", perUnit, c.name+quantity, "usual"+quantity)
			}
		}
	}
	r.report.leadWithWorst("ratio")
	return b.compareLargePause(ctx, sizes.LargeGuestMiB)
}

func (b scaleBench) timeBurst(ctx context.Context, series string, count, sample int) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	memory := func() (float64, int) {
		vmms, n := b.vmmsMiB()
		return vmms + b.daemonsMiB(), n
	}
	b.settle(ctx)
	before, _ := memory()
	began := time.Now()
	all, answered, err := b.burst(ctx, count)
	if err == nil {
		b.settle(ctx) // for the spare slots to be back, as they were before
		after, vmms := memory()
		if vmms < count {
			err = fmt.Errorf("found %d VMMs for %d sandboxes", vmms, count)
		}
		elapsed := answered.Sub(began)
		b.report.addTime(series+"_time", elapsed)
		b.report.add(series+"_memory", unitMiB, max(1, after-before))
		b.say("burst of %d, %d/%d  %.0f ms  %.0f MiB", count, sample+1, b.Samples, milliseconds(elapsed), after-before)
	}
	return errors.Join(err, b.remove(ctx, all))
}

// timeShape builds a template and takes sandboxes of it through their life, on daemons that have
// just started, so that no earlier step has grown their heaps.
func (b scaleBench) timeShape(ctx context.Context, name string, s shape) error {
	b.say("%s: %d layers, %d MiB of image, %d MiB of memory", name, s.Layers, s.ImageMiB, s.MemoryMiB)
	var layers []imagetest.Layer
	for i := range s.Layers {
		layer, _ := imagetest.Filler(fmt.Sprint(name, i), int64(s.ImageMiB)<<20/int64(s.Layers))
		layers = append(layers, layer)
	}
	if err := b.restart(ctx, nil); err != nil {
		return err
	}
	b.settle(ctx)
	before, peak := b.daemonsMiB(), watchPeak(50*time.Millisecond, b.daemonsMiB)
	defer func() { b.report.add(name+"_memory", unitMiB, max(1, peak()-before)) }()
	template, elapsed, err := b.buildImage(ctx, client.TemplateSpec{Name: name, MemoryMB: s.MemoryMiB}, layers)
	if err != nil {
		return err
	}
	b.report.addTime(name+"_build", elapsed)
	err = b.alternate(ctx, name, b.withTemplate(template, func(ctx context.Context, keep record) error {
		began := b.settle(ctx)
		traced := trace.Start(ctx)
		sb, err := b.create(traced)
		if err != nil {
			return err
		}
		err = b.pauseAndResume(traced, sb, "/"+name+"0")
		keep.traced(traced, name+"_time", time.Since(began))
		return errors.Join(err, b.api.DeleteSandbox(ctx, sb.ID))
	}))
	if err == nil {
		err = b.api.DeleteTemplate(ctx, template.ID)
	}
	if err == nil {
		_, err = b.api.Collect(ctx)
	}
	return err
}

// pauseAndResume pauses and resumes a sandbox, and stats a file in it before and after.
func (b scaleBench) pauseAndResume(ctx context.Context, sb client.Sandbox, file string) error {
	look := func() error {
		defer trace.Mark(ctx, "stat")
		_, err := b.agent(sb).Stat(ctx, "root", file)
		return err
	}
	if err := look(); err != nil {
		return err
	}
	if _, err := b.api.Pause(ctx, sb.ID, client.PauseRequest{Quick: true}); err != nil {
		return err
	}
	if _, err := b.api.Resume(ctx, sb.ID, client.ResumeRequest{TimeoutSeconds: lifetimeSeconds}); err != nil {
		return err
	}
	return look()
}

// withTemplate makes a trial's sandboxes from another template than the run's.
func (b scaleBench) withTemplate(template client.Template, next trial) trial {
	return func(ctx context.Context, keep record) error {
		defer func(own client.Template) { b.template = own }(b.template)
		b.template = template
		return next(ctx, keep)
	}
}

func (b scaleBench) compareLargePause(ctx context.Context, memoryMiB int) error {
	b.say("building a template of %d MiB", memoryMiB)
	large, _, err := b.build(ctx, client.TemplateSpec{Name: "large", FromTemplate: b.template.ID, MemoryMB: memoryMiB})
	if err != nil {
		return err
	}
	pause := func(series string) trial {
		return func(ctx context.Context, keep record) error {
			return b.withSandbox(ctx, b.changeMemory(), func(sb client.Sandbox) error { return b.pause(ctx, sb, keep, series) })
		}
	}
	if err := b.alternate(ctx, "pause", pause("pause"), b.withTemplate(large, pause("large_guest_pause"))); err != nil {
		return err
	}
	b.report.compare("large_guest_pause_ratio", medianRatio, "large_guest_pause", "pause")
	return nil
}
