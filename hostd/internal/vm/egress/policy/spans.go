package policy

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"sort"
)

// AddressCount is the number of IPv4 addresses.
const AddressCount = 1 << 32

// Span holds the IPv4 addresses from Start up to, but without, End.
type Span struct{ Start, End uint64 }

// Spans is a set of addresses. Its members are sorted, and neither overlap nor touch.
type Spans []Span

// NumberOf returns an IPv4 address as a number.
func NumberOf(a netip.Addr) uint64 { return uint64(binary.BigEndian.Uint32(a.AsSlice())) }

// AddrOf undoes NumberOf.
func AddrOf(n uint64) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint64(nil, n)[4:]))
}

// SpansOf returns the addresses of IPv4 ranges.
func SpansOf(prefixes ...netip.Prefix) Spans {
	var loose []Span
	for _, p := range prefixes {
		start := NumberOf(p.Masked().Addr())
		loose = append(loose, Span{start, start + 1<<(32-p.Bits())})
	}
	return Spans(nil).Plus(loose)
}

// Plus returns the union.
func (s Spans) Plus(more []Span) Spans {
	all := slices.Concat([]Span(s), more)
	slices.SortFunc(all, func(a, b Span) int { return cmp.Compare(a.Start, b.Start) })
	var out Spans
	for _, next := range all {
		if last := len(out) - 1; last >= 0 && next.Start <= out[last].End {
			out[last].End = max(out[last].End, next.End)
		} else {
			out = append(out, next)
		}
	}
	return out
}

func (s Spans) complement() Spans {
	var out Spans
	var from uint64
	for _, next := range s {
		if next.Start > from {
			out = append(out, Span{from, next.Start})
		}
		from = next.End
	}
	if from < AddressCount {
		out = append(out, Span{from, AddressCount})
	}
	return out
}

// Minus returns the addresses that other does not hold.
func (s Spans) Minus(other Spans) Spans { return s.complement().Plus(other).complement() }

// Contains reports whether the set holds an IPv4 address.
func (s Spans) Contains(a netip.Addr) bool {
	n := NumberOf(a)
	i := sort.Search(len(s), func(i int) bool { return s[i].End > n })
	return i < len(s) && s[i].Start <= n
}

func parseSpans(entries []string) (Spans, error) {
	prefixes := make([]netip.Prefix, 0, len(entries))
	for _, entry := range entries {
		p, err := netip.ParsePrefix(entry)
		if err != nil {
			p, err = netip.ParsePrefix(entry + "/32")
		}
		if err != nil || !p.Addr().Is4() {
			return nil, fmt.Errorf("egress rule %.64q: want an IPv4 address or CIDR range", entry)
		}
		prefixes = append(prefixes, p)
	}
	return SpansOf(prefixes...), nil
}
