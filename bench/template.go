package bench

import (
	"context"
	"errors"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/imagetest"
)

// build makes a template, and says how long that took.
func (r *run) build(ctx context.Context, spec client.TemplateSpec) (client.Template, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	began := time.Now()
	template, err := r.api.CreateTemplate(ctx, spec)
	if err != nil {
		return template, 0, err
	}
	build, err := r.api.WaitBuild(ctx, template.ID, template.Build.ID)
	if err == nil && build.Status != client.BuildReady {
		err = errors.New(build.Failure)
	}
	return template, time.Since(began), err
}

// buildImage is build from an image of the layers, in a registry that lasts as long as the call.
func (r *run) buildImage(ctx context.Context, spec client.TemplateSpec, layers []imagetest.Layer) (client.Template, time.Duration, error) {
	registry := new(imagetest.Memory)
	registry.Put(spec.Name+":1", imagetest.Image{Layers: layers}.Manifest())
	address, stop, err := serve(registry)
	if err != nil {
		return client.Template{}, 0, err
	}
	defer stop()
	spec.Image = address + "/" + spec.Name + ":1"
	return r.build(ctx, spec)
}
