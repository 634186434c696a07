package docker

import (
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/cli/docker/images"
)

// This file joins containers and images.

func (s *Server) commitRoutes() []engine.Route {
	return []engine.Route{{Method: http.MethodPost, Path: "/commit", Serve: s.commit}}
}

func (s *Server) imageFor(ctx context.Context, name string) (images.Image, error) {
	return s.images.Find(ctx, name)
}

// imagesInUse returns the names of each image's containers.
func (s *Server) imagesInUse(ctx context.Context) (map[string][]string, error) {
	all, err := s.containers.all(ctx)
	users := map[string][]string{}
	for _, c := range all {
		users[c.ImageID] = append(users[c.ImageID], c.Name)
	}
	return users, err
}

func (s *Server) commit(r *engine.Request) error {
	var given container.Config
	if err := r.Decode(&given); err != nil {
		return err
	}
	c, err := s.containers.find(r.Context(), r.Query.Get("container"))
	if err != nil {
		return err
	}
	env, err := s.containers.env(r.Context(), c)
	if err != nil {
		return err
	}
	env = maps.Collect(maps.All(env)) // it may be nil
	for _, pair := range given.Env {
		name, value, _ := strings.Cut(pair, "=")
		env[name] = value
	}
	config, err := imageConfig(c.Config, given)
	if err != nil {
		return err
	}
	config.Env = nil
	for _, name := range slices.Sorted(maps.Keys(env)) {
		config.Env = append(config.Env, name+"="+env[name])
	}
	id, err := s.images.Commit(r.Context(), images.Commit{
		SandboxID: c.Sandbox.ID, ParentID: c.ImageID, Config: config, Changes: r.Query["changes"],
		Repository: r.Query.Get("repo"), Tag: r.Query.Get("tag"), Author: r.Query.Get("author"), Comment: r.Query.Get("comment"),
	})
	if err != nil {
		return err
	}
	return r.JSON(http.StatusCreated, container.CommitResponse{ID: id})
}

// imageConfig keeps the part of containers' configurations that an image has. What a later one sets
// replaces an earlier one's, except that labels, ports and volumes add up.
func imageConfig(layers ...container.Config) (config dockerspec.DockerOCIImageConfig, _ error) {
	// The two types have the same names in JSON, and an image's leaves out what is empty.
	convert := func(from, to any) error {
		data, err := json.Marshal(from)
		if err != nil {
			return err
		}
		return json.Unmarshal(data, to)
	}
	for _, layer := range layers {
		var set dockerspec.DockerOCIImageConfig
		if err := convert(layer, &set); err != nil {
			return config, err
		}
		if err := convert(set, &config); err != nil {
			return config, err
		}
	}
	return config, nil
}
