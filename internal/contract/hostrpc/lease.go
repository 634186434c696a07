package hostrpc

import (
	"errors"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ReportReply renews leases.
//
// A VM whose Settings have a Lease may run for that long after it got the setting, and after each
// renewal. When the time is up its host freezes it, until the next renewal or Stop. The control plane
// starts the sandbox elsewhere only when it has renewed nothing for the lease and a margin. Only
// lengths of time cross the wire, so the clocks need not agree.
type ReportReply struct {
	// Renewed lists the leased VMs of the report that are still the host's to run.
	Renewed []VM `json:"renewed,omitempty"`
	// Age is how long before the host sent its report the renewals count from.
	Age time.Duration `json:"age,omitempty"`
}

// RefusalFrozen is a value of HeaderRefusal: the VM's lease has lapsed, and the guest saw nothing.
const RefusalFrozen = "frozen"

// IsRemoved reports whether a host's call was refused because the host was removed from the cluster.
func IsRemoved(err error) bool {
	refusal, ok := errors.AsType[*rpc.Error](err)
	return ok && refusal.Code == rpc.Denied && strings.HasPrefix(refusal.Message, "host ") && strings.HasSuffix(refusal.Message, " was removed from the cluster")
}
