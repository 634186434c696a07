package builds

import (
	"fmt"
	"slices"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/plan"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// inheritDrives returns the parent's drives with a recipe's own, which replace those at the same path.
func inheritDrives(parent, own []state.Drive) ([]state.Drive, error) {
	all := slices.Clone(parent)
	for _, d := range own {
		if i := slices.IndexFunc(all, func(other state.Drive) bool { return other.Path == d.Path }); i >= 0 {
			all[i] = d
		} else {
			all = append(all, d)
		}
	}
	if len(all) > hostrpc.MaxDrives {
		return nil, rpc.Errorf(rpc.Invalid, "that makes %d drives with the parent's, and the limit is %d", len(all), hostrpc.MaxDrives)
	}
	for _, outer := range all {
		for _, inner := range all {
			if strings.HasPrefix(inner.Path, outer.Path+"/") {
				return nil, rpc.Errorf(rpc.Invalid, "the drive at %.100q would lie inside the one at %.100q", inner.Path, outer.Path)
			}
		}
	}
	return all, nil
}

// newDrives are the drives that a build adds. They join the disk that its last stage begins with, and
// every capture after that carries them.
type newDrives struct {
	list  []hostrpc.Drive
	stage *plan.Stage
}

// pullDrives pulls and holds the images of the recipe's own drives.
func (r *buildRun) pullDrives(last *plan.Stage) error {
	r.drives.stage = last
	for _, d := range r.template.Attempt.Recipe.Drives {
		if err := r.term.View().Templates().CheckBuildImage(r.template, d.Image); err != nil {
			return fmt.Errorf("the drive at %s: %w", d.Path, err)
		}
		r.lines.add(plan.BaseStep, true, fmt.Sprintf("pulling %s for %s", d.Image, d.Path))
		image, release, err := r.images.Pull(r.try, r.template.Team, d.Image, nil, func(line string) { r.lines.add(plan.BaseStep, false, line) })
		if err != nil {
			return fmt.Errorf("the drive at %s: %w", d.Path, err)
		}
		err = r.hold(state.HoldForBuild{Hold: []string{image.Capture.ID}})
		if release(); err != nil {
			return err
		}
		r.drives.list = append(r.drives.list, hostrpc.Drive{Capture: image.Capture.ID, Path: d.Path, ReadOnly: d.ReadOnly})
	}
	return nil
}

// drivesFor returns the drives to attach to a capture of a stage. One that a step of the stage has
// left has them already, with what was written to them.
func (r *buildRun) drivesFor(s *plan.Stage, capture string) []hostrpc.Drive {
	first := s.Base.Capture.ID
	if s.Parent != nil {
		first = r.disks[s.Parent]
	}
	if s != r.drives.stage || capture != first {
		return nil
	}
	return r.drives.list
}
