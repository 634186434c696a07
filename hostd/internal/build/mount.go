package build

import (
	"context"
	"fmt"
	"strconv"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// mount brings the files of a step's mounts to the guest, and mounts them. agentapi.EndStep undoes that.
func (b *Builder) mount(ctx context.Context, r runner, mounts []hostrpc.StepMount) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	var ready []agentapi.StepMount
	for i, m := range mounts {
		if m.Target == "" {
			continue
		}
		var name string
		var err error
		switch m.Kind {
		case hostrpc.BindMount:
			name = "bind-" + strconv.Itoa(i)
			err = b.stage(ctx, r, agentapi.StagedFiles{Name: name, Clear: true}, m.Files)
		case hostrpc.CacheMount:
			name = agentapi.CachePrefix + m.ID
			err = b.stageCache(ctx, r, name, m)
		}
		if err != nil {
			return fmt.Errorf("the %s mount at %.200q: %w", m.Kind, m.Target, err)
		}
		ready = append(ready, agentapi.StepMount{
			Kind: m.Kind, Target: m.Target, ReadOnly: m.ReadOnly, Name: name, SizeBytes: m.SizeBytes, UID: m.UID, GID: m.GID, Mode: m.Mode, Secret: m.Secret,
		})
	}
	if len(ready) == 0 {
		return nil
	}
	_, err := ask(ctx, r.vm, agentapi.MountForStep, ready)
	return err
}

// stage copies a mount's files from their source, if it has one and the guest lacks them.
func (b *Builder) stage(ctx context.Context, r runner, staged agentapi.StagedFiles, source *hostrpc.Copy) error {
	if exist, err := ask(ctx, r.vm, agentapi.StageMount, staged); exist || err != nil || source == nil {
		return err
	}
	c := *source
	c.Dest = agentapi.MountStaging + "/" + staged.Name
	return b.copy(ctx, r, c)
}

// stageCache gives the guest a cache's latest files. A step must work with an empty cache, so it gets one if they cannot
// be had, as when this disk is too small for them.
func (b *Builder) stageCache(ctx context.Context, r runner, name string, m hostrpc.StepMount) error {
	staged := agentapi.StagedFiles{Name: name, Clear: m.Latest != ""}
	if m.Latest != "" {
		latest := hostrpc.Copy{Disk: m.Latest, Selection: hostrpc.Selection{Sources: []string{agentapi.MountStore + "/" + name}, Exact: true}}
		err := b.stage(ctx, r, staged, &latest)
		if err == nil || ctx.Err() != nil {
			return err
		}
		r.log(fmt.Sprintf("The cache at %.200q starts anew, since its earlier files could not be copied: %v", m.Target, err))
	}
	return b.stage(ctx, r, staged, m.Files)
}
