package linked

import (
	"encoding/json"
	"errors"
	"log/slog"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/imagetest"
)

func TestAStoredLinkFollowsTheHostsListUnlessItIsOlderThanThat(t *testing.T) {
	images, blob := new(imagetest.Memory), []byte(strings.Repeat("data", 4096))
	images.Set("app/blobs/"+imagetest.Digest(blob), imagetest.Document{Data: blob})
	server := httptest.NewServer(images)
	defer server.Close()
	address := server.Listener.Addr().String()
	image := hostrpc.LinkedImage{Ref: address + "/app:1", Team: "team", Layers: []hostrpc.ImageLayer{{Digest: imagetest.Digest(blob), Bytes: int64(len(blob))}}}

	r := New(slog.New(slog.DiscardHandler))
	var answers sync.WaitGroup
	defer answers.Wait()
	// answer plays hostd for one connection.
	answer := func(allowed ...string) {
		answers.Go(func() {
			ref := ensure.Value(r.AwaitWanted(t.Context(), rpc.Empty{}))
			ensure.Value(r.Give(t.Context(), storageapi.RegistryAccess{LoginRef: ref, Allowed: allowed}))
		})
	}
	open := func(screened bool) *disk {
		stored := ensure.Value(json.Marshal(origin{Kind: kindOverlaybd, LinkedImage: image, Indexes: "sum", Screened: screened}))
		return ensure.Value(r.Open(stored)).(*disk)
	}

	answer()
	_, _, err := r.Link(t.Context(), nil, image)
	ensure.Error(t, err, rpc.Invalid, "--allow-registry")

	d := open(true)
	answer()
	if err := d.Read(t.Context(), nil); !errors.Is(err, rpc.Unavailable) || !strings.Contains(err.Error(), "--allow-registry") {
		t.Errorf("an unlisted registry gives %v, want an outage that names the flag", err)
	}
	answer(address)
	ensure.NoError(t, d.blobs[0].Read(t.Context(), make([]byte, 4), 0))

	answer()
	ensure.NoError(t, open(false).blobs[0].Read(t.Context(), make([]byte, 4), 0))
}
