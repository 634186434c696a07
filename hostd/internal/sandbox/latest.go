package sandbox

import (
	"context"
	"fmt"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// LatestSamples implements hostrpc.LatestSamples.
func (m *Manager) LatestSamples(ctx context.Context, vms []hostrpc.VM) ([]hostrpc.LatestSample, error) {
	ctx, cancel := context.WithTimeout(ctx, hostrpc.LatestSampleWait)
	defer cancel()
	type answer struct {
		index int
		hostrpc.LatestSample
	}
	// Metrics waits for a VM's capture whatever ctx says, so the reply does not wait for these goroutines.
	answers, latest := make(chan answer, len(vms)), make([]hostrpc.LatestSample, len(vms))
	for i, vm := range vms {
		latest[i].Error = fmt.Sprintf("the guest did not answer within %s", hostrpc.LatestSampleWait)
		go func() {
			a := answer{index: i}
			if samples, err := m.Metrics(ctx, vm); err != nil {
				a.Error = fmt.Sprintf("%.300s", err)
			} else if len(samples) > 0 {
				a.Sample = new(samples[len(samples)-1])
			}
			answers <- a
		}()
	}
	for range vms {
		select {
		case a := <-answers:
			latest[a.index] = a.LatestSample
		case <-ctx.Done():
			return latest, nil
		}
	}
	return latest, nil
}
