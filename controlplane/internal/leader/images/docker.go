package images

import (
	"context"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// PullDockerImage is Pull, and then records the image for the team's Docker endpoints.
func (o *Owner) PullDockerImage(ctx context.Context, team string, ref imageref.Ref, login *hostrpc.RegistryLogin, progress func(line string),
) (state.DockerImage, error) {
	img, release, err := o.Pull(ctx, team, ref.String(), login, progress)
	if err != nil {
		return state.DockerImage{}, err
	}
	defer release()
	d := state.DockerImage{
		Team: team, ID: img.Digest, Source: ref.At(img.Digest).String(), Config: img.OCIConfig, Architecture: img.Capture.Class.Arch, CreatedAt: img.Created.UTC(),
	}
	if ref.Tag != "" {
		d.Tags = []string{ref.String()}
	}
	for _, layer := range slices.Concat(img.Layers, img.Overlaybd) {
		d.SizeBytes += layer.Bytes
	}
	return o.PutDockerImage(d)
}

// PutDockerImage adds or replaces a record, and returns it with all its tags.
func (o *Owner) PutDockerImage(d state.DockerImage) (state.DockerImage, error) {
	if err := o.term.Log.Apply(state.PutDockerImage{Image: d}); err != nil {
		return d, err
	}
	d, _, err := o.term.View().Images().DockerImage(d.Team, d.ID)
	return d, err
}

// RemoveDockerImage removes a tag or, given an ID, the whole record.
func (o *Owner) RemoveDockerImage(team, ref string) error {
	d, tag, err := o.term.View().Images().DockerImage(team, ref)
	if err != nil {
		return err
	}
	return o.term.Log.Apply(state.RemoveDockerImage{Team: team, ID: d.ID, Tag: tag})
}
