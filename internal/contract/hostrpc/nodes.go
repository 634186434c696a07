package hostrpc

import "github.com/warren-vm/warren/internal/contract/rpc"

// ListNodes is served by the control plane. Hosts call it every few seconds.
const ListNodes rpc.Method[rpc.Empty, NodeList] = "/control/v1/nodes"

// NodeList describes the control plane to a host.
type NodeList struct {
	// Addresses are those of the nodes' cluster listeners. Any of them serves any call.
	Addresses []string `json:"addresses"`
	// Removed names the nodes whose certificates no longer count.
	Removed []string `json:"removed,omitempty"`
}
