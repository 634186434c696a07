// Package egress is the process that holds a host's egress proxies, and hostd's link to it.
//
// hostd starts the process when a sandbox first needs it, and it outlives hostd as the VMMs do. It listens and
// connects inside each sandbox's network namespace, so it reaches nothing that the kernel's rules close to guests.
package egress

import (
	"github.com/warren-vm/warren/hostd/internal/vm/egress/dns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// What the kernel's rules in a namespace know of the proxy.
const (
	// Port takes the guest's connections, on the gateway's address. A VMM may not bind so low a port.
	Port = 1000
	// Mark is on the packets of the proxy's connections to servers. A VMM may not set one.
	Mark = 1
)

// Subcommand of warren-hostd calls Serve with its one argument.
const Subcommand = "egress"

// The process's files, in the host's data directory.
const (
	socketFile = "egress.sock"
	// lockFile is locked for as long as the process lives.
	lockFile = "egress.lock"
	// errorFile is its standard error, to which it writes only as it dies.
	errorFile = "egress.err"
)

// GuestID is the inode of a guest's network namespace. The kernel does not reuse it while the process holds the namespace.
type GuestID uint64

// Spec is what the process is told of one guest. It holds no secret's value.
type Spec struct {
	ID GuestID `json:"id"`
	// Namespace is a path that opens the guest's network namespace.
	Namespace string `json:"namespace"`
	// Sandbox is the ID by which the control plane gives the guest's secrets.
	Sandbox string `json:"sandbox,omitempty"`
	// Egress may have ceased to need the proxy. The process then keeps only the guest's log.
	Egress    hostrpc.Egress `json:"egress"`
	Closed    policy.Spans   `json:"closed"`
	Resolvers dns.Resolvers  `json:"resolvers"`
}

// The methods, on socketFile. A new hostd calls getStatus, getLog and exit on the process of an earlier release.
const (
	getStatus rpc.Method[rpc.Empty, status]             = "/egress/v1/status"
	getLog    rpc.Method[GuestID, []hostrpc.EgressLine] = "/egress/v1/log"
	exit      rpc.Method[rpc.Empty, rpc.Empty]          = "/egress/v1/exit"

	setGuest    rpc.Method[setRequest, rpc.Empty] = "/egress/v1/set"
	removeGuest rpc.Method[GuestID, rpc.Empty]    = "/egress/v1/remove"
	// awaitNeeds returns once the needs have another version than the given one. No needs have version 0.
	awaitNeeds      rpc.Method[uint64, needs]                       = "/egress/v1/needs"
	giveSecrets     rpc.Method[hostrpc.SecretList, rpc.Empty]       = "/egress/v1/secrets"
	giveCertificate rpc.Method[hostrpc.ProxyCertificate, rpc.Empty] = "/egress/v1/certificate"
)

type status struct {
	// Program identifies the file that the process runs.
	Program string    `json:"program"`
	Guests  []GuestID `json:"guests"`
}

type setRequest struct {
	Spec
	// Log begins the log of a guest that the process does not have yet.
	Log []hostrpc.EgressLine `json:"log,omitempty"`
}

// needs are what the process wants from the control plane.
type needs struct {
	// Version changes when a guest comes to wait for something.
	Version uint64                 `json:"version"`
	Secrets []hostrpc.WantedSecret `json:"secrets,omitempty"`
	// Key is set if it needs a certificate.
	Key *hostrpc.ProxyKey `json:"key,omitempty"`
}
