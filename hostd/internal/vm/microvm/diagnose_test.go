package microvm

import (
	"strings"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestConsoleSaysWhyAVMEnded(t *testing.T) {
	const clean = "exited with status 0"
	for _, c := range []struct {
		console, status string
		cause           hostrpc.Cause
		reason          string
	}{
		{"[ 1.0] Kernel panic - not syncing: Oh no\n[ 1.1] Call Trace:", clean, hostrpc.WorkloadFault, "guest: Kernel panic - not syncing: Oh no\n"},
		{agentapi.FatalPrefix + "mount /dev/vda\nKernel panic - not syncing: Attempted to kill init!", clean, hostrpc.WorkloadFault, "the guest's agent failed: mount /dev/vda"},
		{agentapi.ShutdownLine, "exited", hostrpc.WorkloadFault, "the guest shut down or rebooted"},
		{agentapi.ReadyLine + "\nbad syscall", "exited with status 148", hostrpc.PlatformFault, "the VMM exited with status 148\n"},
	} {
		if end := readConsole(strings.Split(c.console, "\n"), c.status); end.Cause != c.cause || !strings.HasPrefix(end.Reason, c.reason) {
			t.Errorf("%q: got %s, %q; want %s, %q", c.console, end.Cause, end.Reason, c.cause, c.reason)
		}
	}
}
