package hostrpc

// Eviction is a host's request that the control plane pause a VM, because memory is short or its
// storage server is about to stop.
type Eviction string

// The kinds.
const (
	// EvictIdle is for a sandbox that can wait until a host has room to spare, or a request comes.
	EvictIdle Eviction = "idle"
	// EvictBusy is for one that is at work, and must be resumed as soon as a host has room.
	EvictBusy Eviction = "busy"
)
