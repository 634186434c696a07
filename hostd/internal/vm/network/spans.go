package network

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
)

// privateRanges are closed to guests unless Config.AllowPrivate opens them.
var privateRanges = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("10.0.0.0/8"),
	netip.MustParsePrefix("100.64.0.0/10"),
	netip.MustParsePrefix("127.0.0.0/8"),
	netip.MustParsePrefix("168.63.129.16/32"), // Azure's platform services
	netip.MustParsePrefix("169.254.0.0/16"),
	netip.MustParsePrefix("172.16.0.0/12"),
	netip.MustParsePrefix("192.0.0.0/24"),
	netip.MustParsePrefix("192.168.0.0/16"),
	netip.MustParsePrefix("198.18.0.0/15"),
	netip.MustParsePrefix("224.0.0.0/3"), // multicast, reserved and broadcast
}

const addressCount = 1 << 32

// span holds the IPv4 addresses from start up to, but without, end.
type span struct{ start, end uint64 }

// spans is a set of addresses. Its members are sorted, and neither overlap nor touch.
type spans []span

func numberOf(a netip.Addr) uint64 { return uint64(binary.BigEndian.Uint32(a.AsSlice())) }

func addrOf(n uint64) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint64(nil, n)[4:]))
}

func spansOf(prefixes ...netip.Prefix) spans {
	var loose []span
	for _, p := range prefixes {
		start := numberOf(p.Masked().Addr())
		loose = append(loose, span{start, start + 1<<(32-p.Bits())})
	}
	return spans(nil).plus(loose)
}

func (s spans) plus(more []span) spans {
	all := slices.Concat([]span(s), more)
	slices.SortFunc(all, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	var out spans
	for _, next := range all {
		if last := len(out) - 1; last >= 0 && next.start <= out[last].end {
			out[last].end = max(out[last].end, next.end)
		} else {
			out = append(out, next)
		}
	}
	return out
}

func (s spans) complement() spans {
	var out spans
	var from uint64
	for _, next := range s {
		if next.start > from {
			out = append(out, span{from, next.start})
		}
		from = next.end
	}
	if from < addressCount {
		out = append(out, span{from, addressCount})
	}
	return out
}

func (s spans) minus(other spans) spans { return s.complement().plus(other).complement() }

func parseSpans(entries []string) (spans, error) {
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
	return spansOf(prefixes...), nil
}
