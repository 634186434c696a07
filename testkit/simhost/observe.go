package simhost

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// metrics has a sample from an hour ago, and one from now in which the guest's memory is in use.
func (h *Host) metrics(id hostrpc.VM) ([]hostrpc.Sample, error) {
	v, err := h.running(id)
	if err != nil {
		return nil, err
	}
	return []hostrpc.Sample{{At: time.Now().Add(-time.Hour)}, {At: time.Now(), MemoryUsedBytes: int64(len(v.Memory))}}, nil
}

// journal says that the guest has just run its memory as a command, which failed.
func (h *Host) journal(id hostrpc.VM) ([]hostrpc.Event, error) {
	v, err := h.running(id)
	if err != nil {
		return nil, err
	}
	return []hostrpc.Event{{At: time.Now(), PID: 7, Command: v.Memory}, {At: time.Now(), PID: 7, Exit: &hostrpc.Exit{Code: 1}}}, nil
}
