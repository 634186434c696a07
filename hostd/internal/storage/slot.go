package storage

import (
	"context"
	"sync"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/diskroom"
	"github.com/warren-vm/warren/hostd/internal/storage/fusefs"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// slot holds the drives and the memory of one VM.
type slot struct {
	name   string
	dir    *fusefs.Dir
	ctx    context.Context // ends when the slot starts to close
	cancel context.CancelFunc
	tasks  sync.WaitGroup // which end with ctx

	mu      sync.Mutex
	closed  bool
	pin     *capture.Pin     // nil until the slot is attached
	writer  *diskroom.Writer // nil until the slot is attached
	drives  []drive
	devices *devices
	state   *layered.Stack // what the VM was restored from, or nil
	// memory is the attached capture's memory with each committed diff on top. It is absent if the
	// capture was disk-only and the slot was not attached for a boot.
	memory   capture.Part
	prefetch *prefetch // nil unless the slot was the first to have its memory

	draft        *draft
	memoryFailed bool   // a capture of memory has begun since the last one was committed
	committed    string // the capture that the last draft became
	sizer        sizer
}

type drive struct {
	*layered.File
	readOnly bool
}

func newSlot(name string, dir *fusefs.Dir, devices *devices) *slot {
	ctx, cancel := context.WithCancel(context.Background())
	return &slot{name: name, dir: dir, devices: devices, ctx: ctx, cancel: cancel}
}

func (s *slot) close() {
	s.cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	s.closed = true
	s.dir.Close()
	s.devices.close()
	s.tasks.Wait()
	s.dropDraft()
	if s.writer != nil {
		s.writer.Close()
	}
	for _, d := range s.drives {
		d.Close()
	}
	for _, stack := range [...]*layered.Stack{s.state, s.memory.Stack} {
		if stack != nil {
			stack.Release()
		}
	}
	if s.pin != nil {
		s.pin.Close()
	}
}

func checkAttach(req storageapi.AttachRequest) error {
	if req.BlankMemoryBytes != 0 {
		if err := layered.CheckSize("the memory", req.BlankMemoryBytes); err != nil {
			return err
		}
	}
	if req.DiskBytes != 0 || req.Blank {
		if err := layered.CheckSize("the disk", req.DiskBytes); err != nil || req.Blank {
			return err
		}
	}
	return capture.CheckID(req.Capture)
}

func (s *slot) attach(ctx context.Context, st *storage, req storageapi.AttachRequest) error {
	if err := checkAttach(req); err != nil {
		return err
	}
	if len(s.drives) > 0 {
		return rpc.Errorf(rpc.Conflict, "slot %s is attached already", s.name)
	}
	empty := st.Pool().NewStack(nil, 0)
	defer empty.Release()
	if req.Blank {
		return s.addDrive(drive{File: st.Pool().NewFile(empty, req.DiskBytes)})
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	boot := req.BlankMemoryBytes != 0
	c, pin, err := st.Attach(ctx, req.Capture, boot)
	if err != nil {
		return err
	}
	defer c.Release()
	if req.DiskBytes != 0 && req.DiskBytes < c.Drives[0].Bytes {
		pin.Close()
		return rpc.Errorf(rpc.Invalid, "the disk of capture %s is %d bytes, and cannot shrink to %d", req.Capture, c.Drives[0].Bytes, req.DiskBytes)
	}
	s.pin = pin
	s.sizer.note(c)
	var working *capture.WorkingSet
	var recordMemory, recordDisk func(off int64, bytes int)
	if !boot && !req.Copying {
		working = st.WorkingSet(c)
	}
	// Only a restore of the template itself records the working set. A descendant also reads pages that only it has.
	if working != nil && c.Memory.Stack.Shared() == len(c.Memory.Stack.Layers()) {
		recordMemory, recordDisk = working.Recorders()
		s.tasks.Go(func() { working.Keep(s.ctx) })
	}

	files := make([]*layered.File, max(storageapi.Drives, len(c.Drives)))
	for i := range files {
		part := capture.Part{Stack: empty, Bytes: layer.BlockBytes}
		if i < len(c.Drives) {
			part = c.Drives[i]
		}
		if i == 0 {
			part.Bytes = max(part.Bytes, req.DiskBytes)
		}
		files[i] = st.Pool().NewFile(part.Stack, part.Bytes)
	}
	files[0].OnRead = recordDisk
	s.governDrives(st, files)
	for i, f := range files {
		if err := s.addDrive(drive{f, i < len(c.Drives) && c.Drives[i].ReadOnly}); err != nil {
			for _, unused := range files[i+1:] {
				unused.Close()
			}
			s.pin = nil // so that what is half attached cannot be captured
			pin.Close()
			return err
		}
	}
	switch {
	case boot:
		s.memory = capture.Part{Stack: empty.Retain(), Bytes: req.BlankMemoryBytes}
	case c.Memory.Stack == nil:
		return nil
	default:
		s.memory = capture.Part{Stack: c.Memory.Stack.Retain(), Bytes: c.Memory.Bytes}
		s.state = c.State.Stack.Retain()
		s.dir.AddReadOnly(storageapi.StateFile, s.state, c.State.Bytes)
	}
	if s.dir.AddMemory(storageapi.MemoryFile, s.memory.Stack, s.memory.Bytes, req.LenientMemory, recordMemory) && !boot && !req.Copying {
		s.startPrefetch(st, working, c)
	}
	return nil
}
