package network

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
)

// batch collects changes to one IPv4 table. The kernel applies all of them or none.
type batch struct {
	conn  *nftables.Conn
	table *nftables.Table
	sets  uint32
	err   error
}

// newBatch starts a batch that commit sends to the calling thread's namespace.
func newBatch(table string) *batch {
	return &batch{conn: &nftables.Conn{}, table: &nftables.Table{Family: nftables.TableFamilyIPv4, Name: table}}
}

func (b *batch) commit() error {
	if b.err != nil {
		return b.err
	}
	return b.conn.Flush()
}

// deleteTable succeeds whether or not the table exists.
func (b *batch) deleteTable() {
	b.conn.AddTable(b.table)
	b.conn.DelTable(b.table)
}

// chain adds a chain that only rules lead to.
func (b *batch) chain(name string, rules ...terms) {
	b.add(&nftables.Chain{Name: name}, rules)
}

// filter adds a chain on a hook. It accepts what no rule decides.
func (b *batch) filter(name string, hook *nftables.ChainHook, priority *nftables.ChainPriority, rules ...terms) {
	b.add(&nftables.Chain{Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: priority}, rules)
}

// masquerade gives matching connections the address of the device by which they leave.
func (b *batch) masquerade(match terms) {
	b.add(&nftables.Chain{
		Name: "postrouting", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	}, []terms{rule(match, terms{&expr.Masq{}})})
}

// redirect gives matching connections to a port of the device by which they came.
func (b *batch) redirect(match terms, port uint16) {
	b.add(&nftables.Chain{
		Name: "redirect", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest,
	}, []terms{rule(match, terms{
		&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, port)}, &expr.Redir{RegisterProtoMin: 1},
	})})
}

func (b *batch) add(c *nftables.Chain, rules []terms) {
	c.Table = b.table
	b.conn.AddChain(c)
	for _, r := range rules {
		b.conn.AddRule(&nftables.Rule{Table: b.table, Chain: c, Exprs: r})
	}
}

// refuseChain adds the target of refuse, which makes a guest fail at once instead of timing out. It begins with the given rules.
func (b *batch) refuseChain(first ...terms) {
	const portUnreachable = 3
	b.chain("refuse", append(first,
		rule(protocol(unix.IPPROTO_TCP), terms{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}),
		terms{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: portUnreachable}})...)
}

func (b *batch) set(name string) *nftables.Set {
	return &nftables.Set{Table: b.table, Name: name, KeyType: nftables.TypeIPAddr, Interval: true}
}

func (b *batch) addSet(name string, members policy.Spans) {
	b.declare(b.set(name))
	b.fill(name, members)
}

// declare adds a set, unless the table has it.
func (b *batch) declare(set *nftables.Set) {
	// Without an ID, the library takes one from a counter that it does not lock.
	b.sets++
	set.ID = b.sets
	b.err = errors.Join(b.err, b.conn.AddSet(set, nil))
}

func (b *batch) replaceSet(name string, members policy.Spans) {
	b.conn.FlushSet(b.set(name))
	b.fill(name, members)
}

func (b *batch) fill(name string, members policy.Spans) {
	// A netlink attribute holds at most 64 KiB.
	for part := range slices.Chunk(members, 512) {
		var elements []nftables.SetElement
		for _, s := range part {
			elements = append(elements, nftables.SetElement{Key: policy.AddrOf(s.Start).AsSlice()})
			if s.End < policy.AddressCount {
				elements = append(elements, nftables.SetElement{Key: policy.AddrOf(s.End).AsSlice(), IntervalEnd: true})
			}
		}
		b.err = errors.Join(b.err, b.conn.SetAddElements(b.set(name), elements))
	}
}

// terms are a rule or a part of one.
type terms = []expr.Any

func rule(parts ...terms) terms { return slices.Concat(parts...) }

func accept() terms            { return terms{&expr.Verdict{Kind: expr.VerdictAccept}} }
func drop() terms              { return terms{&expr.Verdict{Kind: expr.VerdictDrop}} }
func refuse() terms            { return finishIn("refuse") }
func jump(to string) terms     { return terms{&expr.Verdict{Kind: expr.VerdictJump, Chain: to}} }
func finishIn(to string) terms { return terms{&expr.Verdict{Kind: expr.VerdictGoto, Chain: to}} }
func untracked() terms         { return terms{&expr.Notrack{}} }
func native(n uint32) []byte   { return binary.NativeEndian.AppendUint32(nil, n) }

// These load a value, and is, isNot and the like test it.
func meta(key expr.MetaKey) terms { return terms{&expr.Meta{Key: key, Register: 1}} }
func source() terms               { return payload(expr.PayloadBaseNetworkHeader, 12, 4) }
func destination() terms          { return payload(expr.PayloadBaseNetworkHeader, 16, 4) }

func payload(base expr.PayloadBase, offset, length uint32) terms {
	return terms{&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: length}}
}

func is(value terms, want []byte) terms {
	return rule(value, terms{&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: want}})
}

func isNot(value terms, want []byte) terms {
	return rule(value, terms{&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: want}})
}

func masked(value terms, mask []byte, length uint32) terms {
	return rule(value, terms{&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: length, Mask: mask, Xor: make([]byte, length)}})
}

func inSet(value terms, set string) terms {
	return rule(value, terms{&expr.Lookup{SourceRegister: 1, SetName: set}})
}

func notInSet(value terms, set string) terms {
	return rule(value, terms{&expr.Lookup{SourceRegister: 1, SetName: set, Invert: true}})
}

func inRange(value terms, p netip.Prefix) terms {
	return is(masked(value, ipNet(p.Addr(), p.Bits()).Mask, 4), p.Addr().AsSlice())
}

func from(device string) terms   { return is(meta(expr.MetaKeyIIFNAME), []byte(device+"\x00")) }
func to(device string) terms     { return is(meta(expr.MetaKeyOIFNAME), []byte(device+"\x00")) }
func protocol(number byte) terms { return is(meta(expr.MetaKeyL4PROTO), []byte{number}) }

func notProtocol(number byte) terms { return isNot(meta(expr.MetaKeyL4PROTO), []byte{number}) }

func fromPort(number byte, port uint16) terms {
	return rule(protocol(number), is(payload(expr.PayloadBaseTransportHeader, 0, 2), binary.BigEndian.AppendUint16(nil, port)))
}

func toPort(number byte, port uint16) terms {
	return rule(protocol(number), is(payload(expr.PayloadBaseTransportHeader, 2, 2), binary.BigEndian.AppendUint16(nil, port)))
}

// tcpAfterOpening matches every TCP segment but the one that asks for a connection.
func tcpAfterOpening() terms {
	const syn, ack = 0x02, 0x10
	flags := masked(payload(expr.PayloadBaseTransportHeader, 13, 1), []byte{syn | ack}, 1)
	return rule(protocol(unix.IPPROTO_TCP), isNot(flags, []byte{syn}))
}

// state matches packets whose connection is in any of the given states.
func state(bits uint32) terms {
	return isNot(masked(terms{&expr.Ct{Key: expr.CtKeySTATE, Register: 1}}, native(bits), 4), native(0))
}
