package capture

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Limits of a manifest.
const (
	MaxMetaBytes  = 1 << 20
	MaxStateBytes = 16 << 20

	maxDrives        = 64
	maxLayers        = 65536 // in one chain
	maxManifestBytes = 32 << 20
)

const (
	folder = ledger.CaptureFolder
	// header is a manifest's first line: the format's version, and the SHA-256 of the rest.
	header = "warren-capture 1 %x"
)

// Manifest is all that a capture consists of.
type Manifest struct {
	ID     string  `json:"id"`
	Drives []Chain `json:"drives"`
	// Memory and State are zero in a disk-only capture.
	Memory Chain           `json:"memory,omitzero"`
	State  Chain           `json:"state,omitzero"`
	Meta   json.RawMessage `json:"meta,omitempty"`

	// bytes is the length of the manifest once it has been encoded or decoded.
	bytes int
}

// Chain lists the layers of one part of a capture.
type Chain struct {
	Bytes int64 `json:"bytes"`
	// Layers is in order from the lowest.
	Layers []layer.ID `json:"layers,omitempty"`
	// Shared counts the lowest layers, which are never compacted.
	Shared int `json:"shared,omitempty"`
	// ReadOnly marks a drive that no VM may write.
	ReadOnly bool `json:"read_only,omitempty"`
}

func (m *Manifest) chains() []Chain { return append(slices.Clip(m.Drives), m.Memory, m.State) }

func layersOf(chains ...Chain) []layer.ID {
	var ids []layer.ID
	for _, c := range chains {
		ids = append(ids, c.Layers...)
	}
	return ids
}

func (m *Manifest) summary() hostrpc.ManifestSummary {
	s := hostrpc.ManifestSummary{Bytes: m.bytes}
	for _, id := range layersOf(m.chains()...) {
		s.Layers = append(s.Layers, id[:]...)
	}
	return s
}

// CheckID returns rpc.Invalid unless id can name a capture.
func CheckID(id string) error { return hostrpc.CheckID("capture", id) }

// CheckMeta returns rpc.Invalid if meta is too large for a manifest.
func CheckMeta(meta json.RawMessage) error {
	if len(meta) > MaxMetaBytes {
		return rpc.Errorf(rpc.Invalid, "the capture's metadata is %d bytes, and the limit is 1 MiB", len(meta))
	}
	return nil
}

func (m *Manifest) check() error {
	if len(m.Drives) == 0 || len(m.Drives) > maxDrives {
		return fmt.Errorf("it has %d drives", len(m.Drives))
	}
	if m.State.Bytes < 0 || m.State.Bytes > MaxStateBytes {
		return fmt.Errorf("its device state is %d bytes", m.State.Bytes)
	}
	for _, d := range m.Drives {
		if err := layered.CheckSize("a drive", d.Bytes); err != nil {
			return err
		}
	}
	if m.Memory.Bytes != 0 {
		if err := layered.CheckSize("its memory", m.Memory.Bytes); err != nil {
			return err
		}
	}
	for _, c := range m.chains() {
		if len(c.Layers) > maxLayers || c.Shared < 0 || c.Shared > len(c.Layers) {
			return fmt.Errorf("a chain has %d layers, of which %d are shared", len(c.Layers), c.Shared)
		}
		seen := make(map[layer.ID]bool, len(c.Layers))
		for _, id := range c.Layers {
			seen[id] = true
		}
		if len(seen) != len(c.Layers) {
			return errors.New("a chain has a layer twice")
		}
	}
	return nil
}

func (m *Manifest) encode() ([]byte, error) {
	if err := m.check(); err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "capture %s cannot be stored: %v", m.ID, err)
	}
	body, err := json.Marshal(m)
	if err != nil {
		return nil, fmt.Errorf("encode the manifest of capture %s: %w", m.ID, err)
	}
	body = append(body, '\n')
	encoded := fmt.Appendf(nil, header+"\n%s", sha256.Sum256(body), body)
	m.bytes = len(encoded)
	return encoded, nil
}

func decodeManifest(id string, data []byte) (*Manifest, error) {
	first, body, _ := bytes.Cut(data, []byte("\n"))
	m := Manifest{bytes: len(data)}
	var err error
	if sum := sha256.Sum256(body); !bytes.HasSuffix(first, fmt.Appendf(nil, " %x", sum)) {
		err = errors.New("its checksum is wrong")
	} else if string(first) != fmt.Sprintf(header, sum) {
		return nil, fmt.Errorf("read the manifest of capture %s: %w", id, layer.ErrVersion)
	} else if err = json.Unmarshal(body, &m); err == nil {
		if err = m.check(); err == nil && m.ID != id {
			err = errors.New("it belongs to another capture")
		}
	}
	if err != nil {
		return nil, rpc.Errorf(rpc.Damaged, "the manifest of capture %s is damaged: %v", id, err)
	}
	return &m, nil
}
