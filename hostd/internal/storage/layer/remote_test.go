package layer

import (
	"bytes"
	"encoding/hex"
	"errors"
	"slices"
	"testing"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// remoteV1 never changes: what a release has written, every later one must open.
const remoteV1 = "57524e52454d4f54010000000100000000000000000000000000000002030405027b226b696e64223a2278227d" +
	"3754e33ce28d8c7e5b0a30b4abc55e46258b13e7c5cb4ef4e47debf3c84c4c46"

func TestARemoteLayersIndexKeepsItsFormat(t *testing.T) {
	stored, _ := hex.DecodeString(remoteV1)
	x, err := decodeIndex(ID{1}, stored)
	if err != nil {
		t.Fatal(err)
	}
	if want := []Extent{{Block: 3, Count: 2}, {Block: 10, Count: 1, Pos: 2}}; !slices.Equal(x.extents, want) || string(x.origin) != `{"kind":"x"}` || x.packs() != 0 {
		t.Errorf("got %+v", x)
	}
	if !bytes.Equal(x.encode(), stored) {
		t.Errorf("it is written as %x", x.encode())
	}
	for i := range stored {
		damaged := slices.Clone(stored)
		damaged[i] ^= 1
		if _, err := decodeIndex(ID{1}, damaged); !errors.Is(err, rpc.Damaged) {
			t.Errorf("with byte %d changed: %v", i, err)
		}
	}
}
