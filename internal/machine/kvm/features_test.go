//go:build linux

package kvm

import (
	"os"
	"regexp"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

// exampleHost is a made-up host with an AMD processor.
func exampleHost() Features {
	return Features{
		CPUID: []Leaf{
			{Function: 0, Registers: [4]uint32{0x10, 0x68747541, 0x444d4163, 0x69746e65}},
			{Function: 1, Registers: [4]uint32{0xa00f11, 0x800, 0xf7fa3203, 0x78bfbff}},
			{Function: 7, Registers: [4]uint32{0, 0x219c07ab, 0x40060c, 0xac000010}},
			{Function: 0xd, Registers: [4]uint32{0x207, 0x988, 0x988, 0}},
			{Function: 0x80000001, Registers: [4]uint32{0xa00f11, 0, 0x4003f1, 0x2fd3fbff}},
			{Function: 0x80000008, Registers: [4]uint32{0x3030, 0x1302d205, 0x703f, 0}},
		},
		MSRs:        []uint32{0x10, 0x48, 0xc0000081},
		FeatureMSRs: map[uint32]uint64{0x8b: 0xa0011d1, 0x10a: 0x69},
		ScalesTSC:   true,
	}
}

func TestAClassCoversWhatARestoreDependsOn(t *testing.T) {
	flip := func(leaf, register int, bits uint32) func(*Features) {
		return func(f *Features) { f.CPUID[leaf].Registers[register] ^= bits }
	}
	class := exampleHost().Class("EPYC 7763")
	// Captures store the name, so it must not change from release to release.
	if want := "AuthenticAMD family 25 model 1, KVM features d239e602f953"; class != want {
		t.Errorf("got %q, want %q", class, want)
	}
	for _, c := range []struct {
		name   string
		change func(*Features)
		same   bool
	}{
		{"the brand", func(*Features) {}, true},
		{"the stepping", flip(1, 0, 3), true},
		{"the core that answered", flip(1, 1, 5<<24), true},
		{"the number of cores", flip(5, 2, 0x30), true},
		{"the caches", func(f *Features) {
			f.CPUID = append(f.CPUID, Leaf{Function: 0x80000006, Registers: [4]uint32{1, 2, 3, 4}})
		}, true},
		{"an empty leaf", func(f *Features) { f.CPUID = append(f.CPUID, Leaf{Function: 7, Index: 1}) }, true},
		{"the microcode", func(f *Features) { f.FeatureMSRs[0x8b]++ }, true},
		{"the order", func(f *Features) { slices.Reverse(f.CPUID); slices.Reverse(f.MSRs) }, true},
		{"SVM", func(f *Features) { flip(4, 2, 1<<2)(f); f.MSRs = append(f.MSRs, 0xc0000104) }, true},
		{"VMX", func(f *Features) { flip(1, 2, 1<<5)(f); f.MSRs, f.FeatureMSRs[0x480] = append(f.MSRs, 0x480), 1 }, true},
		{"performance counters", func(f *Features) { f.MSRs = append(f.MSRs, 0xc5, 0x18a) }, true},
		{"the generation", flip(1, 0, 1<<16), false},
		{"AVX-512", flip(2, 1, 1<<16), false},
		{"XSAVE's components", flip(3, 0, 1<<9), false},
		{"the width of addresses", flip(5, 0, 4), false},
		{"one more MSR", func(f *Features) { f.MSRs = append(f.MSRs, 0xda0) }, false},
		{"a feature MSR's value", func(f *Features) { f.FeatureMSRs[0x10a] = 0 }, false},
		{"PVM", func(f *Features) { f.PVM = true }, false},
	} {
		other := exampleHost()
		c.change(&other)
		if got := other.Class("EPYC 7543"); (got == class) != c.same {
			t.Errorf("hosts that differ in %s have the classes %q and %q", c.name, class, got)
		}
	}

	fixedRate := exampleHost()
	fixedRate.ScalesTSC = false
	if fixedRate.Class("EPYC 7763") == fixedRate.Class("EPYC 7543") {
		t.Error("two brands share a class, though neither can run at the other's rate")
	}
}

func TestEveryCoreGivesTheSameClass(t *testing.T) {
	if err := unix.Access(devicePath, unix.R_OK|unix.W_OK); err != nil || runtime.GOARCH != "amd64" {
		t.Skipf("needs %s on x86-64: %v", devicePath, err)
	}
	runtime.LockOSThread() // for good, so the thread ends with the test
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	kind := "KVM"
	if _, err := os.Stat(pvmModulePath); err == nil {
		kind = "PVM"
	}
	var classes []string
	for core := 0; len(classes) < allowed.Count(); core++ {
		if !allowed.IsSet(core) {
			continue
		}
		var one unix.CPUSet
		one.Set(core)
		if err := unix.SchedSetaffinity(0, &one); err != nil {
			t.Fatal(err)
		}
		f, err := ReadFeatures()
		const timeStampCounter = 0x10
		if err != nil || !slices.Contains(f.MSRs, timeStampCounter) || len(f.FeatureMSRs) == 0 {
			t.Fatalf("got %+v, %v", f, err)
		}
		classes = append(classes, f.Class("brand"))
	}
	pattern := regexp.MustCompile(`^\w{12} family [1-9]\d* model \d+, ` + kind + ` features [0-9a-f]{12}$`)
	if t.Log(classes); len(slices.Compact(classes)) != 1 || !pattern.MatchString(classes[0]) {
		t.Errorf("want one class that matches %s", pattern)
	}
}
