package lease

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/testkit/harness"
)

// launch stands a sleeping process in for the slot's VMM.
func launch(t *testing.T, table Table, slot string) *vmm.Process {
	jail := vmm.Jail{Dir: filepath.Join(string(table), vmm.JailsDir, slot), Enter: func(*syscall.SysProcAttr) (func(), error) { return func() {}, nil }}
	if err := os.MkdirAll(jail.Dir, 0o700); err != nil {
		t.Fatal(err)
	}
	p, err := vmm.Launch(jail, vmm.Command{Path: "/bin/sleep", Args: []string{"600"}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { p.Kill(); <-p.Done(); p.Close() })
	return p
}

func awaitFrozen(t *testing.T, p *vmm.Process, want bool) {
	t.Helper()
	harness.Eventually(t, func() error {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID))
		if err == nil && strings.Contains(string(status), "State:\tT") != want {
			err = fmt.Errorf("want frozen %v:\n%.100s", want, status)
		}
		return err
	})
}

func TestAProcessRunsOnlyWhileItHasItsLease(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("a PID namespace needs root")
	}
	table := Table(t.TempDir())
	brief, long := launch(t, table, "brief"), launch(t, table, "long")
	extend := func(slot string, d time.Duration) bool {
		thawed, err := table.Extend(slot, Now()+d)
		if err != nil {
			t.Fatal(err)
		}
		return thawed
	}
	ctx, cancel := context.WithCancel(t.Context())
	var enforcers sync.WaitGroup
	defer enforcers.Wait()
	defer cancel()
	for range 2 {
		enforcers.Go(func() { table.Enforce(ctx, slog.New(slog.DiscardHandler)) })
	}

	extend("long", time.Hour)
	extend("brief", time.Millisecond)
	awaitFrozen(t, brief, true)
	if awaitFrozen(t, long, false); extend("long", time.Hour) || !extend("brief", time.Hour) {
		t.Error("a renewal is wrong about whether it thawed")
	}
	awaitFrozen(t, brief, false)

	extend("brief", time.Millisecond)
	awaitFrozen(t, brief, true)
	if thawed, err := table.Release("brief"); !thawed || err != nil {
		t.Errorf("a release gives %v, %v", thawed, err)
	}
	awaitFrozen(t, brief, false)

	// A thaw for another reason does not get round the lease.
	for slot, p := range map[string]*vmm.Process{"brief": brief, "long": long} {
		if err := table.Freeze(slot); err != nil {
			t.Fatal(err)
		}
		awaitFrozen(t, p, true)
	}
	unenforced := Table(t.TempDir())
	lapsed := launch(t, unenforced, "lapsed")
	_, err := unenforced.Extend("lapsed", Now())
	if err := errors.Join(err, unenforced.Freeze("lapsed"), unenforced.Thaw("lapsed"), table.Thaw("brief"), table.Thaw("long")); err != nil {
		t.Fatal(err)
	}
	awaitFrozen(t, brief, false)
	awaitFrozen(t, long, false)
	awaitFrozen(t, lapsed, true)

	long.Kill()
	<-long.Done()
	extend("long", time.Millisecond)
	harness.Eventually(t, func() error {
		if _, kept := table.Expiry("long"); kept {
			return fmt.Errorf("the lease of process %d outlives it", long.PID)
		}
		return nil
	})
}
