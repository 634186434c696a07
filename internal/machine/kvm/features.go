//go:build linux

package kvm

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

// Features is what KVM offers guests on one host.
type Features struct {
	// PVM says that PVM stands behind /dev/kvm.
	PVM   bool
	CPUID []Leaf
	// MSRs are the model-specific registers that KVM saves and restores.
	MSRs []uint32
	// FeatureMSRs holds the values of the registers that describe the processor.
	FeatureMSRs map[uint32]uint64
	// ScalesTSC says that a guest's time stamp counter can run at another rate than the host's.
	ScalesTSC bool
}

// Leaf is one answer of the CPUID instruction. It has the layout of Linux's kvm_cpuid_entry2.
type Leaf struct {
	Function, Index, Flags uint32
	// Registers are EAX, EBX, ECX and EDX.
	Registers [4]uint32
	_         [3]uint32
}

// comparedBits returns the bits of a leaf that a restored guest relies on. The rest differ between
// hosts that can restore each other's guests: the numbers of cores, the topology, the caches, the
// stepping and the brand. Guests get neither nested virtualization nor performance counters, so the
// bits of those are left out too.
func comparedBits(l Leaf) [4]uint32 {
	const all = ^uint32(0)
	const (
		vmx, pdcm, osxsave, htt     = 1 << 5, 1 << 15, 1 << 27, 1 << 28 // leaf 1
		ospke                       = 1 << 4                            // leaf 7
		cmpLegacy, svm, perfCtrCore = 1 << 1, 1 << 2, 1 << 23           // leaf 0x80000001
	)
	switch l.Function {
	case 1:
		return [4]uint32{0, 0, all &^ (vmx | pdcm | osxsave), all &^ htt}
	case 7: // more features
		if l.Index == 0 {
			return [4]uint32{0, all, all &^ ospke, all}
		}
		return [4]uint32{all, all, all, all}
	case 0xd: // the layout of XSAVE's area
		if l.Index < 2 {
			return [4]uint32{all, 0, all, all} // EBX depends on what the host has turned on
		}
		return [4]uint32{all, all, all, all}
	case 0x1d, 0x1e, 0x24: // AMX and AVX10
		return [4]uint32{all, all, all, all}
	case 6, 0x40000001: // the APIC timer, and KVM's own features
		return [4]uint32{all, 0, 0, 0}
	case 0x80000001:
		return [4]uint32{0, 0, all &^ (cmpLegacy | svm | perfCtrCore), all}
	case 0x80000007: // the invariant time stamp counter
		return [4]uint32{0, 0, 0, all}
	case 0x80000008: // the widths of addresses, and speculation controls
		return [4]uint32{0xffff, all, 0, 0}
	case 0x80000021: // more of AMD's features
		return [4]uint32{all, 0, all, 0}
	}
	return [4]uint32{}
}

// ignoredMSRs are inclusive ranges of registers on which no restore depends.
var ignoredMSRs = [][2]uint32{
	{0x8b, 0x8b}, // the microcode's revision
	// Nested virtualization.
	{0x480, 0x493}, {0xc0000104, 0xc0000104}, {0xc0010114, 0xc0010117},
	// Performance counters, whose number depends on whether SMT is on.
	{0xc1, 0xc8}, {0x186, 0x197}, {0x309, 0x30c}, {0x345, 0x345}, {0x38d, 0x392}, {0x3f1, 0x3f2}, {0x600, 0x600},
	{0xc0000300, 0xc0000303}, {0xc0010000, 0xc0010007}, {0xc0010200, 0xc001020b},
}

func isIgnored(msr uint32) bool {
	return slices.ContainsFunc(ignoredMSRs, func(r [2]uint32) bool { return r[0] <= msr && msr <= r[1] })
}

// Class returns a name that two hosts share if one can restore the other's guests, such as
// "AuthenticAMD family 25 model 1, KVM features 5d0c1a9e73b2". Captures store it, so a change to
// what it covers makes existing captures impossible to restore.
//
// A host that cannot scale the time stamp counter restores only guests of its own rate. The
// processor's brand then counts too, since it fixes that rate.
func (f Features) Class(brand string) string {
	var facts []string
	var vendor []byte
	var signature uint32
	for _, l := range f.CPUID {
		switch l.Function {
		case 0:
			vendor, _ = binary.Append(nil, binary.LittleEndian, []uint32{l.Registers[1], l.Registers[3], l.Registers[2]})
		case 1:
			signature = l.Registers[0]
		}
		for i, mask := range comparedBits(l) {
			if bits := l.Registers[i] & mask; bits != 0 {
				facts = append(facts, fmt.Sprintf("cpuid %x %x %d %x", l.Function, l.Index, i, bits))
			}
		}
	}
	for _, msr := range f.MSRs {
		if !isIgnored(msr) {
			facts = append(facts, fmt.Sprintf("msr %x", msr))
		}
	}
	for msr, value := range f.FeatureMSRs {
		if !isIgnored(msr) {
			facts = append(facts, fmt.Sprintf("feature %x %x", msr, value))
		}
	}
	if !f.ScalesTSC {
		facts = append(facts, "brand "+brand)
	}
	slices.Sort(facts)
	digest := sha256.Sum256([]byte(strings.Join(slices.Compact(facts), "\n")))

	family, model := signature>>8&0xf, signature>>4&0xf|signature>>12&0xf0
	if family == 0xf {
		family += signature >> 20 & 0xff
	}
	kind := "KVM"
	if f.PVM {
		kind = "PVM"
	}
	return fmt.Sprintf("%s family %d model %d, %s features %x", vendor, family, model, kind, digest[:6])
}
