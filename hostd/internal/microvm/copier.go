package microvm

import (
	"context"
	"fmt"

	"github.com/warren-vm/warren/hostd/internal/layer"
	"github.com/warren-vm/warren/hostd/internal/vmm"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
)

// copier captures a VM whose driver copies its memory, into a file that the volume server has lent.
type copier struct {
	vm     *VM
	driver vmm.PageCopier
	loan   *layer.Loan
}

func (v *VM) newCopier(driver vmm.PageCopier, lent volumeapi.Loan) (*copier, error) {
	loan, err := layer.OpenLoan(lent.Path, lent.Bytes)
	if err != nil {
		return nil, fmt.Errorf("open the volume server's file for the memory: %w", err)
	}
	return &copier{vm: v, driver: driver, loan: loan}, nil
}

func (c *copier) copyAhead(ctx context.Context) error { return c.driver.CopyAhead(ctx, c.loan) }

// capture is like vmm.VM's Capture.
func (c *copier) capture(ctx context.Context, full bool) error {
	if err := c.driver.CaptureTo(ctx, full, c.loan); err != nil {
		return err
	}
	req := volumeapi.ReturnMemoryRequest{Slot: volumeapi.Slot{Name: c.vm.slot.Name}, Receipt: c.loan.Receipt()}
	if _, err := volumeapi.ReturnMemory.Call(ctx, c.vm.host.Volumes, req); err != nil {
		return fmt.Errorf("hand over the memory: %w", err)
	}
	return nil
}

// close cannot lose an error: the volume server has the file open too, and syncs it.
func (c *copier) close() { _ = c.loan.Close() }
