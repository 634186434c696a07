package hostrpc

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods that every host serves for a pass of garbage collection. Package collection makes the calls.
const (
	// BeginCollection makes the host note all that it holds from now on. It ends any earlier pass.
	BeginCollection rpc.Method[Collection, rpc.Empty] = "/host/v1/begin-collection"
	// Pins names all that the host has held since BeginCollection. It returns NotFound if the
	// host has restarted or begun another pass since.
	Pins rpc.Method[Collection, PinList] = "/host/v1/pins"
	// PingStorage is answered at once by a storage server that works, however long its other calls take.
	PingStorage rpc.Method[rpc.Empty, rpc.Empty] = "/host/v1/ping-storage"
)

// Methods of the sweeper, the one host that keeps the ledger and deletes. All but OpenLedger return NotFound, and do
// nothing, unless their LedgerStep is the next of the session that the host has open.
const (
	// OpenLedger reads the ledger from the store, and begins the session with that ID, in which nothing is a root yet.
	OpenLedger rpc.Method[string, OpenLedgerReply] = "/host/v1/open-ledger"
	// UpdateLedger says what has changed. It does not reach the store.
	UpdateLedger rpc.Method[LedgerUpdate, rpc.Empty] = "/host/v1/update-ledger"
	// Audit lists the whole store, so that later sweeps also judge the objects that nobody has reported.
	Audit rpc.Method[AuditRequest, rpc.Empty] = "/host/v1/audit"
	// Sweep deletes what nothing needs any more.
	Sweep rpc.Method[SweepRequest, SweepResult] = "/host/v1/sweep-ledger"
)

// Collection names one pass.
type Collection struct {
	ID string `json:"id"`
}

// PinList names what must be kept on a host's account.
type PinList struct {
	Captures []string `json:"captures,omitempty"`
	Layers   []string `json:"layers,omitempty"`
	// Written is what the host has begun to upload since its last reply. It says so only once. What gets lost that way
	// is left to an audit.
	Written Written `json:"written,omitzero"`
}

// Written describes uploads, which need not have finished.
type Written struct {
	Captures map[string]ManifestSummary `json:"captures,omitempty"`
	// Layers has the number of each layer's packs. None of these layers was in the store when its upload began.
	Layers map[string]int `json:"layers,omitempty"`
}

// ManifestSummary is all that collection needs of a manifest.
type ManifestSummary struct {
	// Layers holds the IDs of all its layers, 16 bytes each.
	Layers []byte `json:"layers,omitempty"`
	Bytes  int    `json:"bytes"`
}

// OpenLedgerReply is the reply of OpenLedger.
type OpenLedgerReply struct {
	// AuditedAt is when the last complete audit began. It is zero if the ledger knows of none.
	AuditedAt time.Time `json:"audited_at,omitzero"`
}

// LedgerStep numbers the calls of a session from 1, so that a sweeper never acts without an update that was lost.
type LedgerStep struct {
	Session string `json:"session"`
	Number  uint64 `json:"step"`
}

// LedgerUpdate is the argument of UpdateLedger.
type LedgerUpdate struct {
	LedgerStep
	// Roots are captures that Raft now records as durable, or that a backup keeps.
	Roots []string `json:"roots,omitempty"`
	// Released are captures that have been roots, if only between two passes, and are no more.
	Released []string      `json:"released,omitempty"`
	Written  []HostWritten `json:"written,omitempty"`
}

// HostWritten is one host's Written.
type HostWritten struct {
	Host string `json:"host"`
	// After is the step of the sweep for which the host last gave its pins, or 0. All these uploads began later.
	After uint64 `json:"after,omitempty"`
	Written
}

// AuditRequest is the argument of Audit.
type AuditRequest struct {
	LedgerStep
	Now time.Time `json:"now"`
}

// SweepRequest is the argument of Sweep.
type SweepRequest struct {
	LedgerStep
	// Pins is the union of the pins of the hosts that have answered.
	Pins PinList `json:"pins"`
	// Answered is the step of a sweep, at or after which every host has either given its pins or had nothing.
	// With no host silent, it is this step.
	Answered uint64 `json:"answered"`
	// Grace is how long before Now a sweep must have first found an object unreferenced, for this one
	// to delete it. Now is by the leader's clock.
	Grace time.Duration `json:"grace,omitempty"`
	Now   time.Time     `json:"now"`
	// Lost has the time of the loss of each host that may yet hand in what it had.
	Lost map[string]time.Time `json:"lost,omitempty"`
}

// SweepResult is the reply of Sweep.
type SweepResult struct {
	Objects int   `json:"objects"`
	Bytes   int64 `json:"bytes"`
	// Due is when the first grace period of what was kept ends. It is zero if nothing waits for that.
	Due time.Time `json:"due,omitzero"`
	// Unanswered counts the captures and layers that only wait for a host's answer.
	Unanswered int `json:"unanswered,omitempty"`
	// Unreadable, unless it is empty, names a root whose layers are unknown and for which layers were kept, and the cause.
	Unreadable string `json:"unreadable,omitempty"`
	// Unsaved, unless it is empty, says why the ledger could not be written to the store.
	Unsaved string `json:"unsaved,omitempty"`
}

// Plus adds what another sweep has deleted, and when it is due.
func (r SweepResult) Plus(other SweepResult) SweepResult {
	if r.Due.IsZero() || !other.Due.IsZero() && other.Due.Before(r.Due) {
		r.Due = other.Due
	}
	r.Objects, r.Bytes = r.Objects+other.Objects, r.Bytes+other.Bytes
	return r
}
