package controlplane

import (
	"context"
	"net/http"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/monitor"
	"github.com/warren-vm/warren/internal/pki"
)

// exportRecords is served by every node, whether it leads or not, to one that lacks a part of the archive.
const exportRecords rpc.Method[archive.Request, archive.Piece] = "/node/v1/export-records"

const (
	exportTimeout = time.Minute
	// copyWait is how long the removal of a node waits for the leader to have copied the records.
	copyWait = 10 * time.Second
)

// withExport adds exportRecords to the cluster listener's handler.
func (n *node) withExport(rest http.Handler) http.Handler {
	export := http.NewServeMux()
	exportRecords.Handle(export, n.archive.Export)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != string(exportRecords) {
			rest.ServeHTTP(w, r)
		} else if _, err := n.identity.Admit(r.TLS, pki.Node); err != nil {
			rpc.WriteError(w, err)
		} else {
			export.ServeHTTP(w, r)
		}
	})
}

// keepRecords tends the archive until ctx ends.
func (n *node) keepRecords(ctx context.Context) error {
	n.archive.Run(ctx, n.archivePeers)
	return nil
}

func (n *node) archivePeers() (peers []archive.Peer) {
	for _, m := range n.raft.Members() {
		if m.ID != n.raft.ID {
			peers = append(peers, func(ctx context.Context, want archive.Request) (archive.Piece, error) {
				ctx, cancel := context.WithTimeout(ctx, exportTimeout)
				defer cancel()
				return exportRecords.Call(ctx, rpc.Client{HTTP: &http.Client{Transport: n.peers}, Base: "https://" + m.Address}, want)
			})
		}
	}
	return peers
}

// checkRecordsCopied keeps the last node that has the older records from being removed before the leader has them.
func (n *node) checkRecordsCopied(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, copyWait)
	defer cancel()
	if !n.archive.AwaitCopies(ctx) {
		return rpc.Errorf(rpc.Conflict, "the leader is still copying the records of sandboxes from the other nodes; try again later")
	}
	return nil
}

func (n *node) sampleRecords(emit monitor.Emit) {
	stats := n.archive.Stats()
	emit("warren_records_bytes", "What the records of sandboxes take on this node's disk.", float64(stats.Bytes))
	emit("warren_records_complete_seconds", "How far back this node has every record.", stats.CompleteFor.Seconds())
}
