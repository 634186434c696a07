package sandboxes

import (
	"errors"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// A VM that starts gets its entrypoint along with its other settings. A warm one gets it only after its claim is
// committed: a claim that fails puts the VM back in its pool, which must not hold what ran with a caller's variables.

// withoutEntrypoint returns the settings that a warm VM is given before its claim is committed.
func withoutEntrypoint(sb state.Sandbox) state.Sandbox {
	sb.Entrypoint = false
	return sb
}

// runEntrypoint starts the entrypoint of a locked sandbox that was just claimed, and deletes the sandbox if that fails.
func (o *Owner) runEntrypoint(sb state.Sandbox) error {
	if !sb.Entrypoint {
		return nil
	}
	err := o.vms.Update(sb)
	if err == nil {
		return nil
	}
	if err := o.Delete(sb.Team, sb.ID); err != nil {
		return err
	}
	if errors.Is(err, rpc.Unrunnable) {
		return rpc.Errorf(rpc.Invalid, "%v", err)
	}
	return term.HostError("start the entrypoint", sb.Host, err)
}

// repeatEntrypoint is for a create that is repeated because its first leader was lost, perhaps between the two steps.
func (o *Owner) repeatEntrypoint(sb state.Sandbox) error {
	if !sb.Entrypoint {
		return nil
	}
	return o.vms.Locked(sb.ID, func(sb state.Sandbox) error {
		if sb.Phase != state.Running {
			return nil // its resume will do it
		}
		if err := o.vms.Update(sb); err != nil {
			return term.HostError("start the entrypoint", sb.Host, err)
		}
		return nil
	})
}
