package images

import (
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/moby/api/types/image"

	"github.com/warren-vm/warren/cli/docker/engine"
)

func (img Image) repoTags() []string {
	tags := []string{}
	for _, tag := range img.record.Tags {
		tags = append(tags, familiar(tag))
	}
	return tags
}

func (img Image) repoDigests() []string {
	if !img.isPulled() {
		return []string{}
	}
	return []string{familiar(img.Template)}
}

func (s *Store) serveInspect(r *engine.Request) error {
	if err := checkPlatforms(r.Query["platform"]); err != nil {
		return err
	}
	img, err := s.Find(r.Context(), r.Param("name"))
	if err != nil {
		return err
	}
	return r.JSON(http.StatusOK, image.InspectResponse{
		ID: img.ID, RepoTags: img.repoTags(), RepoDigests: img.repoDigests(), Config: &img.Config,
		Author: img.record.Author, Comment: img.record.Comment, Created: img.record.CreatedAt.Format(time.RFC3339Nano),
		Os: "linux", Architecture: img.record.Architecture, Size: img.record.SizeBytes, RootFS: image.RootFS{Type: "layers"},
	})
}

// danglingFilter reads the filter "dangling". It returns nil if that is not set.
func danglingFilter(filters engine.Filters) (*bool, error) {
	values := filters["dangling"]
	if len(values) == 0 {
		return nil, nil
	}
	dangling, err := strconv.ParseBool(values[0])
	if err != nil || len(values) > 1 {
		return nil, engine.Invalid("invalid filter 'dangling=%.100s'", strings.Join(values, ","))
	}
	return &dangling, nil
}

func (s *Store) serveList(r *engine.Request) error {
	filters, err := r.Filters("dangling", "label", "reference")
	if err != nil {
		return err
	}
	if pattern := r.Query.Get("filter"); pattern != "" { // of clients before version 1.25
		filters["reference"] = append(filters["reference"], pattern)
	}
	dangling, err := danglingFilter(filters)
	if err != nil {
		return err
	}
	all, err := s.All(r.Context())
	if err != nil {
		return err
	}
	unwanted := func(name string) bool {
		return !filters.Any("reference", func(pattern string) bool { return matchReference(pattern, name) })
	}
	summaries := []image.Summary{}
	for _, img := range all {
		tags, digests := slices.DeleteFunc(img.repoTags(), unwanted), slices.DeleteFunc(img.repoDigests(), unwanted)
		switch {
		case !filters.MatchLabels(img.Config.Labels):
		case dangling != nil && *dangling != (len(img.record.Tags) == 0):
		case len(filters["reference"]) > 0 && len(tags)+len(digests) == 0:
		default:
			if len(tags)+len(digests) == 0 && !r.AtLeast(43) {
				tags, digests = []string{"<none>:<none>"}, []string{"<none>@<none>"}
			}
			// To Docker's clients, -1 means "not counted".
			summaries = append(summaries, image.Summary{
				ID: img.ID, RepoTags: tags, RepoDigests: digests, Labels: img.Config.Labels,
				Created: max(0, img.record.CreatedAt.Unix()), Size: img.record.SizeBytes, SharedSize: -1, Containers: -1,
			})
		}
	}
	return r.JSON(http.StatusOK, summaries)
}

// matchReference reports whether a pattern matches a name, with or without its tag or digest.
func matchReference(pattern, name string) bool {
	repository, _, hasDigest := strings.Cut(name, "@")
	if !hasDigest {
		repository = name[:strings.LastIndexByte(name, ':')]
	}
	whole, _ := path.Match(pattern, name) // a malformed pattern matches nothing
	bare, _ := path.Match(pattern, repository)
	return whole || bare
}
