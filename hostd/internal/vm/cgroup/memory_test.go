package cgroup

import (
	"os"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestMemoryIsBoundByCgroupsAboveAndLeavesOutPageCache(t *testing.T) {
	const mib = 1 << 20
	above, _ := open(t, Limits{})
	ensure.NoError(t, write(above.dirs["memory"], memoryFiles[above.version].limit, "256M"))
	p, err := Open(testnet.CgroupParent() + "/" + t.Name() + "/below")
	ensure.NoError(t, err)
	ensure.NoError(t, p.ThrottleAt(200*mib))
	g, err := p.Group("g")
	ensure.NoError(t, err)
	defer func() { ensure.NoError(t, g.Remove()) }()

	// Reading a sparse file fills the page cache on a disk, and takes no memory on a tmpfs.
	file := t.TempDir() + "/sparse"
	ensure.NoError(t, os.WriteFile(file, nil, 0o600))
	ensure.NoError(t, os.Truncate(file, 64*mib))
	ensure.NoError(t, start(t, g, "dd if="+file+" of=/dev/null bs=1M").Wait())
	start(t, g, "dd if=/dev/zero bs=32M count=1 | sleep 600") // it keeps its buffer while it waits
	ensure.Eventually(t, "about 32 of 256 MiB are used", func() bool {
		m, err := p.Memory()
		ensure.NoError(t, err)
		return m.Limit == 256*mib && m.Used >= 32*mib && m.Used < 48*mib && m.Available <= 224*mib && m.Available > 208*mib
	})
}
