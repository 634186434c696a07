package simhost

import "github.com/warren-vm/warren/internal/contract/hostrpc"

func (h *Host) latestSamples(vms []hostrpc.VM) ([]hostrpc.LatestSample, error) {
	latest := make([]hostrpc.LatestSample, len(vms))
	for i, vm := range vms {
		if samples, err := h.metrics(vm); err != nil {
			latest[i].Error = err.Error()
		} else {
			latest[i].Sample = &samples[len(samples)-1]
		}
	}
	return latest, nil
}

// diff takes a guest's disk for the one file at the path. A template has no such file.
func (h *Host) diff(req hostrpc.DiffRequest) (result hostrpc.DiffResult, _ error) {
	var after, before image
	var err error
	if req.Capture != "" {
		after, err = h.open(req.Capture)
	} else if v, notRunning := h.running(req.VM); notRunning != nil {
		err = notRunning
	} else {
		after.disk = v.Disk
	}
	change := hostrpc.FileAdded
	if err == nil && req.Base != "" {
		change = hostrpc.FileChanged
		before, err = h.open(req.Base)
	}
	if before.disk != after.disk {
		result.Changes = []hostrpc.FileChange{{Path: []byte(req.Path), Change: change, Type: hostrpc.TypeFile, Size: int64(len(after.disk))}}
	}
	return result, err
}
