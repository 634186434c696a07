package api

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// This file serves what Docker endpoints need: pulls, and the team's records of images.

const maxDockerTags = 1000

func (a declaredAPI) dockerRoutes() []route {
	return []route{
		{http.MethodPost, "/pulls", user, withBody(a.pull)},
		{http.MethodPost, "/docker-images", user, withBody(putDockerImage)},
		{http.MethodGet, "/docker-images", user, a.listDockerImages},
		{http.MethodGet, "/docker-images/{ref}", user, a.getDockerImage},
		{http.MethodDelete, "/docker-images/{ref}", user, deleteDockerImage},
	}
}

func wireDockerImage(d state.DockerImage) client.DockerImage {
	return client.DockerImage{
		ID: d.ID, Tags: d.Tags, Source: d.Source, Config: d.Config, Architecture: d.Architecture, SizeBytes: d.SizeBytes,
		Author: d.Author, Comment: d.Comment, CreatedAt: d.CreatedAt,
	}
}

func (a declaredAPI) pull(r request, req client.PullRequest) (reply, error) {
	ref, err := imageref.Parse(req.Image)
	if err != nil {
		return reply{}, invalidf("image: %v", err)
	} else if req.Image == hostrpc.Scratch {
		return reply{}, invalidf("%q stands for no image at all, and cannot be pulled", req.Image)
	}
	if req.RegistryCredentials != nil {
		if err := checkCredentials(ref.Registry, *req.RegistryCredentials); err != nil {
			return reply{}, err
		}
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(a.Stopping, cancel)()

	var begun bool
	send := func(e client.PullEvent) {
		if !begun {
			r.w.Header().Set("Content-Type", "application/json")
		}
		begun = true
		_ = json.NewEncoder(r.w).Encode(e) // a caller that has gone ends ctx
		_ = http.NewResponseController(r.w).Flush()
	}
	lines := 0
	d, err := r.leader.Images.PullDockerImage(ctx, r.team, ref, (*hostrpc.RegistryLogin)(req.RegistryCredentials), func(line string) {
		// The first line comes before the registry is asked, whose refusal should still get a status.
		if lines++; lines > 1 {
			send(client.PullEvent{Progress: line})
		}
	})
	switch {
	case err == nil:
		send(client.PullEvent{Image: new(wireDockerImage(d))})
	case begun:
		send(client.PullEvent{Error: wireError(err)})
	default:
		return reply{}, err
	}
	return reply{}, nil
}

func putDockerImage(r request, w client.DockerImage) (reply, error) {
	switch {
	case !imageref.IsDigest(w.ID):
		return reply{}, invalidf("id is %.100q, and must be sha256: and 64 lower-case hexadecimal digits", w.ID)
	case w.Source == "" || len(w.Source) > imageref.MaxBytes:
		return reply{}, invalidf("source must have 1 to %d bytes", imageref.MaxBytes)
	case len(w.Config) > 0 && !bytes.HasPrefix(w.Config, []byte("{")):
		return reply{}, invalidf("config must be an object")
	}
	if err := checkRange("the number of tags", len(w.Tags), 0, maxDockerTags); err != nil {
		return reply{}, err
	}
	d := state.DockerImage{
		Team: r.team, ID: w.ID, Source: w.Source, Config: w.Config, Architecture: w.Architecture, SizeBytes: w.SizeBytes,
		Author: w.Author, Comment: w.Comment, CreatedAt: w.CreatedAt.UTC(),
	}
	for _, tag := range w.Tags {
		ref, err := imageref.Parse(tag)
		if err != nil {
			return reply{}, invalidf("tags: %v", err)
		} else if ref.Digest != "" {
			return reply{}, invalidf("tags: %q has a digest, which a tag cannot have", tag)
		}
		d.Tags = append(d.Tags, ref.String())
	}
	d, err := r.leader.Images.PutDockerImage(d)
	return ok(wireDockerImage(d)), err
}

func (a declaredAPI) listDockerImages(r request) (reply, error) {
	query := r.URL.Query()
	p, err := parsePaging(query.Get("limit"), query.Get("next_token"))
	if err != nil {
		return reply{}, err
	}
	items, token := page(a.Store.View().Images().DockerImages(r.team, p.after.ID), p.limit, func(state.DockerImage) bool { return true },
		func(d state.DockerImage) state.Position { return state.Position{ID: d.ID} }, wireDockerImage)
	return ok(client.Page[client.DockerImage]{Items: items, NextToken: token}), nil
}

func (a declaredAPI) getDockerImage(r request) (reply, error) {
	d, _, err := a.Store.View().Images().DockerImage(r.team, r.param("ref"))
	return ok(wireDockerImage(d)), err
}

func deleteDockerImage(r request) (reply, error) {
	return noContent, r.leader.Images.RemoveDockerImage(r.team, r.param("ref"))
}
