package client

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"
)

// DockerImage is an image as Docker's clients see it. The team's Docker endpoints share these
// records. A record does not keep its source from being evicted or deleted.
type DockerImage struct {
	// ID is "sha256:" and 64 hexadecimal digits. For a pulled image, it is the registry's digest.
	ID string `json:"id"`
	// Tags are names such as "docker.io/library/python:3.12". Each belongs to at most one image.
	Tags []string `json:"tags,omitempty"`
	// Source is what sandboxes start from: an image's reference with a digest, a template or a snapshot.
	Source string `json:"source"`
	// Config is the object "config" of an OCI image's configuration, with Cmd, Env, Labels and so on.
	Config json.RawMessage `json:"config,omitempty"`
	// Architecture is named as in Go, such as "amd64".
	Architecture string `json:"architecture,omitempty"`
	// SizeBytes adds up the layers as a registry stores them.
	SizeBytes int64     `json:"size_bytes,omitempty"`
	Author    string    `json:"author,omitempty"`
	Comment   string    `json:"comment,omitempty"`
	CreatedAt time.Time `json:"created_at,omitzero"`
}

// PullRequest is the argument of [Client.Pull].
type PullRequest struct {
	// Image is an OCI image's reference.
	Image string `json:"image"`
	// RegistryCredentials take the place of the team's for this pull. They are never stored.
	RegistryCredentials *RegistryCredentials `json:"registry_credentials,omitempty"`
}

// PullEvent is one line of the reply to a pull. It has one field set, and the last has the image or the error.
type PullEvent struct {
	// Progress is for people.
	Progress string       `json:"progress,omitempty"`
	Image    *DockerImage `json:"image,omitempty"`
	Error    *Error       `json:"error,omitempty"`
}

// Pull asks the registry what a reference means now, converts the layers that the cluster lacks, and
// records the result as a [DockerImage]. The pull is abandoned if the caller goes away.
//
// POST /warren/v1/pulls, 200 with a [PullEvent]. The reply has one of those on each line, and begins
// once the registry has answered for the image.
func (c *Client) Pull(ctx context.Context, onProgress func(line string), req PullRequest) (DockerImage, error) {
	body, err := json.Marshal(req)
	if err != nil {
		return DockerImage{}, fmt.Errorf("encode the pull: %w", err)
	}
	res, err := c.stream(ctx, http.MethodPost, at("pulls"), bytes.NewReader(body))
	if err != nil {
		return DockerImage{}, err
	}
	defer res.Body.Close()
	for events := json.NewDecoder(io.LimitReader(res.Body, maxReplyBytes)); ; {
		var e PullEvent
		switch err := events.Decode(&e); {
		case err != nil:
			return DockerImage{}, fmt.Errorf("the pull of %s broke off: %w", req.Image, err)
		case e.Error != nil:
			return DockerImage{}, e.Error
		case e.Image != nil:
			return *e.Image, nil
		case onProgress != nil:
			onProgress(e.Progress)
		}
	}
}

// PutDockerImage adds or replaces the record with that ID. The image keeps the tags that it had, and
// takes the given ones from any other image.
//
// POST /warren/v1/docker-images, 200.
func (c *Client) PutDockerImage(ctx context.Context, img DockerImage) (DockerImage, error) {
	return call[DockerImage](ctx, c, http.MethodPost, at("docker-images"), img)
}

// DockerImage finds an image by a tag, its ID, or a beginning of its ID that no other has.
//
// GET /warren/v1/docker-images/{ref}, 200.
func (c *Client) DockerImage(ctx context.Context, ref string) (DockerImage, error) {
	return call[DockerImage](ctx, c, http.MethodGet, at("docker-images", ref), nil)
}

// DockerImages returns the team's images, by ID.
//
// GET /warren/v1/docker-images?limit=&next_token=, 200 with a [Page].
func (c *Client) DockerImages(ctx context.Context) ([]DockerImage, error) {
	return list[DockerImage](ctx, c, at("docker-images"))
}

// DeleteDockerImage removes a tag from its image or, given an ID, the whole record. The source stays.
//
// DELETE /warren/v1/docker-images/{ref}, 204.
func (c *Client) DeleteDockerImage(ctx context.Context, ref string) error {
	return c.do(ctx, http.MethodDelete, at("docker-images", ref), nil, nil)
}
