package vmm_test

import (
	"bytes"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// A limiter makes work take a least time, which no machine can beat however fast or busy it is. To show that
// there is no limiter, the test does work that would take a minute under one.
func TestRateLimitsHoldAfterARestoreAndAreLifted(t *testing.T) {
	testsize.OnlyFullOrLab(t, "it waits for rate limiters")
	r := newRig(t)
	lowest := hostrpc.RateLimits{NetworkMbps: 1, DiskMiBps: 1, DiskIOPS: 10}
	// Each load does as much as the lowest limit allows in that many seconds.
	type load func(vm *microvm.VM, seconds int)
	loads := map[string]load{
		"operations": func(vm *microvm.VM, seconds int) {
			sh(t, vm, fmt.Sprintf("dd if=/dev/vda of=/dev/null iflag=direct bs=4K count=%d", 10*seconds))
		},
		"bytes": func(vm *microvm.VM, seconds int) {
			sh(t, vm, fmt.Sprintf("dd if=/dev/vda of=/dev/null iflag=direct bs=256K count=%d", 4*seconds))
		},
		"upload": func(vm *microvm.VM, seconds int) {
			ensure.NoError(t, vm.Envd().WriteFile(t.Context(), "root", "/dev/shm/sent", bytes.NewReader(make([]byte, 125_000*seconds))))
		},
		"download": func(vm *microvm.VM, seconds int) {
			sh(t, vm, fmt.Sprintf("truncate -s %d /dev/shm/fetched", 125_000*seconds))
			file := must(vm.Envd().ReadFile(t.Context(), "root", "/dev/shm/fetched"))(t)
			defer file.Close()
			must(io.Copy(io.Discard, file))(t)
		},
	}
	want := func(limited bool, when string, vm *microvm.VM, names ...string) {
		t.Helper()
		const burstSeconds = 2
		seconds := map[bool]int{true: 6, false: 62}[limited]
		for _, name := range names {
			began := time.Now()
			loads[name](vm, seconds)
			took := time.Since(began)
			t.Logf("%s: %s for %d s took %s", when, name, seconds, took)
			if least := time.Duration(seconds-burstSeconds) * time.Second; took >= least != limited {
				t.Errorf("%s: %s took %s, and the limit makes them take %s; want it to hold: %t", when, name, took, least, limited)
			}
		}
	}
	restore := func(capture string, limits hostrpc.RateLimits) *microvm.VM {
		spec := microvm.Spec{Source: must(microvm.Describe(t.Context(), r.host.Storage, capture))(t), RateLimits: limits}
		spec.Guest.Sandbox = "guest"
		vm := must(r.host.Start(t.Context(), spec))(t)
		t.Cleanup(vm.Destroy)
		return vm
	}

	// The guest reads the programs first, so that this does not count as a load's time.
	vm := restore(template, hostrpc.RateLimits{})
	for _, load := range loads {
		load(vm, 1)
	}
	network := []string{"upload", "download"}
	if harness.VMM() == "qemu" {
		ensure.Error(t, vm.SetRateLimits(t.Context(), lowest), rpc.Invalid, "max_network_mbps")
		lowest.NetworkMbps, network = 0, nil
	}
	ensure.NoError(t, vm.SetRateLimits(t.Context(), hostrpc.RateLimits{DiskMiBps: 1}))
	want(true, "in a running guest", vm, "bytes")
	ensure.NoError(t, vm.SetRateLimits(t.Context(), lowest))
	limited := capture(t, vm, microvm.CaptureOptions{})
	want(true, "after a capture", vm, "operations")
	vm.Destroy()

	want(true, "after a restore", restore(limited, lowest), append(network, "operations")...)
	free := restore(limited, hostrpc.RateLimits{})
	want(false, "after a restore without limits", free, append(network, "operations")...)
	if !harness.Lab() { // whose drives can be as slow as the limit
		want(false, "after a restore without limits", free, "bytes")
	}
}
