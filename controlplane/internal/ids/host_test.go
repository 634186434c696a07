package ids_test

import (
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestACaptureThatAHostNamedIsTracedToItsSandbox(t *testing.T) {
	sandbox := ids.New(ids.Sandbox)
	if got, ok := ids.CapturedSandbox(hostrpc.NewCaptureID(sandbox)); !ok || got != sandbox {
		t.Errorf("got %q, %t, want %q", got, ok, sandbox)
	}
}
