package docker

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/contract/envd"
)

func (s *Server) archiveRoutes() []engine.Route {
	const path = "/containers/{name:.+}/archive"
	return []engine.Route{
		{Method: http.MethodHead, Path: path, Serve: s.getArchive},
		{Method: http.MethodGet, Path: path, Serve: s.getArchive},
		{Method: http.MethodPut, Path: path, Serve: s.putArchive},
		{Method: http.MethodGet, Path: "/containers/{name:.+}/export", Serve: s.export},
	}
}

func (s *Server) archiveTarget(r *engine.Request) (c *box, path string, err error) {
	if path = r.Query.Get("path"); path == "" {
		return nil, "", engine.Invalid("bad parameter: path cannot be empty")
	}
	c, err = s.containers.find(r.Context(), r.Param("name"))
	return c, path, err
}

// explainFile words the failure of a call about a path.
func (s *Server) explainFile(r *engine.Request, c *box, path string, err error) error {
	if errors.Is(err, envd.NotFound) {
		return engine.Errorf(http.StatusNotFound, "Could not find the file %.4096s in container %s", path, r.Param("name"))
	}
	return s.containers.explain(r.Context(), c, err)
}

func (s *Server) getArchive(r *engine.Request) error {
	c, path, err := s.archiveTarget(r)
	if err != nil {
		return err
	}
	stat, err := c.Agent.Lstat(r.Context(), path)
	if err != nil {
		return s.explainFile(r, c, path, err)
	}
	described, err := json.Marshal(container.PathStat{Name: stat.Name, Size: stat.Size, Mode: stat.Mode, Mtime: stat.ModTime, LinkTarget: stat.LinkTarget})
	if err != nil {
		return err
	}
	r.W.Header().Set("X-Docker-Container-Path-Stat", base64.StdEncoding.EncodeToString(described))
	if r.Method == http.MethodHead {
		return r.Status(http.StatusOK)
	}
	return s.sendArchive(r, c, path)
}

func (s *Server) export(r *engine.Request) error {
	c, err := s.containers.find(r.Context(), r.Param("name"))
	if err != nil {
		return err
	}
	return s.sendArchive(r, c, "/.")
}

func (s *Server) sendArchive(r *engine.Request, c *box, path string) error {
	archive, err := c.Agent.ReadArchive(r.Context(), path)
	if err != nil {
		return s.explainFile(r, c, path, err)
	}
	defer archive.Close()
	if _, err := io.Copy(r.Begin("application/x-tar"), archive); err != nil {
		if r.Context().Err() == nil {
			s.log.Warn("an archive broke off", "container", c.Name, "path", path, "error", err)
		}
		panic(http.ErrAbortHandler) // a clean end would pass for the whole archive
	}
	return nil
}

func (s *Server) putArchive(r *engine.Request) error {
	// A client that is cut off while it sends sees a broken pipe, and not the error.
	defer func() { _, _ = io.Copy(io.Discard, r.Body) }()
	c, path, err := s.archiveTarget(r)
	if err != nil {
		return err
	}
	archive, err := r.Archive()
	if err != nil {
		return err
	}
	options := envd.ExtractOptions{KeepKinds: r.Bool("noOverwriteDirNonDir")}
	if r.Bool("copyUIDGID") {
		options.Owner = c.Config.User
	}
	// The struct hides Close, which the transport would call.
	if err := c.Agent.Extract(r.Context(), path, struct{ io.Reader }{archive}, options); err != nil {
		return s.explainFile(r, c, path, err)
	}
	return r.Status(http.StatusOK)
}
