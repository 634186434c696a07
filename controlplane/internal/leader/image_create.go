package leader

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file creates sandboxes from images that no template names.

const (
	// maxPreparations bounds the images that are being prepared for creates.
	maxPreparations = 1024
	// failureKeptFor is how long a failure that nobody was there to hear waits for the next create.
	failureKeptFor = 5 * time.Minute
	// maxCreateRounds bounds how often a create starts over because its image was replaced under it.
	maxCreateRounds = 4
)

// imageTraits are what an image with a disk of that size gives a sandbox or a template.
func imageTraits(diskMiB int) state.Traits {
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

func (l *Leader) createFromImage(queue context.Context, req CreateRequest) (sb state.Sandbox, err error) {
	ref, err := imageref.Parse(req.Source)
	if err != nil {
		return sb, rpc.Errorf(rpc.Invalid, "%v", err)
	}
	id := imageref.RecordID(req.Team, ref)
	defer l.images.pin(id)()
	for round, prepared := 0, false; round < maxCreateRounds; round++ {
		view := l.store.View()
		img, _ := view.Image(id)
		_, booted := view.ImageCaptures(img.Content)
		if len(booted) > 0 && (prepared || l.trusts(ref, img)) {
			l.touchImage(img)
			origin := state.Origin{TemplateID: id, TemplateName: req.Source, RootTemplateID: id, BuildID: uuid.NewSHA1(uuid.Nil, []byte(img.Content)).String()}
			sb, err = l.startNew(queue, source{Origin: origin, launch: launch{captures: booted, replaceable: true, shared: true}}, req)
			if _, still := l.store.View().Capture(booted[0].ID); !errors.Is(err, errOtherClass) && (err == nil || still || !isRefusal(err)) {
				return sb, err
			}
		}
		if err := l.awaitPreparation(queue, req.Team, ref); err != nil {
			return sb, err
		}
		prepared = true
	}
	return sb, state.ErrImageGone
}

// trusts reports whether a create may use the record without asking the registry.
func (l *Leader) trusts(ref imageref.Ref, img state.Image) bool {
	return img.ID != "" && (ref.Digest != "" || time.Since(time.UnixMilli(img.Checked)) < l.images.limits.TrustTags)
}

func (l *Leader) awaitPreparation(queue context.Context, team string, ref imageref.Ref) error {
	id, w := imageref.RecordID(team, ref), &l.images
	w.mu.Lock()
	maps.DeleteFunc(w.preparing, func(_ string, p *preparation) bool { return p.err != nil && time.Since(p.ended) > failureKeptFor })
	p := w.preparing[id]
	if p == nil && len(w.preparing) >= maxPreparations {
		w.mu.Unlock()
		return rpc.Errorf(rpc.Busy, "%d images are being prepared", maxPreparations)
	}
	if p == nil {
		p = &preparation{done: make(chan struct{}), team: team}
		w.preparing[id] = p
		// The preparation keeps its own error, so the job neither fails nor backs off.
		l.jobs.start("prepare image "+ids.NewToken(), func() error {
			err := l.prepareImage(team, ref)
			if err != nil && l.ctx.Err() == nil {
				l.logger.Info("cannot prepare an image", "team", team, "error", err)
			}
			w.mu.Lock()
			defer w.mu.Unlock()
			if p.err, p.ended = err, time.Now(); err == nil || p.waiters > 0 {
				delete(w.preparing, id)
			}
			close(p.done)
			return nil
		})
	}
	p.waiters++
	w.mu.Unlock()

	select {
	case <-p.done:
	case <-queue.Done():
	case <-l.ctx.Done():
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch p.waiters--; {
	case l.ctx.Err() != nil:
		return errSteppedDown
	case p.ended.IsZero():
		return rpc.Errorf(rpc.Busy, "image %s is being prepared, and that goes on without this request", ref)
	case w.preparing[id] == p:
		delete(w.preparing, id)
	}
	return p.err
}

func (l *Leader) prepareImage(team string, ref imageref.Ref) error {
	id := imageref.RecordID(team, ref)
	defer l.images.pin(id)()
	img, known := l.store.View().Image(id)
	if !l.trusts(ref, img) {
		p, err := l.newPull(team, ref.String(), nil, nil)
		if err == nil {
			err = p.resolve(l.ctx)
		}
		if err == nil {
			_, err = p.convert(l.ctx, id)
		}
		if err != nil {
			return err
		}
		img, _ = l.store.View().Image(id)
	}
	err := l.bootImage(ref, img)
	if err != nil && !known && !errors.Is(err, rpc.Unavailable) && !errors.Is(err, rpc.Busy) {
		l.jobs.start("evict "+id, func() error { return l.evictImages([]string{id}, true) })
	}
	return err
}

// bootImage gives an image a booted machine that some ready host can restore, unless it has one.
func (l *Leader) bootImage(ref imageref.Ref, img state.Image) error {
	unlock, err := l.lock(l.ctx, "image boot "+img.Content)
	if err != nil {
		return err
	}
	defer unlock()
	disk, booted := l.store.View().ImageCaptures(img.Content)
	if disk.ID == "" {
		return state.ErrImageGone
	}
	waiting, cancel := context.WithTimeout(l.ctx, queueTimeout)
	defer cancel()
	host, err := l.awaitHost(waiting, func(h fleet.Status) bool { return h.Class.Arch == disk.Class.Arch })
	if err != nil {
		return rpc.Errorf(rpc.Unavailable, "image %s: no %s host is ready to boot it", ref, disk.Class.Arch)
	}
	hosts := append([]fleet.Status{host}, l.fleet.Ready()...)
	if slices.ContainsFunc(hosts, func(h fleet.Status) bool {
		return slices.ContainsFunc(booted, func(c state.Capture) bool { return c.Class == h.Class && !l.loads.has(c.ID, h.ID) })
	}) {
		return nil
	}
	i := slices.IndexFunc(hosts, func(h fleet.Status) bool { return h.Class.Arch == disk.Class.Arch && l.loads.mayCapture(booted, h) })
	if i < 0 {
		return l.loads.giveUp(booted)
	}
	host = hosts[i]
	return l.buildOn(l.ctx, host, img.Team, forTemplate(hostrpc.BuildRequest{From: disk.ID}, imageTraits(disk.Machine.DiskMiB)), nil,
		func(c state.Capture, result hostrpc.BuildResult) error {
			if result.Failure != "" {
				return rpc.Errorf(rpc.Invalid, "image %s does not boot: %s", ref, result.Failure)
			}
			c.Image = img.Content
			l.loads.noteCapture(booted, c, host.ID)
			return l.log.Apply(state.AddImageCapture{Capture: c})
		})
}
