package storage

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestAServerWithManyCoresAnswersAndIsInterruptedOnEveryDescriptor(t *testing.T) {
	t.Parallel()
	h := startHost(t, outageLimit(time.Hour), func(h *host) { h.env = append(h.env, "GOMAXPROCS=32") })
	c := h.template()
	h.restartCold()
	descriptors := 0
	for _, link := range ensure.Value(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", h.cmd.Process.Pid))) {
		if target, _ := os.Readlink(link); target == "/dev/fuse" {
			descriptors++
		}
	}
	if descriptors != 8 {
		t.Errorf("the server has %d descriptors of /dev/fuse, want 8", descriptors)
	}

	// More reads wait for the store than there were idle readers, and each killed one must end.
	v := h.restore(c)
	restore := h.hideStore()
	var victims []*exec.Cmd
	for range 40 {
		victim := exec.Command("dd", "bs=1M")
		victim.Stdin = v.open("disk0", os.O_RDONLY)
		ensure.NoError(t, victim.Start())
		awaitBlocked(t, victim.Process.Pid, unix.SYS_READ, 0)
		victims = append(victims, victim)
	}
	disk, memory := v.readInBackground("disk0", c.disk), v.readInBackground("mem", c.memory)
	for _, victim := range victims {
		ensure.NoError(t, victim.Process.Kill())
		_ = victim.Wait()
	}
	restore()
	ensure.NoError(t, <-disk)
	ensure.NoError(t, <-memory)
	v.write(3*mib, noise(5, mib))
	h.verify(h.waitDurable(v.capture()))
}
