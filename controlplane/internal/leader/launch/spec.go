package launch

import (
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ErrOtherClass marks the refusal to start a capture on hosts of another class, or that failed to load it.
var ErrOtherClass = rpc.Errorf(rpc.Conflict, "no host can restore its memory")

// Spec describes a VM to start.
type Spec struct {
	// Captures are the same machine for different classes of host.
	Captures []state.Capture
	// Replaceable says that they are a template's or an image's, which can be captured anew.
	Replaceable bool
	// Boot and Shared are as in hostrpc.StartRequest.
	Boot, Shared bool
	// Unhurried says that nobody waits for a paused sandbox, so no host should make room for it.
	Unhurried bool
	// HostMemoryMiB is the least memory that the host must have.
	HostMemoryMiB int
	// Only, if set, is the one host that may be used.
	Only string
	// Near, OrCordoned and Spread are as in fleet.Need.
	Near       string
	OrCordoned bool
	Spread     map[string]int
}

// Need says which hosts can start the VM, apart from their labels. A capture that is not durable yet
// suits only the host that holds it, unless the caller will await its upload.
func (la Spec) Need(loads *LoadFailures, awaitUpload bool) fleet.Need {
	need := fleet.Need{MemoryMiB: la.Captures[0].Machine.MemoryMiB, Near: la.Near, OrCordoned: la.OrCordoned, Spread: la.Spread}
	for _, c := range la.Captures {
		if need.Captures = append(need.Captures, c.ID); !c.Durable() {
			need.Near = c.Holder
		}
	}
	need.CaptureFor = func(h fleet.Status) (string, bool) {
		for i := range la.Captures {
			c := &la.Captures[i]
			fits := c.Class == h.Class || (la.Boot || c.DiskOnly) && c.Class.Arch == h.Class.Arch
			if la.Replaceable {
				// Other releases of the VMM do not count, so that each host gets a capture of its own release.
				fits = fits && !loads.Has(c.ID, h.ID)
			} else {
				fits = fits || slices.Contains(h.OtherClasses, c.Class)
			}
			if fits && h.MemoryMiB >= la.HostMemoryMiB && (c.Durable() || c.Holder == h.ID || awaitUpload) && (la.Only == "" || la.Only == h.ID) {
				return c.ID, true
			}
		}
		return "", false
	}
	return need
}

// KeepsWarm reports whether the pool's warm sandboxes are of use on the host.
func KeepsWarm(h fleet.Status, pool state.Pool) bool {
	return !h.Gone() && !h.Cordoned && (h.SeenAt.IsZero() || h.Labels.Match(pool.RateLimits.AddLabels(pool.HostSelector)))
}
