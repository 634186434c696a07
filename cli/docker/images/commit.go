package images

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
)

// Commit describes the image to make of a container.
type Commit struct {
	SandboxID string
	// ParentID is the ID of the container's image.
	ParentID string
	Config   dockerspec.DockerOCIImageConfig
	// Changes are instructions of a Dockerfile that change Config.
	Changes []string
	// Repository and Tag may be empty.
	Repository, Tag string
	Author, Comment string
}

// Commit takes a snapshot of a sandbox's disk, and returns the ID of its image. Without the memory,
// a container of the image boots, and so has none of this one's processes.
func (s *Store) Commit(ctx context.Context, c Commit) (string, error) {
	record := client.DockerImage{ID: fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(rand.Text()))), Author: c.Author, Comment: c.Comment, Architecture: Architecture}
	if c.Repository != "" {
		tag, err := parseTag(c.Repository, c.Tag)
		if err != nil {
			return "", err
		}
		record.Tags = []string{tag}
	}
	changes, err := parseInstructions(c.Changes)
	if err != nil {
		return "", engine.Invalid("a change is malformed: %v", err)
	}
	settings := newSettings(c.Config, parser.DefaultEscapeToken)
	settings.ownCmd = true // Docker keeps the container's command when a change sets the entrypoint
	for _, change := range changes {
		if known, err := settings.apply(change); err != nil {
			return "", engine.Invalid("a change is malformed: %v", err)
		} else if !known {
			return "", engine.Invalid("%s is not a valid change command", strings.ToUpper(change.Name()))
		}
	}
	parent, _ := s.Find(ctx, c.ParentID) // it only gives the size, and may have been removed
	record.Source, record.Config, record.SizeBytes = sourceName(commitPrefix, record.ID), settings.encoded(), parent.record.SizeBytes

	// A client that leaves must not leave a snapshot without a record.
	ctx = context.WithoutCancel(ctx)
	snapshot, err := s.api.CreateSnapshot(ctx, c.SandboxID, client.CreateSnapshotRequest{Name: record.Source, DiskOnly: true})
	if err != nil {
		return "", err
	}
	record.CreatedAt = snapshot.CreatedAt
	if _, err := s.api.PutDockerImage(ctx, record); err != nil {
		return "", errors.Join(err, s.api.DeleteSnapshot(ctx, snapshot.ID))
	}
	return record.ID, nil
}
