package state

import (
	"slices"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Bounds that are part of what a stored log means.
const (
	maxProofs         = 8
	MaxRegistryLogins = 256
)

// ErrImageGone refuses a command about an image or a layer that was evicted. Pulling again mends it.
var ErrImageGone = rpc.Errorf(rpc.Busy, "the image was evicted or replaced while it was being prepared")

// PutImageLayer records a converted layer. Without a capture, it adds a proof to a known one.
type PutImageLayer struct {
	Key     string  `json:"key"`
	Parent  string  `json:"parent,omitempty"`
	Proof   string  `json:"proof,omitempty"`
	Capture Capture `json:"capture,omitzero"`
}

func (c PutImageLayer) apply(tx *tx) error {
	layer, known := tx.view().Images().Layer(c.Key)
	if !known {
		if c.Capture.ID == "" || c.Parent != "" && !imageLayers.has(tx.txn, byID, c.Parent) {
			return ErrImageGone
		}
		layer = ImageLayer{Key: c.Key, Team: SystemTeam, Parent: c.Parent, Capture: c.Capture.ID}
		tx.addCapture(c.Capture)
	}
	if c.Proof != "" && !slices.Contains(layer.Proofs, c.Proof) {
		layer.Proofs = append(slices.Clone(layer.Proofs[max(0, len(layer.Proofs)+1-maxProofs):]), c.Proof)
	}
	imageLayers.put(tx.txn, layer)
	return nil
}

// EvictImageLayers removes, in order, those of the layers that nothing lies on.
type EvictImageLayers struct {
	Keys []string `json:"keys"`
}

func (c EvictImageLayers) apply(tx *tx) error {
	for _, key := range c.Keys {
		if layer, ok := tx.view().Images().Layer(key); ok && !tx.view().Images().LayerInUse(key) {
			tx.dropped = append(tx.dropped, layer.Capture)
			imageLayers.delete(tx.txn, layer)
		}
	}
	return nil
}

// PutImage records what references have resolved to. They all have the same content.
type PutImage struct {
	Images []Image `json:"images"`
	// Disk has no ID if the content has a disk already.
	Disk Capture `json:"disk,omitzero"`
}

func (c PutImage) apply(tx *tx) error {
	if c.Disk.ID != "" {
		tx.addCapture(c.Disk)
	}
	for _, img := range c.Images {
		if disk, _ := tx.view().Images().Captures(img.Content); disk.ID == "" || !imageLayers.has(tx.txn, byID, img.Layer) {
			return ErrImageGone
		}
		// Of two pulls of a tag that overlap, the one that asked the registry last is right.
		if old, _ := tx.view().Images().Get(img.ID); old.Checked <= img.Checked {
			tx.putImage(img)
		}
	}
	return nil
}

// AddImageCapture records an image's booted machine in logs that were written before AddSizedCapture.
type AddImageCapture struct {
	Capture Capture `json:"capture"`
}

func (c AddImageCapture) apply(tx *tx) error {
	if !tx.view().Images().holds(c.Capture) {
		return ErrImageGone
	}
	tx.addCapture(c.Capture)
	return nil
}

// TouchImage records a use of an image, if it still exists.
type TouchImage struct {
	ID string `json:"id"`
	At int64  `json:"at"`
}

func (c TouchImage) apply(tx *tx) error {
	if img, ok := tx.view().Images().Get(c.ID); ok {
		img.Used = max(img.Used, c.At)
		tx.putImage(img)
	}
	return nil
}

// EvictImages removes images. Their sandboxes and templates live on. Unknown ones are ignored.
type EvictImages struct {
	IDs []string `json:"ids"`
}

func (c EvictImages) apply(tx *tx) error {
	for _, id := range c.IDs {
		tx.deleteImage(id)
	}
	return nil
}

// PutRegistryLogin adds or replaces a team's credentials for a registry.
type PutRegistryLogin struct {
	Login RegistryLogin `json:"login"`
}

func (c PutRegistryLogin) apply(tx *tx) error {
	registryLogins.put(tx.txn, c.Login)
	if len(slices.Collect(tx.view().Images().Logins(c.Login.Team))) > MaxRegistryLogins {
		return rpc.Errorf(rpc.Conflict, "a team can have logins for at most %d registries", MaxRegistryLogins)
	}
	return nil
}

// DeleteRegistryLogin forgets a team's credentials for a registry.
type DeleteRegistryLogin struct {
	Team     string `json:"team"`
	Registry string `json:"registry"`
}

func (c DeleteRegistryLogin) apply(tx *tx) error {
	login, ok := tx.view().Images().Login(c.Team, c.Registry)
	if !ok {
		return notFound("the login for registry", c.Registry)
	}
	registryLogins.delete(tx.txn, login)
	return nil
}
