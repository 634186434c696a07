package api

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// liveUse makes one call to each host that runs a sandbox of the page.
func (a sandboxAPI) liveUse(r request) (reply, error) {
	view := a.Store.View()
	running, token, err := a.selectSandboxes(r, view, []state.Phase{state.Running})
	if err != nil {
		return reply{}, err
	}
	items, byHost := make([]client.LiveUse, len(running)), map[string][]*client.LiveUse{}
	for i, sb := range running {
		items[i].Sandbox = listedSandbox(view, sb)
		byHost[sb.Host] = append(byHost[sb.Host], &items[i])
	}
	ctx, cancel := context.WithTimeout(r.Context(), 2*hostrpc.LatestSampleWait)
	defer cancel()
	var wg sync.WaitGroup
	for host, onHost := range byHost {
		wg.Go(func() { a.sampleOn(ctx, host, onHost) })
	}
	wg.Wait()
	return ok(client.Page[client.LiveUse]{Items: items, NextToken: token}), nil
}

// sampleOn gives each item its sample or its error.
func (a sandboxAPI) sampleOn(ctx context.Context, host string, items []*client.LiveUse) {
	vms := make([]hostrpc.VM, len(items))
	for i, item := range items {
		vms[i] = hostrpc.VM{Sandbox: item.Sandbox.ID, Epoch: item.Sandbox.Epoch}
	}
	latest, err := fleet.Call(ctx, a.Fleet, host, hostrpc.LatestSamples, vms)
	if err == nil && len(latest) != len(vms) {
		err = fmt.Errorf("it gave %d samples for %d sandboxes", len(latest), len(vms))
	}
	for i, item := range items {
		if err != nil {
			item.Error = fmt.Sprintf("ask host %s: %v", host, err)
		} else if s := latest[i].Sample; s == nil {
			item.Error = cmp.Or(latest[i].Error, "its host has no sample")
		} else {
			item.Sample = &client.UseSample{
				At: s.At, CPUPercent: s.CPUUsedPercent, MemoryUsedBytes: s.MemoryUsedBytes, MemoryTotalBytes: s.MemoryTotalBytes,
				DiskUsedBytes: s.DiskUsedBytes, DiskTotalBytes: s.DiskTotalBytes,
			}
		}
	}
}
