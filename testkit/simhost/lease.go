package simhost

import (
	"context"
	"net/http"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// send reports what has changed, and takes in the renewals.
func (h *Host) send(ctx context.Context, client rpc.Client, r hostrpc.Report, vms []*vm) {
	h.mu.Lock()
	muted := h.muted
	h.mu.Unlock()
	if muted {
		return
	}
	sent, answer := time.Now(), func(*hostrpc.ReportReply) bool { return false }
	if h.cfg.ListsAll {
		for i := range r.VMs {
			r.VMs[i].Digest = 0
		}
	} else {
		r, answer = h.reporter.Load().Changes(r)
	}
	reply, err := hostrpc.SendReport.Call(ctx, client, r)
	if err == nil {
		answer(&reply)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.reportErr, h.listed = err, h.listed+len(r.VMs); err == nil {
		h.answered++
	}
	// Renewals come in the order of the report.
	for _, v := range vms {
		if len(reply.Renewed) == 0 || reply.Renewed[0] != v.VM {
			continue
		}
		if reply.Renewed = reply.Renewed[1:]; sent.Add(v.Lease - reply.Age).After(v.expiry) {
			v.expiry = sent.Add(v.Lease - reply.Age)
		}
	}
}

// serveTraffic holds a request until the leader has confirmed its VM, as hostd does.
func (h *Host) serveTraffic(w http.ResponseWriter, r *http.Request) {
	if h.cfg.ListsAll || h.cfg.Unfenced || h.reporter.Load().Admit(w, r, func() {}) {
		h.serveGuestOrCommand(w, r)
	}
}

// Reports counts the host's reports that were answered, and the VMs that all its reports have listed.
func (h *Host) Reports() (answered, listed int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.answered, h.listed
}

func (h *Host) frozen(v *vm) bool {
	return v.Lease > 0 && time.Now().After(v.expiry) && !h.cfg.Unfenced
}

// addressee needs h.mu. It returns the VM that traffic goes to, or else the refusal.
func (h *Host) addressee(id hostrpc.VM) (_ *vm, refusal string) {
	switch v, err := h.running(id); {
	case err != nil || v.closed && !h.cfg.Unfenced:
		return nil, hostrpc.RefusalNoVM
	case h.frozen(v):
		return nil, hostrpc.RefusalFrozen
	default:
		return v, ""
	}
}

// Mute keeps the host's reports from being sent, or lets them through again. It still serves calls.
func (h *Host) Mute(muted bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.muted = muted
}

// ReportError returns the error of the last report.
func (h *Host) ReportError() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.reportErr
}

// Executes reports whether the host has a VM of the sandbox that is neither ended nor frozen.
func (h *Host) Executes(sandbox string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, v := range h.vms {
		if id.Sandbox == sandbox && v.end == nil && !h.frozen(v) {
			return true
		}
	}
	return false
}
