package volumed

import (
	"context"
	"errors"
	"fmt"

	"github.com/warren-vm/warren/hostd/internal/capture"
	"github.com/warren-vm/warren/hostd/internal/layer"
	"github.com/warren-vm/warren/hostd/internal/volume"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
	"github.com/warren-vm/warren/hostd/internal/volumefs"
	"github.com/warren-vm/warren/internal/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// draft is a capture that has begun.
type draft struct {
	sealed bool
	// Unset for a disk-only capture:
	memory  *volume.Volume
	state   *stateBuffer
	outputs []*volumefs.Output
	lent    bool // and not returned yet
}

func (s *slot) beginCapture(st *storage, req volumeapi.BeginCaptureRequest) (reply volumeapi.BeginCaptureReply, err error) {
	if s.pin == nil {
		return reply, rpc.Errorf(rpc.Conflict, "slot %s is not attached", s.name)
	}
	if !req.DiskOnly && s.memory.Stack == nil {
		return reply, rpc.Errorf(rpc.Conflict, "slot %s has no memory to capture", s.name)
	}
	s.dropDraft()
	d := &draft{}
	s.draft, s.committed = d, ""
	reply.Full, reply.Devices = s.memoryFailed, s.devices.writable
	if req.DiskOnly {
		return reply, nil
	}
	s.memoryFailed = true
	d.memory, d.state = st.Pool().NewVolume(s.memory.Stack, s.memory.Bytes), &stateBuffer{}
	d.outputs = []*volumefs.Output{s.dir.AddOutput(volumeapi.StateOutFile, d.state)}
	if d.lent = req.Borrow; !d.lent {
		d.outputs = append(d.outputs, s.dir.AddOutput(volumeapi.MemoryOutFile, d.memory))
		return reply, nil
	}
	reply.Loan = &volumeapi.Loan{Bytes: s.memory.Bytes}
	reply.Loan.Path, err = d.memory.Head().Lend()
	return reply, err
}

func (s *slot) returnMemory(receipt []byte) error {
	d := s.draft
	if d == nil || !d.lent {
		return rpc.Errorf(rpc.Conflict, "slot %s has lent no memory", s.name)
	}
	if err := d.memory.Head().Return(receipt); err != nil {
		return err
	}
	d.lent = false
	return nil
}

func (s *slot) removeOutputs() {
	s.dir.Remove(volumeapi.MemoryOutFile)
	s.dir.Remove(volumeapi.StateOutFile)
}

func (s *slot) dropDraft() {
	if s.draft != nil && s.draft.memory != nil {
		s.removeOutputs()
		s.draft.memory.Close()
	}
	s.draft = nil
}

func (s *slot) seal() error {
	d := s.draft
	if d == nil || d.sealed {
		return rpc.Errorf(rpc.Conflict, "slot %s has no capture to seal", s.name)
	}
	if d.lent {
		return rpc.Errorf(rpc.Conflict, "the memory that slot %s lent has not been returned", s.name)
	}
	s.removeOutputs()
	err := s.dir.Fault()
	for _, o := range d.outputs {
		err = errors.Join(err, o.Err())
	}
	if err != nil {
		s.dropDraft()
		return fmt.Errorf("seal slot %s: %w", s.name, err)
	}
	for _, drive := range s.drives {
		drive.Seal()
	}
	if d.sealed = true; d.memory != nil {
		d.memory.Seal()
	}
	return nil
}

func (s *slot) commit(ctx context.Context, st *storage, req volumeapi.CommitRequest) error {
	if err := errors.Join(capture.CheckID(req.Capture), capture.CheckMeta(req.Meta)); err != nil {
		return err
	}
	if s.committed == req.Capture {
		return nil // the first reply was lost
	}
	d := s.draft
	if d == nil || !d.sealed {
		return rpc.Errorf(rpc.Conflict, "slot %s has no sealed capture to commit", s.name)
	}
	defer s.dropDraft()
	c := &capture.Capture{}
	defer c.Release()
	for _, drive := range s.drives {
		c.Drives = append(c.Drives, capture.Part{Stack: drive.Freeze(req.Shared), Bytes: drive.Size(), ReadOnly: drive.readOnly})
	}
	if d.memory != nil {
		c.Memory = capture.Part{Stack: d.memory.Freeze(req.Shared), Bytes: d.memory.Size()}
		state := d.state.take()
		blocks := int64(len(state))/layer.BlockBytes + 1
		stack, err := newStack(st.Pool(), blocks*layer.BlockBytes, func(v *volume.Volume) error { return v.WriteAt(ctx, state, 0) })
		if err != nil {
			return fmt.Errorf("save the device state of capture %s: %w", req.Capture, err)
		}
		c.State = capture.Part{Stack: stack, Bytes: int64(len(state))}
	}
	trace.Mark(ctx, "freeze")
	if err := st.Commit(req.Capture, c, req.Meta, s.pin); err != nil {
		return err
	}
	trace.Mark(ctx, "save")
	if s.committed = req.Capture; d.memory != nil {
		s.memory.Stack.Release()
		s.memory.Stack, s.memoryFailed = c.Memory.Stack.Retain(), false
	}
	return nil
}

// newStack returns a stack of what fill writes to an empty volume.
func newStack(pool *volume.Pool, bytes int64, fill func(*volume.Volume) error) (*volume.Stack, error) {
	empty := pool.NewStack(nil, 0)
	defer empty.Release()
	v := pool.NewVolume(empty, bytes)
	defer v.Close()
	if err := fill(v); err != nil {
		return nil, err
	}
	v.Seal()
	return v.Freeze(true), nil
}
