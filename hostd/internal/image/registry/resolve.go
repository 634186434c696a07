package registry

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// Limits on what describes an image.
const (
	MaxLayers        = 256
	maxDocumentBytes = 4 << 20
	maxSettingsBytes = 256 << 10
	// maxKeptBytes bounds the indexes and the manifest that Resolve returns for the next look-up.
	maxKeptBytes   = 256 << 10
	maxIndexDepth  = 4
	parallelChecks = 8
)

var manifestTypes = strings.Join([]string{
	string(types.OCIImageIndex), string(types.OCIManifestSchema1), string(types.DockerManifestList), string(types.DockerManifestSchema2),
}, ", ")

// document is a manifest or an index. The media type is optional in both.
type document struct {
	SchemaVersion int             `json:"schemaVersion"`
	Manifests     []v1.Descriptor `json:"manifests"`
	Config        v1.Descriptor   `json:"config"`
	Layers        []v1.Descriptor `json:"layers"`
}

// configFile leaves out the fields that Warren has no use for, which old tools fill in many ways.
type configFile struct {
	OS           string `json:"os"`
	Architecture string `json:"architecture"`
	Config       struct {
		Env, Shell, Entrypoint, Cmd, OnBuild []string
		User, WorkingDir                     string
	} `json:"config"`
	RootFS struct {
		DiffIDs []string `json:"diff_ids"`
	} `json:"rootfs"`
	// shown holds what is only passed on to users.
	shown struct {
		Config  json.RawMessage `json:"config"`
		Created any             `json:"created"`
	}
}

// Resolve returns the image for this host's platform, having checked that the login reaches the
// blob of every layer. known is the Manifests of an earlier result, which it does not download again.
func (c *Client) Resolve(ctx context.Context, src hostrpc.ImageSource, known ...[]byte) (img hostrpc.Image, err error) {
	err = c.each(ctx, src, func(ref imageref.Ref, s *session) error {
		if img, err = s.resolve(ctx, ref, known); err != nil {
			return err
		}
		return s.reach(ctx, slices.Concat(img.Layers, img.Overlaybd))
	})
	return img, err
}

func (s *session) resolve(ctx context.Context, ref imageref.Ref, known [][]byte) (img hostrpc.Image, err error) {
	var m document
	manifests := newManifestReader(s, known)
	if m, img.Digest, err = manifests.top(ctx, ref.Identifier()); err != nil {
		return img, err
	}
	for depth := 0; m.Manifests != nil; depth++ {
		if depth == maxIndexDepth {
			return img, refuse(ErrFormat, "its indexes are nested more than %d deep", maxIndexDepth)
		}
		chosen, err := choose(m.Manifests)
		if err != nil {
			return img, err
		}
		if m, err = manifests.child(ctx, chosen.Digest.String()); err != nil {
			return img, err
		}
	}
	if len(slices.Concat(manifests.read...)) <= maxKeptBytes {
		img.Manifests = manifests.read
	}
	switch {
	case m.SchemaVersion != 2:
		return img, refuse(ErrFormat, "its manifest has schema version %d; push it again with a current tool", m.SchemaVersion)
	case !m.Config.MediaType.IsConfig():
		return img, refuse(ErrFormat, "it is an artifact of type %.100q, not a container image", m.Config.MediaType)
	case len(m.Layers) > MaxLayers:
		return img, refuse(ErrFormat, "it has %d layers, and the limit is %d", len(m.Layers), MaxLayers)
	}
	config, err := s.readConfig(ctx, m.Config.Digest.String())
	if err != nil {
		return img, err
	}
	if config.OS != "" && config.OS != "linux" || config.Architecture != "" && config.Architecture != runtime.GOARCH {
		return img, refuse(ErrPlatform, "it is for %.50q, and this host runs linux/%s", config.OS+"/"+config.Architecture, runtime.GOARCH)
	}
	if img.Overlaybd, err = overlaybdLayers(m.Layers); err == nil && img.Overlaybd == nil {
		img.Layers, err = layersOf(m.Layers, config.RootFS.DiffIDs)
	}
	if err != nil {
		return img, err
	}
	img.OCIConfig = config.shown.Config
	img.Created, _ = time.Parse(time.RFC3339, fmt.Sprint(config.shown.Created)) // a malformed time is no reason to refuse an image
	img.Config, err = config.settings()
	return img, err
}

// choose picks the manifest for this host's platform in its plainest variant. Attestations claim
// the platform unknown/unknown, or none.
func choose(manifests []v1.Descriptor) (v1.Descriptor, error) {
	var offered []string
	var unlabelled []v1.Descriptor
	for _, d := range manifests {
		switch p := d.Platform; {
		case d.Annotations["vnd.docker.reference.type"] != "" || !d.MediaType.IsImage() && !d.MediaType.IsIndex():
		case p == nil:
			if d.ArtifactType == "" || types.MediaType(d.ArtifactType).IsConfig() {
				unlabelled = append(unlabelled, d)
			}
		case p.OS == "linux" && p.Architecture == runtime.GOARCH && slices.Contains([]string{"", "v1", "v2", "v8"}, p.Variant):
			if p.Variant != "v2" {
				return d, nil
			}
			unlabelled = slices.Insert(unlabelled, 0, d)
		case p.OS != "unknown":
			offered = append(offered, p.String())
		}
	}
	if len(unlabelled) > 0 {
		return unlabelled[0], nil // its configuration is checked
	}
	return v1.Descriptor{}, refuse(ErrPlatform, "it is for %.300q, and this host runs linux/%s", strings.Join(offered, ", "), runtime.GOARCH)
}

func layersOf(blobs []v1.Descriptor, diffIDs []string) ([]hostrpc.ImageLayer, error) {
	if len(blobs) != len(diffIDs) {
		return nil, refuse(ErrFormat, "its manifest lists %d layers and its configuration %d", len(blobs), len(diffIDs))
	}
	layers := make([]hostrpc.ImageLayer, len(blobs))
	for i, d := range blobs {
		layers[i] = hostrpc.ImageLayer{Digest: d.Digest.String(), Bytes: d.Size, DiffID: diffIDs[i]}
		switch {
		case !d.MediaType.IsLayer() && d.MediaType != "application/vnd.docker.image.rootfs.diff.tar.zstd":
			return nil, refuse(ErrFormat, "layer %d has the type %.100q, and is not a plain, gzip or zstd tar", i+1, d.MediaType)
		case !imageref.IsDigest(layers[i].Digest) || !imageref.IsDigest(diffIDs[i]) || d.Size < 0:
			return nil, refuse(ErrFormat, "layer %d lacks a size, a SHA-256 digest or a SHA-256 diff ID", i+1)
		}
	}
	return layers, nil
}

func (f configFile) settings() (hostrpc.ImageConfig, error) {
	c := f.Config
	settings := hostrpc.ImageConfig{
		Env: map[string]string{}, User: c.User, Workdir: c.WorkingDir, Shell: c.Shell, Entrypoint: c.Entrypoint, Cmd: c.Cmd, OnBuild: c.OnBuild,
	}
	if c.WorkingDir != "" && !strings.HasPrefix(c.WorkingDir, "/") {
		settings.Workdir = "/" + c.WorkingDir
	}
	for _, entry := range c.Env {
		if key, value, ok := strings.Cut(entry, "="); ok && key != "" {
			settings.Env[key] = value
		}
	}
	if strings.ContainsRune(strings.Join(c.Env, "")+c.User+c.WorkingDir, 0) {
		return settings, refuse(ErrFormat, "its ENV, USER or WORKDIR holds a NUL byte")
	}
	if encoded, _ := json.Marshal(settings); len(encoded) > maxSettingsBytes {
		return settings, refuse(ErrFormat, "its variables and commands take %d bytes, and the limit is %d", len(encoded), maxSettingsBytes)
	}
	return settings, nil
}

func checkDigest(kind, digest string) error {
	if !imageref.IsDigest(digest) {
		return refuse(ErrFormat, "it refers to a %s by %.150q, which is not a SHA-256 digest", kind, digest)
	}
	return nil
}

// readConfig downloads a configuration. It can hold secrets, so every login has to get it from the registry.
func (s *session) readConfig(ctx context.Context, digest string) (config configFile, _ error) {
	if err := checkDigest("blob", digest); err != nil {
		return config, err
	}
	data, err := s.get(ctx, "blob", digest)
	if err != nil {
		return config, err
	}
	err = cmp.Or(unmarshal("blob", digest, data, &config), unmarshal("blob", digest, data, &config.shown))
	return config, err
}

// get downloads a manifest or a small blob.
func (s *session) get(ctx context.Context, kind, id string) ([]byte, error) {
	res, err := s.request(ctx, http.MethodGet, kind, id, http.Header{"Accept": {manifestTypes}})
	if err != nil {
		return nil, err
	}
	defer res.Body.Close()
	data, err := io.ReadAll(io.LimitReader(res.Body, maxDocumentBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxDocumentBytes {
		return nil, refuse(ErrFormat, "%s %s is larger than %d bytes", kind, id, maxDocumentBytes)
	}
	if digest := digestOf(data); imageref.IsDigest(id) && digest != id {
		return nil, refuse(ErrDigest, "%s sent %s for %s %s", s.host, digest, kind, id)
	}
	return data, nil
}

func unmarshal(kind, id string, data []byte, into any) error {
	if err := json.Unmarshal(data, into); err != nil {
		return refuse(ErrFormat, "%s %s is malformed: %.200s", kind, id, err)
	}
	return nil
}

func (s *session) reach(ctx context.Context, layers []hostrpc.ImageLayer) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelChecks)
	for _, l := range layers {
		g.Go(func() error {
			res, err := s.request(ctx, http.MethodHead, "blob", l.Digest, nil)
			if err != nil && ctx.Err() == nil {
				// A registry may redirect to a URL that is signed for GET alone.
				res, err = s.request(ctx, http.MethodGet, "blob", l.Digest, http.Header{"Range": {"bytes=0-0"}})
			}
			if err != nil {
				return err
			}
			return res.Body.Close()
		})
	}
	return g.Wait()
}
