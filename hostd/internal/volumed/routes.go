package volumed

import (
	"context"
	"net/http"

	"github.com/warren-vm/warren/hostd/internal/capture"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	volumeapi.Configure.Handle(mux, func(ctx context.Context, cfg volumeapi.Config) (rpc.Empty, error) {
		return rpc.Empty{}, s.configure(ctx, cfg)
	})
	query(s, mux, volumeapi.Watch, s.watch)
	query(s, mux, volumeapi.ReadStats, func(_ context.Context, st *storage, _ rpc.Empty) (volumeapi.Stats, error) {
		return st.stats(), nil
	})
	query(s, mux, volumeapi.Describe, describe)
	volumeapi.DescribeBlock.Handle(mux, func(context.Context, rpc.Empty) (volumeapi.BlockSupport, error) { return s.devices.describe(), nil })
	command(s, mux, volumeapi.Import, importImage)
	command(s, mux, volumeapi.Compose, compose)
	command(s, mux, volumeapi.Link, link)
	volumeapi.AwaitLoginWanted.Handle(mux, s.registries.AwaitWanted)
	volumeapi.GiveLogin.Handle(mux, s.registries.Give)
	command(s, mux, volumeapi.Shed, func(context.Context, *storage, rpc.Empty) error {
		freeHeap()
		return nil
	})
	s.slotRoutes(mux)
	s.roomRoutes(mux)
	s.storedDataRoutes(mux)
	s.identityRoutes(mux)
	s.objectRoutes(mux)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.calls.RLock()
		defer s.calls.RUnlock()
		if !s.closed {
			mux.ServeHTTP(w, r)
		}
	})
}

func (s *server) slotRoutes(mux *http.ServeMux) {
	command(s, mux, volumeapi.AddSlot, func(_ context.Context, _ *storage, req volumeapi.AddSlotRequest) error {
		return s.addSlot(req)
	})
	command(s, mux, volumeapi.RemoveSlot, func(_ context.Context, _ *storage, req volumeapi.Slot) error {
		s.removeSlot(req.Name)
		return nil
	})
	command(s, mux, volumeapi.Attach, func(ctx context.Context, st *storage, req volumeapi.AttachRequest) error {
		return s.withSlot(req.Name, func(slot *slot) error { return slot.attach(ctx, st, req) })
	})
	query(s, mux, volumeapi.FirstPages, s.firstPages)
	query(s, mux, volumeapi.OwnPages, s.ownPages)
	query(s, mux, volumeapi.MarkDrive, s.markDrive)
	query(s, mux, volumeapi.Discard, s.discard)
	query(s, mux, volumeapi.BeginCapture, func(_ context.Context, st *storage, req volumeapi.BeginCaptureRequest) (reply volumeapi.BeginCaptureReply, err error) {
		err = s.withSlot(req.Name, func(slot *slot) (err error) {
			reply, err = slot.beginCapture(st, req)
			return err
		})
		return reply, err
	})
	command(s, mux, volumeapi.AbortCapture, func(_ context.Context, _ *storage, req volumeapi.Slot) error {
		return s.withSlot(req.Name, func(slot *slot) error {
			slot.dropDraft()
			return nil
		})
	})
	command(s, mux, volumeapi.Seal, func(_ context.Context, _ *storage, req volumeapi.Slot) error {
		return s.withSlot(req.Name, (*slot).seal)
	})
	command(s, mux, volumeapi.Commit, func(ctx context.Context, st *storage, req volumeapi.CommitRequest) error {
		err := s.withSlot(req.Name, func(slot *slot) error { return slot.commit(ctx, st, req) })
		if req.Hurry {
			st.Hurry(req.Capture)
		}
		return err
	})
}

func (s *server) storedDataRoutes(mux *http.ServeMux) {
	command(s, mux, hostrpc.WaitDurable, func(ctx context.Context, st *storage, req hostrpc.CaptureRef) error {
		if err := capture.CheckID(req.Capture); err != nil {
			return err
		}
		return st.WaitDurable(ctx, req.Capture)
	})
	command(s, mux, hostrpc.Forget, func(ctx context.Context, st *storage, req hostrpc.CaptureList) error {
		for _, id := range req.Captures {
			if err := st.Forget(ctx, id); err != nil {
				return err
			}
		}
		return nil
	})
	query(s, mux, hostrpc.Verify, func(ctx context.Context, st *storage, req hostrpc.CaptureList) (hostrpc.VerifyResult, error) {
		for _, id := range req.Captures {
			if err := capture.CheckID(id); err != nil {
				return hostrpc.VerifyResult{}, err
			}
		}
		return st.Verify(ctx, req.Captures)
	})
	command(s, mux, hostrpc.BeginCollection, func(ctx context.Context, st *storage, req hostrpc.BeginCollectionRequest) error {
		return st.BeginCollection(ctx, req.ID, req.Sweeper)
	})
	query(s, mux, hostrpc.Pins, func(_ context.Context, st *storage, req hostrpc.Collection) (hostrpc.PinList, error) {
		return st.Pins(req.ID)
	})
	query(s, mux, hostrpc.Sweep, func(ctx context.Context, st *storage, req hostrpc.SweepRequest) (hostrpc.SweepResult, error) {
		return st.Sweep(ctx, req)
	})
}

// query serves a method that needs Configure to have come first.
func query[Req, Resp any](s *server, mux *http.ServeMux, m rpc.Method[Req, Resp], f func(context.Context, *storage, Req) (Resp, error)) {
	m.Handle(mux, func(ctx context.Context, req Req) (resp Resp, err error) {
		st := s.storage.Load()
		if st == nil {
			return resp, rpc.Errorf(rpc.Unavailable, "the volume server has not been configured")
		}
		return f(ctx, st, req)
	})
}

// command is query for a method with an empty reply.
func command[Req any](s *server, mux *http.ServeMux, m rpc.Method[Req, rpc.Empty], f func(context.Context, *storage, Req) error) {
	query(s, mux, m, func(ctx context.Context, st *storage, req Req) (rpc.Empty, error) {
		return rpc.Empty{}, f(ctx, st, req)
	})
}

func describe(ctx context.Context, st *storage, req hostrpc.CaptureRef) (volumeapi.Description, error) {
	if err := capture.CheckID(req.Capture); err != nil {
		return volumeapi.Description{}, err
	}
	m, err := st.Describe(ctx, req.Capture)
	if err != nil {
		return volumeapi.Description{}, err
	}
	return volumeapi.Description{DiskBytes: m.Drives[0].Bytes, MemoryBytes: m.Memory.Bytes, Meta: m.Meta}, nil
}
