package images

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/moby/moby/api/types/image"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

func (s *Store) serveRemove(r *engine.Request) error {
	if err := checkPlatforms(r.Query["platforms"]); err != nil {
		return err
	}
	ctx, name := r.Context(), r.Param("name")
	img, err := s.Find(ctx, name)
	if err != nil {
		return err
	}
	ref, _ := imageref.Parse(name) // if it is no tag, it is an ID
	if len(img.record.Tags) > 1 && slices.Contains(img.record.Tags, ref.String()) {
		if err := s.api.DeleteDockerImage(ctx, ref.String()); err != nil {
			return err
		}
		return r.JSON(http.StatusOK, []image.DeleteResponse{{Untagged: familiar(ref.String())}})
	}
	if !r.Bool("force") {
		if len(img.record.Tags) > 1 {
			return engine.Errorf(http.StatusConflict, "conflict: unable to delete %.12s (must be forced) - image is referenced in multiple repositories", hexOf(img.ID))
		}
		users, err := s.users(ctx)
		if err != nil {
			return err
		} else if names := users[img.ID]; len(names) > 0 {
			return engine.Errorf(http.StatusConflict, "conflict: unable to delete %s (must be forced) - container %s is using its referenced image %.12s", name, names[0], hexOf(img.ID))
		}
	}
	removed, err := s.remove(ctx, img)
	if err != nil {
		return err
	}
	return r.JSON(http.StatusOK, removed)
}

// remove deletes an image with its template or snapshot. Its containers live on. The layers of a
// pulled image are the cluster's to evict.
func (s *Store) remove(ctx context.Context, img Image) (removed []image.DeleteResponse, err error) {
	if img.isBuilt() {
		err = s.api.DeleteTemplate(ctx, img.Template)
	} else if img.isCommitted() {
		err = s.api.DeleteSnapshot(ctx, img.Template)
	}
	if err == nil || errors.Is(err, client.ErrNotFound) {
		err = s.api.DeleteDockerImage(ctx, img.ID)
	}
	if err != nil && !errors.Is(err, client.ErrNotFound) {
		return nil, err
	}
	for _, name := range slices.Concat(img.repoTags(), img.repoDigests()) {
		removed = append(removed, image.DeleteResponse{Untagged: name})
	}
	return append(removed, image.DeleteResponse{Deleted: img.ID}), nil
}

func (s *Store) servePrune(r *engine.Request) error {
	ctx := r.Context()
	filters, err := r.Filters("dangling", "label", "label!")
	if err != nil {
		return err
	}
	dangling, err := danglingFilter(filters)
	if err != nil {
		return err
	}
	all, err := s.All(ctx)
	if err != nil {
		return err
	}
	users, err := s.users(ctx)
	if err != nil {
		return err
	}
	var report image.PruneReport
	for _, img := range all {
		if len(img.record.Tags) > 0 && (dangling == nil || *dangling) || len(users[img.ID]) > 0 || !filters.MatchLabels(img.Config.Labels) {
			continue
		}
		if img.isBuilt() {
			// An image gets its tags only once its build is done.
			if t, err := s.api.Template(ctx, img.Template); err == nil && t.Build.Status == client.BuildRunning {
				continue
			}
		}
		removed, err := s.remove(ctx, img)
		if err != nil {
			return err
		}
		report.ImagesDeleted = append(report.ImagesDeleted, removed...)
	}
	return r.JSON(http.StatusOK, report)
}
