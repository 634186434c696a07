package ledger

import (
	"context"
	"encoding/hex"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// The names of objects in the store.
const (
	// CaptureFolder has a manifest for each capture, under the capture's ID.
	CaptureFolder = "captures/"
	// LayerFolder has layers. Each key there starts with a layer's ID and a dot.
	LayerFolder = "layers/"
	// Folder has the ledger's own segments.
	Folder = "ledger/"

	// IndexSuffix ends the key of a layer's index, and TouchedSuffix that of its working set.
	IndexSuffix   = ".index"
	TouchedSuffix = ".touched"
	// PartialSuffix ends the key of a write that has not finished, and may never.
	PartialSuffix = ".tmp"
)

// Object is an entry of a listing.
type Object struct {
	Key   string
	Bytes int64
}

// Partial reports whether the object is a write that has not finished, and may never.
func (o Object) Partial() bool { return strings.HasSuffix(o.Key, PartialSuffix) }

// LayerID names a layer.
type LayerID [16]byte

func (id LayerID) String() string { return hex.EncodeToString(id[:]) }

// PackKey names one of the layer's packs.
func (id LayerID) PackKey(pack int) string { return id.name() + "." + strconv.Itoa(pack) + ".pack" }

// name is what the keys of the layer's objects begin with.
func (id LayerID) name() string { return LayerFolder + id.String() }

// parseLayerID accepts only what String gives.
func parseLayerID(text string) (id LayerID, ok bool) {
	if len(text) != 2*len(id) || text != strings.ToLower(text) {
		return id, false
	}
	_, err := hex.Decode(id[:], []byte(text))
	return id, err == nil
}

// Store is what a ledger needs of the store. Its methods wait out a short outage. They return rpc.Damaged if the store has
// answered and the object is missing or damaged.
type Store interface {
	// Collector returns the name under which the cluster deletes, which each restore changes. It returns rpc.Conflict if
	// the cluster may not delete.
	Collector(ctx context.Context) (string, error)
	// Manifest reads a capture's manifest.
	Manifest(ctx context.Context, capture string) (hostrpc.ManifestSummary, error)
	// LayerObjects reads a layer's index, and returns the index and the packs.
	LayerObjects(ctx context.Context, id LayerID) ([]Object, error)
	// Walk lists one folder, a page at a time. Of the top folder, "", it gives only the unfinished writes that are Warren's.
	Walk(ctx context.Context, folder string, page func([]Object)) error
	Get(ctx context.Context, key string, maxBytes int64) ([]byte, error)
	Put(ctx context.Context, key string, data []byte) error
	// Delete ignores missing objects. It returns rpc.Conflict if the cluster may not delete.
	Delete(ctx context.Context, objects []Object) error
}
