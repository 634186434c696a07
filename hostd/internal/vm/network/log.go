package network

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/connlog"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// The kernel counts what it forwards and refuses in the set seenSet. A member's key has four words: the other side's
// address, its port, the protocol, and one of the directions.
const (
	sentKey = iota + 1
	receivedKey
	refusedKey

	// maxSeen has room for every direction of as many destinations as a log has lines.
	maxSeen = 3 * hostrpc.MaxEgressLines
	// seenLifetime never passes. What is left of it tells the time of a member's last packet.
	seenLifetime = 10 * 365 * 24 * time.Hour
)

func (b *batch) seenSet() *nftables.Set {
	return &nftables.Set{
		Table: b.table, Name: seenSet, Dynamic: true, HasTimeout: true, Timeout: seenLifetime, Size: maxSeen,
		KeyType: nftables.MustConcatSetType(nftables.TypeIPAddr, nftables.TypeInetService, nftables.TypeInetProto, nftables.TypeMark),
	}
}

// count returns the rules that count a packet in seenSet.
func count(direction uint32) []terms {
	const address, port, proto, last = unix.NFT_REG32_00, unix.NFT_REG32_01, unix.NFT_REG32_02, unix.NFT_REG32_03
	addressAt, portAt := uint32(16), uint32(2)
	if direction == receivedKey {
		addressAt, portAt = 12, 0
	}
	add := func(loadPort expr.Any) terms {
		return terms{
			&expr.Payload{DestRegister: address, Base: expr.PayloadBaseNetworkHeader, Offset: addressAt, Len: 4}, loadPort,
			&expr.Meta{Register: proto, Key: expr.MetaKeyL4PROTO}, &expr.Immediate{Register: last, Data: native(direction)},
			&expr.Dynset{SrcRegKey: address, SetName: seenSet, Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: []expr.Any{&expr.Counter{}}},
		}
	}
	withPort := add(&expr.Payload{DestRegister: port, Base: expr.PayloadBaseTransportHeader, Offset: portAt, Len: 2})
	return []terms{
		rule(protocol(unix.IPPROTO_TCP), withPort),
		rule(protocol(unix.IPPROTO_UDP), withPort),
		rule(notProtocol(unix.IPPROTO_TCP), notProtocol(unix.IPPROTO_UDP), add(&expr.Immediate{Register: port, Data: native(0)})),
	}
}

// EgressLog returns what the guest has sent to whom, through the kernel and through the egress proxy.
func (n *Namespace) EgressLog(ctx context.Context) ([]hostrpc.EgressLine, error) {
	n.egressMu.Lock()
	hasProxy, id, lost := n.hasProxy, n.spec.ID, n.logLost
	n.egressMu.Unlock()
	var lines []hostrpc.EgressLine
	if hasProxy {
		var err error
		if lines, err = n.host.cfg.Proxy.Log(ctx, id); err != nil && ctx.Err() != nil {
			return nil, err
		} else if err != nil || lost {
			lines = append(lines, egress.LostLog()...)
		}
	}
	var members []nftables.SetElement
	err := n.inside(func() error {
		b := newBatch(namespaceTable)
		sets, err := b.conn.GetSets(b.table)
		// The namespace of a guest that an earlier release started has no such set.
		if slices.ContainsFunc(sets, func(s *nftables.Set) bool { return s.Name == seenSet }) {
			members, err = b.conn.GetSetElements(b.seenSet())
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read the kernel's count of the sandbox's traffic: %w", err)
	}
	var log connlog.Log
	for _, l := range append(lines, linesOf(members)...) {
		log.Add(l)
	}
	return log.Lines(), nil
}

var protocolNames = map[byte]string{unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_ICMP: "icmp"}

func linesOf(members []nftables.SetElement) (lines []hostrpc.EgressLine) {
	now := time.Now()
	for _, m := range members {
		if len(m.Key) != 16 || m.Counter == nil {
			continue
		}
		l := hostrpc.EgressLine{
			At: now.Add(m.Expires - seenLifetime), Protocol: cmp.Or(protocolNames[m.Key[8]], "ip"),
			Address: netip.AddrFrom4([4]byte(m.Key)).String(), Port: int(binary.BigEndian.Uint16(m.Key[4:])),
		}
		switch binary.NativeEndian.Uint32(m.Key[12:]) {
		case sentKey:
			l.SentBytes = int64(m.Counter.Bytes)
		case receivedKey:
			l.ReceivedBytes = int64(m.Counter.Bytes)
		default:
			l.Denied, l.Count = true, int64(m.Counter.Packets)
		}
		lines = append(lines, l)
	}
	slices.SortFunc(lines, func(a, b hostrpc.EgressLine) int { return b.At.Compare(a.At) })
	if len(members) >= maxSeen {
		lines = append(lines, hostrpc.EgressLine{At: now, Reason: "the kernel has no room to count further destinations"})
	}
	return lines
}
