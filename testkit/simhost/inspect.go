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
