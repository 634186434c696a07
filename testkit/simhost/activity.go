package simhost

import (
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// outbox holds the items that the control plane has not taken.
type outbox struct {
	seq   uint64
	items []hostrpc.Activity
}

// Tell has the sandbox's running VM tell of something that it has done. The item's totals are the VM's from then on.
func (h *Host) Tell(sandbox string, item hostrpc.Activity) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, v := range h.vms {
		if id.Sandbox == sandbox && v.end == nil {
			item.VM, v.totals = id, item.Totals
			h.outbox.add(item)
		}
	}
}

func (o *outbox) add(item hostrpc.Activity) {
	o.seq = max(o.seq+1, uint64(time.Now().UnixMicro()))
	item.Seq = o.seq
	o.items = append(o.items, item)
}

// tellEnd adds a VM's last item, once. A VM that has told of nothing has used a millisecond of CPU time.
func (o *outbox) tellEnd(v *vm) {
	if v.toldEnd {
		return
	}
	item := hostrpc.Activity{VM: v.VM, Totals: v.totals, Final: true}
	if v.toldEnd = true; v.totals == (hostrpc.Totals{}) {
		now := time.Now().UnixMilli()
		item.Totals, item.CPU = hostrpc.Totals{CPUMillis: 1, PeakMemoryMiB: 1}, []hostrpc.CPUSpan{{From: now, To: now + 1, Millis: 1}}
	}
	o.add(item)
}

func (h *Host) takeActivity(req hostrpc.ActivityRequest) (hostrpc.ActivityReply, error) {
	const mostItems = 2000
	for _, id := range req.Fresh {
		if v := h.vms[id]; v != nil && v.end != nil {
			h.outbox.tellEnd(v)
		}
	}
	o := &h.outbox
	o.items = slices.DeleteFunc(o.items, func(item hostrpc.Activity) bool { return item.Seq <= req.Recorded })
	reply := hostrpc.ActivityReply{Items: slices.Clone(o.items[:min(len(o.items), mostItems)]), More: len(o.items) > mostItems, Now: time.Now()}
	reply.Idle = !reply.More
	for _, v := range h.vms {
		if reply.Idle = reply.Idle && v.toldEnd; !reply.Idle {
			break
		}
	}
	return reply, nil
}

// size is that of a capture of the VM. Each has a page of device state, and shares nothing with the last.
func (v *vm) size() hostrpc.CaptureSize {
	bytes := int64(4096 + len(v.Disk) + len(v.Memory))
	return hostrpc.CaptureSize{Bytes: bytes, AddedBytes: bytes}
}
