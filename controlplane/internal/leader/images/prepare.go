package images

import (
	"context"
	"errors"
	"time"

	"github.com/google/uuid"

	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/sizes"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Traits are what an image with a disk of that size gives a template.
func Traits(diskMiB int) state.Traits {
	return state.Traits{Machine: hostrpc.Machine{CPUs: 2, MemoryMiB: 512, DiskMiB: diskMiB}}
}

// Use calls start with the image that the name refers to, booted at the size, whose zero fields have
// their defaults. It first pulls and boots the image if need be. It calls start again if no host can
// restore that, or if the image was replaced meanwhile.
func (o *Owner) Use(queue context.Context, team, name string, size hostrpc.Machine, start func(launch.Source) error) error {
	ref, err := imageref.Parse(name)
	if err != nil {
		return rpc.Errorf(rpc.Invalid, "%v", err)
	}
	id := imageref.RecordID(team, ref)
	defer o.pin(id)()
	for round := range sizes.MaxRounds {
		if img, known := o.term.View().Images().Get(id); known && (round > 0 || o.trusts(ref, img)) {
			b, err := o.bootOf(team, ref, img, size)
			if err != nil {
				return err
			}
			o.touch(img)
			if spec := o.sizes.Find(b); len(spec.Captures) > 0 {
				src := launch.Source{
					Origin: state.Origin{TemplateID: id, TemplateName: name, RootTemplateID: id, BuildID: uuid.NewSHA1(uuid.Nil, []byte(img.Content)).String()},
					Spec:   spec,
				}
				if err := start(src); !errors.Is(err, launch.ErrOtherClass) && !src.Outdated(o.term.View(), err) {
					return err
				}
			}
		}
		err := o.sizes.Await(queue, sizes.Subject{Team: team, Source: id, Size: size}, "image "+ref.String(), func() error { return o.prepare(team, ref, size) })
		if err != nil && !errors.Is(err, state.ErrSourceGone) {
			return err
		}
	}
	return state.ErrImageGone
}

// trusts reports whether a create may use the record without asking the registry.
func (o *Owner) trusts(ref imageref.Ref, img state.Image) bool {
	return img.ID != "" && (ref.Digest != "" || time.Since(time.UnixMilli(img.Checked)) < o.limits.TrustTags)
}

// bootOf describes the image at the size. For an image that is not pulled yet, it has no disk.
func (o *Owner) bootOf(team string, ref imageref.Ref, img state.Image, size hostrpc.Machine) (b sizes.Boot, err error) {
	disk, _ := o.term.View().Images().Captures(img.Content)
	b = sizes.Boot{Team: team, Name: "image " + ref.String(), From: disk, Traits: Traits(disk.Machine.DiskMiB)}
	// The default is the operator's choice, and may overcommit a small host as a template may.
	if b.Traits.Machine.MemoryMiB = o.limits.MemoryMiB; size.MemoryMiB > o.limits.MemoryMiB {
		b.HostMemoryMiB = size.MemoryMiB
	}
	b.Traits.Machine, err = sizes.Apply(b.Name, b.Traits.Machine, size)
	return b, err
}

// prepare pulls the image unless its record is trusted, and gives the size a capture.
func (o *Owner) prepare(team string, ref imageref.Ref, size hostrpc.Machine) error {
	id := imageref.RecordID(team, ref)
	defer o.pin(id)()
	img, known := o.term.View().Images().Get(id)
	if !o.trusts(ref, img) {
		if err := o.pullFor(team, ref, size); err != nil {
			return err
		}
		img, _ = o.term.View().Images().Get(id)
	}
	b, err := o.bootOf(team, ref, img, size)
	if err != nil {
		return err
	}
	err = o.sizes.Capture(b)
	// A new image that does not boot is not kept, unless the size may be to blame.
	if err != nil && !known && size == (hostrpc.Machine{}) && !errors.Is(err, rpc.Unavailable) && !errors.Is(err, rpc.Busy) {
		o.term.Jobs.Start("evict "+id, func() error { return o.evictImages([]string{id}, true) })
	}
	return err
}

// pullFor pulls the image, unless the size could never start.
func (o *Owner) pullFor(team string, ref imageref.Ref, size hostrpc.Machine) error {
	b, err := o.bootOf(team, ref, state.Image{}, size)
	if err != nil {
		return err
	}
	if err := o.sizes.Check(b); err != nil {
		return err
	}
	p, err := o.newPull(team, ref.String(), nil, nil)
	if err != nil {
		return err
	}
	defer p.close()
	if err := p.resolve(o.term.Ctx); err != nil {
		return err
	}
	_, err = p.convert(o.term.Ctx, imageref.RecordID(team, ref))
	return err
}
