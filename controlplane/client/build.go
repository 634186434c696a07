package client

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"time"
)

// BuildRequest is the argument of [Client.StartBuild].
type BuildRequest struct {
	Spec TemplateSpec `json:"spec"`
	// NoCache runs every step again.
	NoCache bool `json:"no_cache,omitempty"`
	// Secrets has the values of the Dockerfile's secret mounts, by their IDs. They are in base64 on the wire, and are
	// never stored or returned.
	Secrets map[string][]byte `json:"secrets,omitempty"`
}

// StartBuild builds the template that the spec names, and creates it if there is none. Unlike
// [Client.UpdateTemplate] it builds an unchanged spec too, and so follows a tag that has moved.
//
// POST /warren/v1/builds, 202.
func (c *Client) StartBuild(ctx context.Context, req BuildRequest) (Template, error) {
	return call[Template](ctx, c, http.MethodPost, at("builds"), req)
}

// BuildLog is a part of a build's log.
type BuildLog struct {
	Lines []string `json:"lines"`
	// Complete says that the build has finished, and that no line follows.
	Complete bool `json:"complete"`
}

// FollowBuild gives each line of a build's log to onLine as it comes, and then returns as
// [Client.WaitBuild] does.
//
// GET /warren/v1/templates/{ref}/builds/{id}/log?offset=N&wait=30, 200 with a [BuildLog]. The server
// holds the request until there is a line after the first N, or that many seconds have passed.
func (c *Client) FollowBuild(ctx context.Context, templateRef, buildID string, onLine func(string)) (Build, error) {
	for offset := 0; ; {
		// A server that is shutting down answers at once, and must not be asked in a tight loop.
		earliest := time.After(100 * time.Millisecond)
		r := at("templates", templateRef, "builds", buildID, "log").with("offset", strconv.Itoa(offset)).with("wait", "30")
		log, err := call[BuildLog](ctx, c, http.MethodGet, r, nil)
		if err != nil {
			return Build{}, err
		}
		for _, line := range log.Lines {
			onLine(line)
		}
		if offset += len(log.Lines); log.Complete {
			return c.Build(ctx, templateRef, buildID)
		}
		select {
		case <-earliest:
		case <-ctx.Done():
			return Build{}, ctx.Err()
		}
	}
}

// HasUpload reports whether the team has an upload of that name, for a build that starts soon.
//
// GET /warren/v1/uploads/{name}, 204 or 404.
func (c *Client) HasUpload(ctx context.Context, name string) (bool, error) {
	err := c.do(ctx, http.MethodGet, at("uploads", name), nil, nil)
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// Upload streams a tar or a gzipped tar to the cluster, for [TemplateSpec.Context]. The name is the
// caller's choice, and should be a hash of the files. An upload lasts for a day after its last use.
//
// PUT /warren/v1/uploads/{name}, 204.
func (c *Client) Upload(ctx context.Context, name string, archive io.Reader) error {
	res, err := c.stream(ctx, http.MethodPut, at("uploads", name), archive)
	if err != nil {
		return err
	}
	return res.Body.Close()
}

// Drive is an image's file system, mounted in every sandbox of a template.
type Drive struct {
	// Image is an OCI image's reference. Each build resolves it anew, with the team's stored login.
	Image string `json:"image"`
	// Path is where it is mounted: an absolute path that is not inside another drive's.
	Path string `json:"path"`
	// ReadOnly has the host refuse writes. Otherwise each sandbox writes to a copy of its own.
	ReadOnly bool `json:"read_only,omitempty"`
}
