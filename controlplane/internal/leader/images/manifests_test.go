package images

import (
	"strconv"
	"testing"
)

func TestTheManifestCacheStaysWithinItsBound(t *testing.T) {
	var c manifestCache
	documents := [][]byte{make([]byte, maxManifestBytes/100)}
	for i := range 300 {
		ref := strconv.Itoa(i / 2)
		if c.put(ref, documents); c.get(ref) == nil {
			t.Fatalf("the newest reference, %s, is missing", ref)
		}
	}
	if len(c.byRef) != 99 {
		t.Errorf("it holds %d references, want the 99 that fit", len(c.byRef))
	}
	for ref := range c.byRef {
		c.put(ref, nil)
	}
	if c.bytes != 0 {
		t.Errorf("when empty it counts %d bytes", c.bytes)
	}
}
