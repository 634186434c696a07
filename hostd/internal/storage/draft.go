package storage

import (
	"context"
	"errors"
	"fmt"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/fusefs"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// draft is a capture between BeginCapture and Commit.
type draft struct {
	sealed bool
	// Unset for a disk-only capture:
	base      *layered.Stack // the slot's memory
	memory    *layered.File  // base, under what is written to MemoryOutFile
	wroteFile bool           // as of the seal
	state     *stateBuffer
	outputs   []*fusefs.Output
	incoming  *layer.Incoming // nil unless the caller asked for it, and once it is taken
}

func (s *slot) beginCapture(st *storage, req storageapi.BeginCaptureRequest) (reply storageapi.BeginCaptureReply, err error) {
	if s.pin == nil {
		return reply, rpc.Errorf(rpc.Conflict, "slot %s is not attached", s.name)
	}
	if !req.DiskOnly && s.memory.Stack == nil {
		return reply, rpc.Errorf(rpc.Conflict, "slot %s has no memory to capture", s.name)
	}
	s.dropDraft()
	if err := s.writer.BeginCapture(); err != nil {
		return reply, err
	}
	d := &draft{}
	s.draft, s.committed = d, ""
	reply.Full, reply.Devices = s.memoryFailed, s.devices.writable
	if req.DiskOnly {
		return reply, nil
	}
	s.memoryFailed = true
	d.base = s.memory.Stack
	d.memory, d.state = st.Pool().NewFile(s.memory.Stack, s.memory.Bytes), &stateBuffer{}
	d.outputs = []*fusefs.Output{s.dir.AddOutput(storageapi.StateOutFile, d.state), s.dir.AddOutput(storageapi.MemoryOutFile, d.memory)}
	if req.WantMemoryLayer {
		d.incoming = st.Library().NewIncoming(uint32(s.memory.Bytes / layer.BlockBytes))
		reply.MemoryLayer = &storageapi.MemoryLayer{Path: d.incoming.Path(), Bytes: s.memory.Bytes}
	}
	return reply, nil
}

// freezeMemory returns a reference to the memory as it was captured.
func (d *draft) freezeMemory(lib *layer.Library, req storageapi.CommitRequest) (*layered.Stack, error) {
	if d.incoming == nil {
		return d.memory.Freeze(req.Shared), nil
	}
	copied, err := d.incoming.Take(req.BlockMap)
	if err != nil {
		return nil, err
	}
	d.incoming = nil
	defer lib.Release(copied)
	if len(copied.Extents()) == 0 {
		return d.memory.Freeze(req.Shared), nil
	}
	if d.wroteFile {
		return nil, rpc.Errorf(rpc.Invalid, "the memory was written to both the memory layer and %s", storageapi.MemoryOutFile)
	}
	return d.base.With(copied, req.Shared), nil
}

func (s *slot) removeOutputs() {
	s.dir.Remove(storageapi.MemoryOutFile)
	s.dir.Remove(storageapi.StateOutFile)
}

func (s *slot) dropDraft() {
	if s.draft != nil && s.draft.memory != nil {
		s.removeOutputs()
		s.draft.memory.Close()
		if s.draft.incoming != nil {
			s.draft.incoming.Discard()
		}
	}
	if s.draft != nil {
		s.writer.EndCapture()
	}
	s.draft = nil
}

func (s *slot) seal() error {
	d := s.draft
	if d == nil || d.sealed {
		return rpc.Errorf(rpc.Conflict, "slot %s has no capture to seal", s.name)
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
		d.wroteFile = !d.memory.Head().Empty()
		d.memory.Seal()
	}
	return nil
}

func (s *slot) commit(ctx context.Context, st *storage, req storageapi.CommitRequest) error {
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
		memory, err := d.freezeMemory(st.Library(), req)
		if err != nil {
			return err
		}
		c.Memory = capture.Part{Stack: memory, Bytes: d.memory.Size()}
		state := d.state.take()
		blocks := int64(len(state))/layer.BlockBytes + 1
		stack, err := newStack(st.Pool(), blocks*layer.BlockBytes, func(f *layered.File) error { return f.WriteAt(ctx, state, 0) })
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
	if !storageapi.IsScratch(req.Capture) { // nothing records a scratch capture, so its bytes count for the next
		s.sizer.note(c)
	}
	if s.committed = req.Capture; d.memory != nil {
		s.memory.Stack.Release()
		s.memory.Stack, s.memoryFailed = c.Memory.Stack.Retain(), false
	}
	return nil
}

// newStack returns a stack of what fill writes to an empty layered file.
func newStack(pool *layered.Pool, bytes int64, fill func(*layered.File) error) (*layered.Stack, error) {
	empty := pool.NewStack(nil, 0)
	defer empty.Release()
	f := pool.NewFile(empty, bytes)
	defer f.Close()
	if err := fill(f); err != nil {
		return nil, err
	}
	f.Seal()
	return f.Freeze(true), nil
}
