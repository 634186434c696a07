package state

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestAnImagesRecordFitsIn256Bytes(t *testing.T) {
	hash := strings.Repeat("h", 32)
	img := Image{ID: hash[:26], Team: strings.Repeat("t", 63), Content: hash, Layer: hash, Checked: 1 << 43, Used: 1 << 33}
	if n := len(ensure.Value(json.Marshal(img))); n > 256 {
		t.Errorf("it takes %d bytes", n)
	}
}
