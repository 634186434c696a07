package policy

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestSpansAgreeWithPrefixes(t *testing.T) {
	addr := rapid.Map(rapid.Uint32(), func(n uint32) netip.Addr { return AddrOf(uint64(n)) })
	prefixes := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) netip.Prefix {
		return netip.PrefixFrom(addr.Draw(t, "addr"), rapid.IntRange(0, 32).Draw(t, "bits"))
	}), 0, 6)
	holds := func(list []netip.Prefix, n uint64) bool {
		return slices.ContainsFunc(list, func(p netip.Prefix) bool { return p.Contains(AddrOf(n)) })
	}
	rapid.Check(t, func(t *rapid.T) {
		deny, allow := prefixes.Draw(t, "deny"), prefixes.Draw(t, "allow")
		result := SpansOf(deny...).Minus(SpansOf(allow...))
		for _, p := range slices.Concat(deny, allow) {
			edge := SpansOf(p)[0]
			for _, n := range []uint64{edge.Start - 1, edge.Start, edge.End - 1, edge.End} {
				n %= AddressCount
				got := result.Contains(AddrOf(n))
				if want := holds(deny, n) && !holds(allow, n); got != want {
					t.Fatalf("%s: got %t, want %t", AddrOf(n), got, want)
				}
			}
		}
	})
}
