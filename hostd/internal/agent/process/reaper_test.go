package process

import (
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/envd"
)

func TestReapingOrphansStealsNoExitStatus(t *testing.T) {
	r := newReaper(true)
	defer r.close()
	// To the reaper, a child that it did not start looks just like an orphan.
	orphan, err := syscall.ForkExec("/bin/sh", []string{"sh", "-c", ":"}, nil)
	if err != nil {
		t.Fatal(err)
	}
	var all sync.WaitGroup
	for code := range 10 {
		all.Go(func() {
			if _, err := r.start("/no/such/program", []string{"x"}, &syscall.ProcAttr{}); err == nil {
				t.Error("a missing program started")
			}
			c, err := r.start("/bin/sh", []string{"sh", "-c", "exit " + string(rune('0'+code))}, &syscall.ProcAttr{})
			if err != nil {
				t.Error(err)
				return
			}
			<-c.reaped
			if got := c.status.ExitStatus(); got != code {
				t.Errorf("exit status %d, want %d", got, code)
			}
		})
	}
	all.Wait()
	for deadline := time.Now().Add(time.Minute); syscall.Kill(orphan, 0) == nil; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the orphan is still a zombie")
		}
	}
}

func TestFailureNamesWhatRanOut(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"memory.events": "max 90\noom 4\noom_kill 3\n", "pids.events": "max 5\n", "1/cgroup.events": ""} {
		if err := os.MkdirAll(dir+"/1", 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(dir+"/"+name, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	groups, err := openCgroups(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer groups.close()
	const killed, failed = syscall.WaitStatus(syscall.SIGKILL), syscall.WaitStatus(2 << 8)
	for _, test := range []struct {
		status syscall.WaitStatus
		before shortages
		want   envd.Exit
	}{
		{killed, shortages{2, 5}, envd.Exit{Code: -1, Status: "signal: killed",
			Error: "signal: killed; the sandbox ran out of memory while the command ran (processes killed: 1)"}},
		{failed, shortages{3, 1}, envd.Exit{Code: 2, Exited: true, Status: "exit status 2",
			Error: "exit status 2; the sandbox ran out of PIDs while the command ran (forks refused: 4)"}},
		{killed, shortages{3, 5}, envd.Exit{Code: -1, Status: "signal: killed", Error: "signal: killed"}},
		{0, shortages{}, envd.Exit{Exited: true, Status: "exit status 0"}},
	} {
		c := command{service: &Service{cgroups: groups}, child: &child{status: test.status}, before: test.before}
		if got := c.describeExit(); got != test.want {
			t.Errorf("got  %+v\nwant %+v", got, test.want)
		}
	}
}
