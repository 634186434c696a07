package cgroup

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/internal/machine/nsexec"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

func open(t *testing.T, limits Limits) (*Parent, *Group) {
	testnet.Require(t)
	p, err := Open(testnet.CgroupParent() + "/" + t.Name())
	ensure.NoError(t, err)
	g, err := p.Group("g")
	ensure.NoError(t, err)
	t.Cleanup(func() { ensure.NoError(t, g.Remove()) })
	ensure.NoError(t, g.SetLimits(limits))
	return p, g
}

// start runs a script in the group.
func start(t *testing.T, g *Group, script string) *exec.Cmd {
	cmd := exec.Command("sh", "-c", script)
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	ensure.NoError(t, nsexec.Do(func() error {
		done, err := g.Enter(cmd.SysProcAttr)
		if err != nil {
			return err
		}
		defer done()
		return cmd.Start()
	}))
	return cmd
}

func TestRemovingAGroupSparesTheProcessThatEnteredIt(t *testing.T) {
	_, g := open(t, Limits{})
	ensure.NoError(t, nsexec.Do(func() error {
		done, err := g.Enter(&syscall.SysProcAttr{})
		if err != nil {
			return err
		}
		defer done()
		if pids, err := g.PIDs(); err != nil || len(pids) > 0 {
			t.Errorf("the group has %v (%v), which Remove would kill", pids, err)
		}
		return nil
	}))
}

func TestLimitsAreKeptAndCleared(t *testing.T) {
	want := Limits{MilliCPUs: 250, MemoryBytes: 64 << 20, PIDs: 9}
	p, _ := open(t, want)
	g, err := p.Group("g")
	ensure.NoError(t, err)
	for range 2 {
		if got, err := g.Limits(); err != nil || got != want {
			t.Errorf("got %+v (%v), want %+v", got, err, want)
		}
		want = Limits{}
		ensure.NoError(t, g.SetLimits(want))
	}
	for _, bad := range []Limits{{MilliCPUs: 9}, {MemoryBytes: -1}, {PIDs: -1}} {
		if g.SetLimits(bad) == nil {
			t.Errorf("%+v was accepted", bad)
		}
	}
}

func TestCPULimitThrottles(t *testing.T) {
	_, g := open(t, Limits{MilliCPUs: 50})
	start(t, g, "while :; do :; done")
	ensure.Eventually(t, "the group is throttled", func() bool {
		stat, err := read(g.dirs["cpu"], "cpu.stat")
		return err == nil && strings.Contains(stat, "nr_throttled") && !strings.Contains(stat, "nr_throttled 0")
	})
}

func TestMemoryLimitKillsAndIsCounted(t *testing.T) {
	_, g := open(t, Limits{MemoryBytes: 16 << 20})
	// Swap, where there is any, would absorb the excess.
	_ = write(g.dirs["memory"], "memory.swap.max", "0")
	_ = write(g.dirs["memory"], "memory.swappiness", "0")
	if g.OOMKills() != 0 {
		t.Fatal("a new group has kills")
	}
	if err := start(t, g, "exec dd if=/dev/zero of=/dev/null bs=64M count=1").Wait(); err == nil || g.OOMKills() == 0 {
		t.Errorf("got %v and %d kills", err, g.OOMKills())
	}
}

func TestPIDLimitStopsForks(t *testing.T) {
	_, g := open(t, Limits{PIDs: 2}) // on v1 the thread that starts the shell counts for a moment
	if start(t, g, "sleep 600 & sleep 0 & wait $!").Wait() == nil {
		t.Error("the shell forked twice")
	}
}

func TestRemoveKillsWhatIsLeft(t *testing.T) {
	p, g := open(t, Limits{})
	// Not "wait": the shell would exit by itself if its children were killed first.
	cmd := start(t, g, "sleep 600 & sleep 600 & exec sleep 600")
	ensure.Eventually(t, "the group has three processes", func() bool {
		pids, err := g.PIDs()
		return err == nil && len(pids) == 3 && slices.Contains(pids, cmd.Process.Pid)
	})
	ensure.NoError(t, p.Remove())
	if len(testnet.Cgroups(t.Name())) == 0 {
		t.Fatal("a parent in use was removed")
	}
	ensure.NoError(t, g.Remove())
	if cmd.Wait() == nil {
		t.Error("the shell was not killed")
	}
	ensure.NoError(t, p.Remove())
	if left := testnet.Cgroups(testnet.CgroupParent() + "/" + t.Name()); len(left) > 0 {
		t.Errorf("left %v", left)
	}
	// Another hostd that shares the parent goes on.
	g, err := p.Group("g")
	ensure.NoError(t, err)
	ensure.NoError(t, g.SetLimits(Limits{PIDs: 1}))
}

func TestNamesCannotLeaveTheParent(t *testing.T) {
	p, _ := open(t, Limits{})
	for _, name := range []string{"", ".", "..", "a/b", "/a"} {
		if _, err := p.Group(name); err == nil {
			t.Errorf("group %q was accepted", name)
		}
	}
	for _, parent := range []string{"/", ".", "../a", "a/.."} {
		if _, err := Open(parent); err == nil {
			t.Errorf("parent %q was accepted", parent)
		}
	}
}

func TestHierarchyIsLocated(t *testing.T) {
	const (
		unified = "30 1 0:1 / /c/unified rw shared:4 - cgroup2 cgroup2 rw\n"
		cpu     = "31 1 0:2 / /c/cpuset rw - cgroup cgroup rw,cpuset\n32 1 0:3 / /c/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
		rest    = "33 1 0:4 /box /c/memory rw - cgroup cgroup rw,memory\n34 1 0:5 / /c/pids rw - cgroup cgroup rw,pids\n"
		own     = "4:cpuset:/no\n3:cpu,cpuacct:/a\n2:memory:/box/b\n1:pids:/\n0::/c\n"
	)
	for _, c := range []struct {
		mounts, own string
		beneath     bool
		want        string // the directories, or a part of the error
	}{
		{unified, own, true, "/c/unified"},
		{unified + cpu + rest, own, false, "/c/cpu,cpuacct /c/memory /c/pids"},
		{unified + cpu + rest, own, true, "/c/cpu,cpuacct/a /c/memory/b /c/pids"},
		{cpu + rest, "2:memory:/elsewhere\n", true, "not under /c/memory"},
		{unified + cpu, own, true, "memory controller is not mounted"},
		{"", own, true, "no cgroup file system"},
	} {
		n, err := locate(c.mounts, c.own, c.beneath)
		if got := strings.Join(n.distinct(), " "); got != c.want && (err == nil || !strings.Contains(err.Error(), c.want)) {
			t.Errorf("got %q (%v), want %q", got, err, c.want)
		}
	}
}
