package vmm_test

import (
	"fmt"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestFreedMemoryAndPageCacheGoBackToTheHost(t *testing.T) {
	testsize.OnlyFull(t, "a guest takes many seconds to report its free pages")
	const mib = 1 << 20
	r := newRig(t)
	vm, sibling := r.restore(t, template), r.restore(t, template)
	want, siblingWant := sh(t, vm, mutate+digest), sh(t, sibling, mutate+digest)
	wantBack := func(what string, bytes int64, free func()) {
		t.Helper()
		before := must(vm.PrivateBytes())(t)
		free()
		harness.Eventually(t, func() error {
			if now := must(vm.PrivateBytes())(t); before-now < bytes {
				return fmt.Errorf("%s: the VMM has gone from %d to %d MiB", what, before/mib, now/mib)
			}
			return nil
		})
	}

	sh(t, vm, `head -c 64M /dev/zero > /dev/shm/big`)
	wantBack("64 MiB were freed", 48*mib, func() { sh(t, vm, `rm /dev/shm/big`) })

	// The file is still dirty when the cache is dropped.
	moved := must(vm.IOBytes())(t)
	file := sh(t, vm, `yes | head -c 64M > /big; cksum /big`)
	wantBack("64 MiB of page cache were dropped", 48*mib, func() {
		if err := vm.DropGuestCache(t.Context()); err != nil {
			t.Fatal(err)
		}
	})
	if moved = must(vm.IOBytes())(t) - moved; moved < 64*mib {
		t.Errorf("the VMM wrote 64 MiB, and is seen to have moved %d", moved/mib)
	}
	for _, shared := range []bool{true, false} {
		if err := vm.DropHostCache(shared); err != nil {
			t.Error(err)
		}
	}

	child := r.restore(t, capture(t, vm, microvm.CaptureOptions{}))
	for name, vm := range map[string]*microvm.VM{"guest": vm, "guest's capture": child} {
		if got := sh(t, vm, digest+`; cksum /big`); got != want+"\n"+file {
			t.Errorf("the %s has %q, want %q and %q", name, got, want, file)
		}
	}
	if got := sh(t, sibling, digest); got != siblingWant {
		t.Errorf("the sibling has %s, want %s", got, siblingWant)
	}
}
