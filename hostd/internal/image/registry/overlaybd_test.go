package registry

import (
	"errors"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestOverlaybdLayersAreKnownByTheirAnnotations(t *testing.T) {
	digest := v1.Hash{Algorithm: "sha256", Hex: strings.Repeat("a", 64)}
	labelled := func(name, value string) v1.Descriptor {
		return v1.Descriptor{Digest: digest, Size: 5, Annotations: map[string]string{overlaybdPrefix + "blob-digest": digest.String(), overlaybdPrefix + name: value}}
	}
	ordinary, block := v1.Descriptor{Digest: digest, Size: 5}, labelled("blob-fs-type", "ext4")
	if got, err := overlaybdLayers([]v1.Descriptor{ordinary}); got != nil || err != nil {
		t.Errorf("an ordinary image gives %v, %v", got, err)
	}
	got, err := overlaybdLayers([]v1.Descriptor{block, labelled("acceleration-layer", "yes")})
	if err != nil || !slices.Equal(got, []hostrpc.ImageLayer{{Digest: digest.String(), Bytes: 5}}) {
		t.Errorf("an image with a prefetch trace gives %v, %v", got, err)
	}
	for want, top := range map[string]v1.Descriptor{
		"ordinary": ordinary, "TurboOCI": labelled("turbo-oci/target-digest", digest.String()), "erofs": labelled("blob-fs-type", "erofs"),
	} {
		if _, err := overlaybdLayers([]v1.Descriptor{block, top}); !errors.Is(err, ErrFormat) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a refusal that says %q", err, want)
		}
	}
}
