// Package images serves the images of the Docker endpoint.
//
// An image is a record in the cluster, which the team's endpoints share. Its source is what
// sandboxes start from: a registry's image by its digest, the template of a build, or the snapshot of a commit.
package images

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// Architecture is that of all hosts.
const Architecture = "amd64"

// The template of a build and the snapshot of a commit are named by one of these and the image's ID.
const (
	buildPrefix  = "docker-build-"
	commitPrefix = "docker-commit-"
)

// Store is safe for concurrent use.
type Store struct {
	api *client.Client
	// users returns the names of the containers of each image, by the image's ID.
	users func(context.Context) (map[string][]string, error)
}

// NewStore returns the images of the client's team.
func NewStore(api *client.Client, users func(context.Context) (map[string][]string, error)) *Store {
	return &Store{api: api, users: users}
}

// Routes lists the routes of images.
func (s *Store) Routes() []engine.Route {
	return []engine.Route{
		{Method: http.MethodPost, Path: "/auth", Serve: serveLogin},
		{Method: http.MethodPost, Path: "/images/create", Serve: s.servePull},
		{Method: http.MethodPost, Path: "/build", Serve: s.serveBuild},
		{Method: http.MethodGet, Path: "/images/json", Serve: s.serveList},
		{Method: http.MethodGet, Path: "/images/{name:.+}/json", Serve: s.serveInspect},
		{Method: http.MethodPost, Path: "/images/{name:.+}/tag", Serve: s.serveTag},
		{Method: http.MethodPost, Path: "/images/prune", Serve: s.servePrune},
		{Method: http.MethodDelete, Path: "/images/{name:.+}", Serve: s.serveRemove},
	}
}

// Image is what a container needs of an image.
type Image struct {
	ID string
	// Template is what a sandbox is created from.
	Template string
	Config   dockerspec.DockerOCIImageConfig
	// SetEnv says that a sandbox has Config.Env only if it is given that.
	SetEnv bool

	record client.DockerImage
}

func fromRecord(record client.DockerImage) (Image, error) {
	img := Image{ID: record.ID, Template: record.Source, record: record}
	img.SetEnv = img.isCommitted()
	if len(record.Config) > 0 {
		if err := json.Unmarshal(record.Config, &img.Config); err != nil {
			return img, fmt.Errorf("the configuration of image %s is malformed: %w", record.ID, err)
		}
	}
	return img, nil
}

func sourceName(prefix, id string) string { return fmt.Sprintf("%s%.40s", prefix, hexOf(id)) }
func hexOf(id string) string              { return strings.TrimPrefix(id, "sha256:") }

// An image owns a template or a snapshot only if that is named after it, so that no record can make
// `docker rmi` delete another.
func (img Image) isBuilt() bool     { return img.Template == sourceName(buildPrefix, img.ID) }
func (img Image) isCommitted() bool { return img.Template == sourceName(commitPrefix, img.ID) }
func (img Image) isPulled() bool    { return strings.Contains(img.Template, "@") }

// Find returns the image with that tag, digest or ID. It asks no registry.
func (s *Store) Find(ctx context.Context, name string) (Image, error) {
	record, err := s.api.DockerImage(ctx, name)
	if errors.Is(err, client.ErrNotFound) {
		if ref, err := imageref.Parse(name); err == nil {
			name = familiar(ref.String())
		}
		return Image{}, engine.Errorf(http.StatusNotFound, "No such image: %.600s", name)
	} else if err != nil {
		return Image{}, err
	}
	return fromRecord(record)
}

// All returns the images, the newest first.
func (s *Store) All(ctx context.Context) ([]Image, error) {
	records, err := s.api.DockerImages(ctx)
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(records, func(a, b client.DockerImage) int { return b.CreatedAt.Compare(a.CreatedAt) })
	all := make([]Image, len(records))
	for i, record := range records {
		all[i], _ = fromRecord(record) // a malformed one must not hide the others, and Find reports it
	}
	return all, nil
}

// familiar shortens a full name as Docker shows it.
func familiar(name string) string {
	if short, ok := strings.CutPrefix(name, imageref.DockerHub+"/library/"); ok && !strings.Contains(short, "/") {
		return short
	}
	return strings.TrimPrefix(name, imageref.DockerHub+"/")
}

// parseTag returns the full spelling of a name that an image is to get. A tag, if given, replaces the name's own.
func parseTag(name, tag string) (string, error) {
	ref, err := imageref.Parse(name)
	if err == nil && tag != "" && ref.Digest == "" {
		ref, err = imageref.Parse(ref.Registry + "/" + ref.Repository + ":" + tag)
	}
	switch {
	case err != nil:
		return "", engine.Invalid("invalid reference format: %v", err)
	case ref.Digest != "":
		return "", engine.Invalid("refusing to create a tag with a digest reference")
	case ref.Repository == "library/sha256":
		return "", engine.Invalid("refusing to create an ambiguous tag using digest algorithm as name")
	}
	return ref.String(), nil
}

// CheckPlatform refuses a platform other than the hosts'. Empty means theirs.
func CheckPlatform(platform string) error {
	if slices.Contains([]string{"", "linux", Architecture, "x86_64", "linux/" + Architecture, "linux/x86_64", "linux/amd64/v1"}, strings.ToLower(platform)) {
		return nil
	}
	return engine.Unsupported(fmt.Sprintf("the platform %.100q", platform), "Its hosts run linux/"+Architecture+".")
}

// checkPlatforms is CheckPlatform for the routes that take platforms as JSON.
func checkPlatforms(values []string) error {
	for _, text := range values {
		var p struct{ OS, Architecture, Variant string }
		if err := json.Unmarshal([]byte(cmp.Or(text, "{}")), &p); err != nil {
			return engine.Invalid("the platform is malformed: %.200v", err)
		}
		if err := CheckPlatform(path.Join(p.OS, p.Architecture, p.Variant)); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) serveTag(r *engine.Request) error {
	tag, err := parseTag(r.Query.Get("repo"), r.Query.Get("tag"))
	if err != nil {
		return err
	}
	img, err := s.Find(r.Context(), r.Param("name"))
	if err != nil {
		return err
	}
	img.record.Tags = []string{tag}
	if _, err := s.api.PutDockerImage(r.Context(), img.record); err != nil {
		return err
	}
	return r.Status(http.StatusCreated)
}
