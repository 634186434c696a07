package microvm

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ReasonStorageLost is why VMs end when the process that serves their memory and disks has died.
const ReasonStorageLost = "the host's storage server died"

const maxReasonBytes = 4096

// kernelShutdown is in the last line of a kernel that restarts, halts or powers off.
const kernelShutdown = "] reboot: "

// diagnose says why the VMM has exited.
func (v *VM) diagnose() hostrpc.End {
	// Check storage first, since its failure can make a guest die in any manner.
	reason := v.host.storageStatus(v.slot.Name).Fault
	if reason == "" {
		reason = v.process.Fault()
	}
	if reason == "" && v.slot.Group.OOMKills() > 0 {
		reason = "the host killed the VMM for lack of memory"
	}
	end := hostrpc.End{Cause: hostrpc.PlatformFault, Reason: reason}
	if reason == "" {
		end = readConsole(v.process.Console.Lines(), v.process.Status())
	}
	if len(end.Reason) > maxReasonBytes {
		end.Reason = strings.ToValidUTF8(end.Reason[:maxReasonBytes], "")
	}
	return end
}

// storageStatus asks the storage server about a slot. If the server has died, that is reported as the slot's fault.
func (h *Host) storageStatus(slot string) storageapi.SlotStatus {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	status, err := storageapi.Watch.Call(ctx, h.Storage, storageapi.WatchRequest{})
	if ctx.Err() != nil {
		return storageapi.SlotStatus{}
	}
	i := slices.IndexFunc(status.Slots, func(s storageapi.SlotStatus) bool { return s.Name == slot })
	if err != nil || i < 0 {
		return storageapi.SlotStatus{Fault: ReasonStorageLost}
	}
	return status.Slots[i]
}

// explainStart replaces the error of a start with the fault of the slot's storage, if it has one.
func (h *Host) explainStart(slot string, err error) error {
	switch s := h.storageStatus(slot); {
	case s.Damaged:
		return rpc.Errorf(rpc.Damaged, "%s", s.Fault)
	case s.Fault == ReasonStorageLost:
		return rpc.Errorf(rpc.Unavailable, "%s", s.Fault)
	case s.Fault != "":
		return errors.New(s.Fault)
	}
	return err
}

// readConsole finds the reason for a VMM's exit in what it and its guest printed.
func readConsole(lines []string, status string) hostrpc.End {
	last := func(text string) int {
		for i, line := range slices.Backward(lines) {
			if strings.Contains(line, text) {
				return i
			}
		}
		return -1
	}
	const context = 20 // lines
	tail := strings.Join(lines[max(0, len(lines)-context):], "\n")
	if i := last(agentapi.FatalPrefix); i >= 0 {
		_, why, _ := strings.Cut(lines[i], agentapi.FatalPrefix)
		return hostrpc.End{Cause: hostrpc.WorkloadFault, Reason: "the guest's agent failed: " + why}
	}
	if i := last("Kernel panic - "); i >= 0 {
		_, why, _ := strings.Cut(lines[i], "Kernel panic - ")
		return hostrpc.End{Cause: hostrpc.WorkloadFault, Reason: "guest: Kernel panic - " + why + "\n" + tail}
	}
	if last(agentapi.ShutdownLine) >= 0 || last(kernelShutdown) >= 0 || status == "exited with status 0" {
		return hostrpc.End{Cause: hostrpc.WorkloadFault, Reason: "the guest shut down or rebooted"}
	}
	return hostrpc.End{Cause: hostrpc.PlatformFault, Reason: strings.TrimSpace("the VMM " + status + "\n" + tail)}
}
