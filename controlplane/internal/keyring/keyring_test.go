package keyring

import (
	"bytes"
	"errors"
	"path/filepath"
	"slices"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestAValueOpensOnlyWholeWithItsKeyAndForItsPlace(t *testing.T) {
	k, value := Key{1}, []byte("the value")
	sealed := k.Seal("here", value)
	if got := ensure.Value(k.Open("here", sealed)); !bytes.Equal(got, value) {
		t.Errorf("it opens as %q", got)
	}
	refused := func(what string, k Key, place string, sealed []byte) {
		if _, err := k.Open(place, sealed); !errors.Is(err, ErrUnreadable) {
			t.Errorf("%s: got %v", what, err)
		}
	}
	refused("another key", Key{2}, "here", sealed)
	refused("another place", k, "there", sealed)
	for i := range sealed {
		changed := slices.Clone(sealed)
		changed[i]++
		refused("a changed byte", k, "here", changed)
		refused("a part", k, "here", sealed[:i])
	}
	for _, other := range [][]byte{k.Seal("there", value), k.Seal("here", []byte("the valuE"))} {
		if bytes.Equal(other[:25], sealed[:25]) {
			t.Error("two values or places share a nonce")
		}
	}
}

// The bytes are as this format first wrote them, and are never edited.
func TestAStoredKeyOpensAStoredValue(t *testing.T) {
	var k Key
	ensure.NoError(t, k.UnmarshalText([]byte("warren-secrets-1-0100000000000000000000000000000000000000000000000000000000000000")))
	place := SecretPlace(state.Secret{Team: "a", ID: "sec_1"})
	const sealed = "\x01\x98\xcf\";\xb8\x04\xd1P\xd6m\xcc/\x9fdF\xdfu\u9e93\x1d\xad\x16iH\xc8\u0744\x9f\x8ck\u0686t\u00b3\r-\x02{\xa0=;u"
	if got, err := k.Open(place, []byte(sealed)); string(got) != "hush" || k.ID() != "df7cc88e72aa17ec" {
		t.Errorf("key %s opens it as %q, %v", k.ID(), got, err)
	}
}

func TestARingKeepsEveryKeyThatItWasOffered(t *testing.T) {
	path, store := filepath.Join(t.TempDir(), FileName), state.NewStore()
	ring := ensure.Value(Open(path, store))
	own, offered := ensure.Value(ring.Candidate()), Key{1}
	ensure.NoError(t, errors.Join(ring.Add(offered), ring.Add(Key{2}), ring.Add(offered)))
	ensure.NoError(t, store.Apply(ensure.Value(offered.Adoption(store.View()))))
	if keys := ensure.Value(Read(path)); !slices.Equal(keys, []Key{own, offered, {2}}) {
		t.Errorf("the file has %d keys", len(keys))
	}
	if ensure.Value(ensure.Value(Open(path, store)).Current()) != offered {
		t.Error("after a restart the ring has another key than the cluster's")
	}
}
