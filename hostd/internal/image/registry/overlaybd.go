package registry

import (
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// overlaybdPrefix begins the annotations of a layer that is a block device's, whatever its media type says.
const overlaybdPrefix = "containerd.io/snapshot/overlaybd/"

func isOverlaybd(d v1.Descriptor) bool {
	return d.Annotations[overlaybdPrefix+"blob-digest"] != "" || strings.Contains(string(d.MediaType), "overlaybd")
}

// overlaybdLayers returns the layers that make up an overlaybd image's disk, or nil for an ordinary image.
func overlaybdLayers(blobs []v1.Descriptor) (layers []hostrpc.ImageLayer, _ error) {
	if !slices.ContainsFunc(blobs, isOverlaybd) {
		return nil, nil
	}
	for i, d := range blobs {
		label := func(name string) string { return d.Annotations[overlaybdPrefix+name] }
		switch fs := label("blob-fs-type"); {
		case label("acceleration-layer") == "yes": // only a list of blocks to fetch early
			continue
		case !isOverlaybd(d):
			return nil, refuse(ErrFormat, "layer %d is an ordinary one, and others are in overlaybd format", i+1)
		case label("turbo-oci/target-digest") != "" || label("fastoci/target-digest") != "":
			return nil, refuse(ErrFormat, "layer %d is overlaybd's TurboOCI index of another image; name that image", i+1)
		case fs != "" && fs != "ext4":
			return nil, refuse(ErrFormat, "overlaybd layer %d holds %.30q, and only ext4 is read", i+1, fs)
		case !imageref.IsDigest(d.Digest.String()) || d.Size <= 0:
			return nil, refuse(ErrFormat, "overlaybd layer %d lacks a size or a SHA-256 digest", i+1)
		}
		layers = append(layers, hostrpc.ImageLayer{Digest: d.Digest.String(), Bytes: d.Size})
	}
	if layers == nil {
		return nil, refuse(ErrFormat, "it has no overlaybd layer with data")
	}
	return layers, nil
}
