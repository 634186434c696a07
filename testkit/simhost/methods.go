package simhost

import (
	"context"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// The methods here run under h.mu, but for waitDurable.

func (h *Host) running(id hostrpc.VM) (*vm, error) {
	if v := h.vms[id]; v != nil && v.end == nil {
		return v, nil
	}
	return nil, rpc.Errorf(rpc.NotFound, "no such VM runs")
}

func (h *Host) open(capture string) (image, error) {
	h.pin(capture)
	if img, ok := h.held[capture]; ok {
		return img, nil
	}
	if img, ok := h.cfg.Store.get(capture); ok {
		return img, nil
	}
	return image{}, rpc.Errorf(rpc.Damaged, "capture %s is missing", capture)
}

func (h *Host) pin(capture string) {
	if h.pass.pinned != nil {
		h.pass.pinned[capture] = true
	}
}

func (h *Host) hold(capture string, img image) {
	h.pin(capture)
	if h.held[capture] = img; !h.stalled {
		h.upload(capture, img)
	}
}

func (h *Host) publish(id string, img image) {
	h.hold(id, img)
	h.upload(id, img)
}

func (h *Host) start(req hostrpc.StartRequest) (none rpc.Empty, _ error) {
	img, err := h.open(req.Capture)
	boot := req.Boot || img.diskOnly
	switch {
	case err != nil:
		return none, err
	case h.stopped[req.VM]:
		return none, rpc.Errorf(rpc.Conflict, "the VM was stopped")
	case len(h.vms) >= h.cfg.MaxVMs && len(h.guests()) >= h.cfg.MaxVMs, h.memoryShort && !req.Resume:
		return none, rpc.Errorf(rpc.Busy, "the host is full")
	case boot:
		img.memory, img.class = "", h.class()
	case img.class != h.class() && !slices.Contains(h.otherClasses, img.class):
		return none, rpc.Errorf(rpc.Invalid, "the capture is of another class")
	case h.refusesLoad != nil && h.refusesLoad(req.Capture):
		return none, rpc.Errorf(rpc.Unloadable, "the VMM cannot load capture %s", req.Capture)
	}
	if old := h.vms[req.VM]; old != nil {
		old.stopped = true
	}
	h.vms[req.VM] = &vm{Guest: Guest{req, img.disk, img.memory}, class: img.class, lastUsed: time.Now(), expiry: time.Now().Add(req.Lease)}
	h.order = append(h.order, h.vms[req.VM])
	return none, nil
}

func (h *Host) update(req hostrpc.UpdateRequest) (none rpc.Empty, _ error) {
	v, err := h.running(req.VM)
	if err == nil {
		if v.Lease != req.Lease {
			v.expiry = time.Now().Add(req.Lease)
		}
		v.Settings, v.closed, v.digest = req.Settings, req.Closed, 0
		if !req.Closed && (!req.KeepIdle || h.cfg.ListsAll) { // the first release knows no KeepIdle
			v.lastUsed = time.Now()
		}
	}
	return none, err
}

func (h *Host) capture(req hostrpc.CaptureRequest) (none hostrpc.CaptureSize, _ error) {
	v, err := h.running(req.VM)
	if err != nil {
		return none, err
	}
	h.hold(req.Capture, image{class: v.class, disk: v.Disk, memory: v.Memory, diskOnly: req.DiskOnly})
	if req.Pause {
		v.end = &hostrpc.End{Cause: hostrpc.Paused, Capture: req.Capture, DiskOnly: req.DiskOnly, Resume: req.Resume, Size: v.size()}
		h.outbox.tellEnd(v)
	}
	return v.size(), nil
}

func (h *Host) stop(id hostrpc.VM) (none rpc.Empty, _ error) {
	if v := h.vms[id]; v != nil {
		h.outbox.tellEnd(v)
		v.stopped = true
	}
	delete(h.vms, id)
	h.stopped[id] = true
	return none, nil
}

func (h *Host) inspect(id hostrpc.VM) (hostrpc.VMStatus, error) {
	if v := h.vms[id]; v != nil {
		return v.status(time.Now()), nil
	}
	return hostrpc.VMStatus{}, rpc.Errorf(rpc.NotFound, "no such VM")
}

func (h *Host) waitDurable(ctx context.Context, ref hostrpc.CaptureRef) (none rpc.Empty, _ error) {
	for ctx.Err() == nil {
		h.mu.Lock()
		_, held := h.held[ref.Capture]
		stored, wrong := h.cfg.Store.Has(ref.Capture), h.storeStatus().Mismatch(h.told)
		named := h.cfg.StoreAt != Unnamed
		h.mu.Unlock()
		if named && wrong != "" {
			return none, rpc.Errorf(rpc.Unavailable, "%s", wrong)
		} else if stored {
			return none, nil
		} else if !held {
			return none, rpc.Errorf(rpc.NotFound, "capture %s is neither here nor in the store", ref.Capture)
		}
		time.Sleep(reportInterval / 5)
	}
	return none, ctx.Err()
}

func (h *Host) forget(list hostrpc.CaptureList) (none rpc.Empty, _ error) {
	for _, id := range list.Captures {
		delete(h.held, id)
	}
	return none, nil
}

func (h *Host) verify(list hostrpc.CaptureList) (result hostrpc.VerifyResult, _ error) {
	for _, id := range list.Captures {
		if result.Layers++; !h.cfg.Store.Has(id) {
			result.Problems = append(result.Problems, hostrpc.Problem{Capture: id, Object: id, Message: "missing"})
		}
	}
	return result, nil
}
