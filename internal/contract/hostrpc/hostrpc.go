// Package hostrpc is the whole contract between the control plane and hostd.
//
// Both directions use mutual TLS from the cluster's authority. The control plane makes every ID
// and epoch, and decides what should exist. A host does as it is told and reports what it has.
package hostrpc

import "github.com/warren-vm/warren/internal/contract/rpc"

// SendReport is served by the control plane. A host calls it every ReportInterval, and at once
// when a VM ends or a capture becomes durable. Its certificate says which host it is.
const SendReport rpc.Method[Report, ReportReply] = "/control/v1/report"

// Methods that hostd serves for VMs. Each finishes its work even if the caller goes away.
const (
	// Start restores or boots a VM, and returns once its agent has taken the identity. It is
	// idempotent. Errors: Busy if the host is full, Conflict if the VM was already stopped,
	// Invalid if the capture's memory is of another class, Damaged if the capture is unreadable,
	// Unloadable if the VMM refuses it.
	Start rpc.Method[StartRequest, rpc.Empty] = "/host/v1/start"
	// Update gives a running VM new settings, as when a warm one is claimed.
	Update rpc.Method[UpdateRequest, rpc.Empty] = "/host/v1/update"
	// Capture returns once the capture is on the host's disk. The host uploads it in the
	// background and holds it until Forget. After an *rpc.Error other than NotFound the VM still
	// runs, unless Inspect says otherwise.
	Capture rpc.Method[CaptureRequest, CaptureSize] = "/host/v1/capture"
	// Stop kills a VM, or drops the record of an ended one, and refuses a late Start of it.
	// Stopping an unknown VM succeeds.
	Stop rpc.Method[VM, rpc.Empty] = "/host/v1/stop"
	// Inspect waits for any Start or Capture of the VM and returns its status, or NotFound.
	Inspect rpc.Method[VM, VMStatus] = "/host/v1/inspect"
)

// Methods that hostd serves for stored data.
const (
	// WaitDurable returns once the capture and all its layers are in the store.
	WaitDurable rpc.Method[CaptureRef, rpc.Empty] = "/host/v1/wait-durable"
	// Forget ends the host's hold on captures. The control plane calls it when Raft records a
	// capture as durable, or when Raft has no record of it and no operation is about to add one.
	// VMs that run from a forgotten capture are unharmed. Unknown captures are ignored.
	Forget rpc.Method[CaptureList, rpc.Empty] = "/host/v1/forget"
	// Verify reads every byte of the captures from the store, past the cache.
	Verify rpc.Method[CaptureList, VerifyResult] = "/host/v1/verify"
)

// Traffic for a guest is an ordinary HTTP request to hostd's address with these headers. hostd
// removes them and passes on the rest, the Host header and upgrades included, without buffering.
// It aborts the connection if the guest's side breaks in mid-reply.
const (
	HeaderSandbox = "Warren-Sandbox"
	HeaderEpoch   = "Warren-Epoch"
	HeaderPort    = "Warren-Port"
	// HeaderTLS, if present, says that the port speaks TLS. Its certificate is not checked.
	HeaderTLS = "Warren-Tls"
	// HeaderRefusal marks a 502 that hostd made itself. It is removed from guests' replies.
	HeaderRefusal = "Warren-Refusal"
)

// Values of HeaderRefusal.
const (
	RefusalNoVM       = "no-vm"       // the VM has ended or never ran here; the guest saw nothing
	RefusalPortClosed = "port-closed" // nothing listens on the port
	RefusalBroken     = "broken"      // the guest dropped the request without a reply
)

// AgentPort is where the guest agent serves E2B's envd protocol.
const AgentPort = 49983
