package capture

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func sample(t testing.TB) (*Manifest, []byte) {
	m := &Manifest{
		ID: "sample", Meta: json.RawMessage(`{"any":"thing"}`),
		Drives: []Chain{{Bytes: 1 << 30, Layers: []layer.ID{{1}, {2}}, Shared: 1}, {Bytes: 4096}},
		Memory: Chain{Bytes: 4 << 30, Layers: []layer.ID{{3}}},
		State:  Chain{Bytes: 100, Layers: []layer.ID{{4}}},
	}
	encoded, err := m.encode()
	if err != nil {
		t.Fatal(err)
	}
	return m, encoded
}

func TestManifestNoticesAnyChange(t *testing.T) {
	m, encoded := sample(t)
	if got, err := decodeManifest(m.ID, encoded); err != nil || !reflect.DeepEqual(got, m) {
		t.Fatalf("got %+v, %v; want %+v", got, err, m)
	}
	if _, err := decodeManifest("other", encoded); !errors.Is(err, rpc.Damaged) {
		t.Errorf("another capture's manifest gave %v", err)
	}
	for i := range encoded {
		changed := slices.Clone(encoded)
		changed[i] ^= 1
		for _, data := range [][]byte{changed, encoded[:i]} {
			if _, err := decodeManifest(m.ID, data); !errors.Is(err, rpc.Damaged) {
				t.Errorf("a change or a cut at byte %d gave %v", i, err)
			}
		}
	}
}

func FuzzManifest(f *testing.F) {
	_, encoded := sample(f)
	_, body, _ := bytes.Cut(encoded, []byte("\n"))
	f.Add(body)
	f.Add([]byte(`{"id":"sample","drives":[]}`))
	f.Add([]byte(`{"id":"sample","drives":[{"bytes":4096,"shared":1}],"state":{"bytes":-1}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		m, err := decodeManifest("sample", fmt.Appendf(nil, header+"\n%s", sha256.Sum256(body), body))
		if err != nil {
			return
		}
		for _, c := range m.chains() {
			if c.Bytes < 0 || c.Shared < 0 || c.Shared > len(c.Layers) || m.Drives[0].Bytes%layer.BlockBytes != 0 {
				t.Fatalf("accepted %+v", m)
			}
		}
		encoded, err := m.encode()
		if err != nil {
			t.Fatal(err)
		}
		if again, err := decodeManifest(m.ID, encoded); err != nil || !slices.Equal(layersOf(again.chains()...), layersOf(m.chains()...)) {
			t.Fatalf("%+v came back as %+v, %v", m, again, err)
		}
	})
}
