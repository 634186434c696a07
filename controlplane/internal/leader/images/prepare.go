package images

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// maxPreparations bounds the images that are being prepared for creates.
	maxPreparations = 1024
	// failureKeptFor is how long a preparation that failed with no create waiting keeps its error for the next.
	failureKeptFor = 5 * time.Minute
	// maxCreateRounds bounds how often a create starts over because its image was replaced under it.
	maxCreateRounds = 4
)

// Traits are what an image with a disk of that size gives a sandbox or a template.
func Traits(diskMiB int) state.Traits {
	return state.Traits{Machine: hostrpc.Machine{CPUs: 2, MemoryMiB: 512, DiskMiB: diskMiB}}
}

// preparation pulls and boots an image for all who ask at once, and outlives their requests.
type preparation struct {
	// done is closed once err and ended are set.
	done    chan struct{}
	err     error
	ended   time.Time
	waiters int
	team    string
}

// Use calls start with the booted image that the name refers to, which it first pulls and boots if
// need be. It calls start again if no host can restore that, or if the image was replaced meanwhile.
func (o *Owner) Use(queue context.Context, team, name string, start func(launch.Source) error) error {
	ref, err := imageref.Parse(name)
	if err != nil {
		return rpc.Errorf(rpc.Invalid, "%v", err)
	}
	id := imageref.RecordID(team, ref)
	defer o.pin(id)()
	for round := range maxCreateRounds {
		view := o.term.View()
		img, _ := view.Images().Get(id)
		if _, booted := view.Images().Captures(img.Content); len(booted) > 0 && (round > 0 || o.trusts(ref, img)) {
			o.touch(img)
			src := launch.Source{
				Origin: state.Origin{TemplateID: id, TemplateName: name, RootTemplateID: id, BuildID: uuid.NewSHA1(uuid.Nil, []byte(img.Content)).String()},
				Spec:   launch.Spec{Captures: booted, Replaceable: true, Shared: true},
			}
			if err := start(src); !errors.Is(err, launch.ErrOtherClass) && !src.Outdated(o.term.View(), err) {
				return err
			}
		}
		if err := o.awaitPreparation(queue, team, ref); err != nil {
			return err
		}
	}
	return state.ErrImageGone
}

// trusts reports whether a create may use the record without asking the registry.
func (o *Owner) trusts(ref imageref.Ref, img state.Image) bool {
	return img.ID != "" && (ref.Digest != "" || time.Since(time.UnixMilli(img.Checked)) < o.limits.TrustTags)
}

func (o *Owner) awaitPreparation(queue context.Context, team string, ref imageref.Ref) error {
	id := imageref.RecordID(team, ref)
	o.mu.Lock()
	maps.DeleteFunc(o.preparing, func(_ string, p *preparation) bool { return p.err != nil && time.Since(p.ended) > failureKeptFor })
	p := o.preparing[id]
	if p == nil && len(o.preparing) >= maxPreparations {
		o.mu.Unlock()
		return rpc.Errorf(rpc.Busy, "%d images are being prepared", maxPreparations)
	}
	if p == nil {
		p = &preparation{done: make(chan struct{}), team: team}
		o.preparing[id] = p
		// The preparation keeps its own error, so the job neither fails nor backs off.
		o.term.Jobs.Start("prepare image "+ids.NewToken(), func() error {
			err := o.prepareImage(team, ref)
			if err != nil && o.term.Ctx.Err() == nil {
				o.term.Logger.Info("cannot prepare an image", "team", team, "error", err)
			}
			o.mu.Lock()
			defer o.mu.Unlock()
			if p.err, p.ended = err, time.Now(); err == nil || p.waiters > 0 {
				delete(o.preparing, id)
			}
			close(p.done)
			return nil
		})
	}
	p.waiters++
	o.mu.Unlock()

	select {
	case <-p.done:
	case <-queue.Done():
	case <-o.term.Ctx.Done():
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	switch p.waiters--; {
	case o.term.Ctx.Err() != nil:
		return term.ErrSteppedDown
	case p.ended.IsZero():
		return rpc.Errorf(rpc.Busy, "image %s is being prepared, and that goes on without this request", ref)
	case o.preparing[id] == p:
		delete(o.preparing, id)
	}
	return p.err
}

func (o *Owner) prepareImage(team string, ref imageref.Ref) error {
	id := imageref.RecordID(team, ref)
	defer o.pin(id)()
	img, known := o.term.View().Images().Get(id)
	if !o.trusts(ref, img) {
		p, err := o.newPull(team, ref.String(), nil, nil)
		if err == nil {
			err = p.resolve(o.term.Ctx)
		}
		if err == nil {
			_, err = p.convert(o.term.Ctx, id)
		}
		if err != nil {
			return err
		}
		img, _ = o.term.View().Images().Get(id)
	}
	err := o.bootImage(ref, img)
	if err != nil && !known && !errors.Is(err, rpc.Unavailable) && !errors.Is(err, rpc.Busy) {
		o.term.Jobs.Start("evict "+id, func() error { return o.evictImages([]string{id}, true) })
	}
	return err
}

// bootImage gives an image a booted machine that some ready host can restore, unless it has one.
func (o *Owner) bootImage(ref imageref.Ref, img state.Image) error {
	unlock, err := o.locks.Lock(o.term.Ctx, o.term, "image boot "+img.Content)
	if err != nil {
		return err
	}
	defer unlock()
	disk, booted := o.term.View().Images().Captures(img.Content)
	if disk.ID == "" {
		return state.ErrImageGone
	}
	waiting, cancel := context.WithTimeout(o.term.Ctx, term.QueueTimeout)
	defer cancel()
	host, err := o.term.AwaitHost(waiting, func(h fleet.Status) bool { return h.Class.Arch == disk.Class.Arch })
	if err != nil {
		return rpc.Errorf(rpc.Unavailable, "image %s: no %s host is ready to boot it", ref, disk.Class.Arch)
	}
	hosts := append([]fleet.Status{host}, o.term.Fleet.Ready()...)
	if slices.ContainsFunc(hosts, func(h fleet.Status) bool {
		return slices.ContainsFunc(booted, func(c state.Capture) bool { return c.Class == h.Class && !o.loads.Has(c.ID, h.ID) })
	}) {
		return nil
	}
	i := slices.IndexFunc(hosts, func(h fleet.Status) bool { return h.Class.Arch == disk.Class.Arch && o.loads.MayCapture(booted, h) })
	if i < 0 {
		return o.loads.GiveUp(booted)
	}
	host = hosts[i]
	return o.work.Build(o.term.Ctx, host, img.Team, hostwork.ForTemplate(hostrpc.BuildRequest{From: disk.ID}, Traits(disk.Machine.DiskMiB)), nil,
		func(c state.Capture, result hostrpc.BuildResult) error {
			if result.Failure != "" {
				return rpc.Errorf(rpc.Invalid, "image %s does not boot: %s", ref, result.Failure)
			}
			c.Image = img.Content
			o.loads.NoteCapture(booted, c, host.ID)
			return o.term.Log.Apply(state.AddImageCapture{Capture: c})
		})
}
