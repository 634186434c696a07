package e2e

import (
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
)

func TestAMountOverAFileIsTheCallersError(t *testing.T) {
	d := harness.Shared(t)
	v := newVolume(t, d.Client, d.Endpoint, "misplaced")
	_, err := d.Client.CreateSandbox(t.Context(), client.CreateSandboxRequest{Mounts: []client.Mount{{Volume: v.ID, Path: "/etc/passwd"}}})
	ensure.Error(t, err, client.ErrInvalid, "/etc/passwd: not a directory")
}
