package egress

import (
	"slices"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/proxy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestASecretIsWantedForItsNewestAndItsOldestSandbox(t *testing.T) {
	ref := hostrpc.SecretRef{Team: "default", Name: "key"}
	s := &server{keys: ensure.Value(proxy.NewKeyring()), version: 1, guests: map[GuestID]*guest{0: {sandbox: "without"}}}
	for i, name := range []string{"oldest", "between", "newest"} {
		s.guests[GuestID(i+1)] = &guest{sandbox: name, setAt: uint64(i + 1), secrets: []hostrpc.SecretRef{ref}}
	}
	if n, _ := s.needsAfter(0); !slices.Equal(n.Secrets, []hostrpc.WantedSecret{{SecretRef: ref, Sandbox: "newest", Oldest: "oldest"}}) {
		t.Errorf("the process wants %+v", n.Secrets)
	}
}
