package microvm

import (
	"context"
	"errors"
	"fmt"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// RunEntrypoint starts the image's ENTRYPOINT and CMD, unless the guest has done so since it booted. The guest's memory
// holds that fact, so it follows every capture. The error is rpc.Unrunnable if the guest cannot start them.
func (v *VM) RunEntrypoint(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	return v.during(ctx, v.runEntrypoint)
}

func (v *VM) runEntrypoint(ctx context.Context) error {
	_, err := v.Envd().StartEntrypoint(ctx, envd.EntrypointRequest{Once: true})
	if _, refused := errors.AsType[*envd.Error](err); refused {
		return rpc.Errorf(rpc.Unrunnable, "the entrypoint cannot start: %v", err)
	} else if err != nil {
		return fmt.Errorf("start the entrypoint: %w", err)
	}
	return nil
}
