package state

import (
	"iter"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Image says what one team's reference resolved to. There can be millions, so it holds hashes and
// Unix times, and its stored form is at most 256 bytes. It can be evicted at any time.
type Image struct {
	// ID is a hash of the team and the reference.
	ID   string `json:"id"`
	Team string `json:"team"`
	// Content is a hash of the team, the layers and the settings. The captures that name it live for
	// as long as an image has it.
	Content string `json:"content"`
	// Layer is the key of the top layer.
	Layer string `json:"layer"`
	// Checked, in milliseconds, is when the registry was last asked. Used, in seconds, lags behind
	// the last use by up to an hour.
	Checked int64 `json:"checked"`
	Used    int64 `json:"used"`
}

// ImageLayer is a disk with a chain of OCI layers on it, shared by all teams. Its parent lives for
// as long as it does.
type ImageLayer struct {
	// Key is a hash of the parent's key and the diff ID. The empty disk's is one of the converter's version.
	Key     string `json:"key"`
	Team    string `json:"team"`
	Parent  string `json:"parent,omitempty"`
	Capture string `json:"capture"`
	// Proofs are hashes of a registry and a blob's digest, for the latest blobs that were downloaded
	// from there and found to hold this layer. Whoever reaches one of those has its content anyway.
	Proofs []string `json:"proofs,omitempty"`
}

// RegistryLogin is a team's credentials for one registry.
type RegistryLogin struct {
	Team      string                `json:"team"`
	Registry  string                `json:"registry"`
	Login     hostrpc.RegistryLogin `json:"login"`
	UpdatedAt time.Time             `json:"updated_at"`
	// Sealed is the whole login, encrypted, and Login then has only the username. Version 1 lacks it.
	Sealed []byte `json:"sealed,omitempty"`
}

// PullOptions say how one build gets its image.
type PullOptions struct {
	// Login, if set, takes the place of the team's.
	Login *hostrpc.RegistryLogin
	// Again builds even if the recipe has not changed, since a tag can have moved.
	Again bool
}

const (
	byContent = "content"
	byUse     = "use"
)

var (
	imageLayers = table[ImageLayer]{name: "image_layer", codec: newCodec[ImageLayer](), id: func(l *ImageLayer) string { return l.Key }, indexes: map[string]func(*ImageLayer) []string{
		byParent:  func(l *ImageLayer) []string { return []string{l.Parent} },
		byCapture: func(l *ImageLayer) []string { return []string{l.Capture} },
	}}

	registryLogins = table[RegistryLogin]{name: "registry_login", id: func(l *RegistryLogin) string { return key(l.Team, l.Registry) }}
)

// Captures returns the disk of an image's content, and what AddImageCapture has recorded for it.
func (v ImageView) Captures(content string) (disk Capture, booted []Capture) {
	for c := range captures.where(v.txn, byContent, content) {
		if c.DiskOnly {
			disk = c
		} else {
			booted = append(booted, c)
		}
	}
	return disk, booted
}

// Layer returns one layer.
func (v ImageView) Layer(key string) (ImageLayer, bool) { return imageLayers.first(v.txn, byID, key) }

// Layers yields all layers.
func (v ImageView) Layers() iter.Seq[ImageLayer] { return imageLayers.under(v.txn, byID, "") }

// LayerInUse reports whether an image or another layer lies on the layer.
func (v ImageView) LayerInUse(key string) bool {
	return v.counted(layerCounter(key)) > 0 || imageLayers.has(v.txn, byParent, key)
}

func (v ImageView) holds(c Capture) bool {
	return imageLayers.has(v.txn, byCapture, c.ID) || c.Image != "" && v.counted(contentCounter(c.Image)) > 0
}

// Login returns the team's credentials for a registry.
func (v ImageView) Login(team, registry string) (RegistryLogin, bool) {
	return registryLogins.first(v.txn, byID, key(team, registry))
}

// Logins yields the team's credentials, by registry.
func (v ImageView) Logins(team string) iter.Seq[RegistryLogin] {
	return registryLogins.under(v.txn, byID, team+"/")
}
