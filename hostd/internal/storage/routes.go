package storage

import (
	"context"
	"net/http"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	storageapi.Configure.Handle(mux, func(ctx context.Context, cfg storageapi.Config) (rpc.Empty, error) {
		return rpc.Empty{}, s.configure(ctx, cfg)
	})
	query(s, mux, storageapi.Watch, s.watch)
	query(s, mux, storageapi.ReadStats, func(_ context.Context, st *storage, _ rpc.Empty) (storageapi.Stats, error) {
		return st.stats(), nil
	})
	query(s, mux, storageapi.Describe, describe)
	storageapi.DescribeBlock.Handle(mux, func(context.Context, rpc.Empty) (storageapi.BlockSupport, error) { return s.devices.describe(), nil })
	command(s, mux, storageapi.Import, importImage)
	command(s, mux, storageapi.Compose, compose)
	command(s, mux, storageapi.Link, link)
	query(s, mux, storageapi.Pair, pair)
	storageapi.AwaitLoginWanted.Handle(mux, s.registries.AwaitWanted)
	storageapi.GiveLogin.Handle(mux, s.registries.Give)
	command(s, mux, storageapi.FreeMemory, func(context.Context, *storage, rpc.Empty) error {
		freeHeap()
		return nil
	})
	s.slotRoutes(mux)
	s.roomRoutes(mux)
	s.storedDataRoutes(mux)
	s.collectionRoutes(mux)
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
	command(s, mux, storageapi.AddSlot, func(_ context.Context, _ *storage, req storageapi.AddSlotRequest) error {
		return s.addSlot(req)
	})
	command(s, mux, storageapi.RemoveSlot, func(_ context.Context, _ *storage, req storageapi.Slot) error {
		s.removeSlot(req.Name)
		return nil
	})
	command(s, mux, storageapi.Attach, func(ctx context.Context, st *storage, req storageapi.AttachRequest) error {
		return s.withSlot(req.Name, func(slot *slot) error { return slot.attach(ctx, st, req) })
	})
	query(s, mux, storageapi.FirstPages, s.firstPages)
	query(s, mux, storageapi.OwnPages, s.ownPages)
	query(s, mux, storageapi.MarkDrive, s.markDrive)
	query(s, mux, storageapi.Discard, s.discard)
	query(s, mux, storageapi.BeginCapture, func(_ context.Context, st *storage, req storageapi.BeginCaptureRequest) (reply storageapi.BeginCaptureReply, err error) {
		err = s.withSlot(req.Name, func(slot *slot) (err error) {
			reply, err = slot.beginCapture(st, req)
			return err
		})
		return reply, err
	})
	command(s, mux, storageapi.AbortCapture, func(_ context.Context, _ *storage, req storageapi.Slot) error {
		return s.withSlot(req.Name, func(slot *slot) error {
			slot.dropDraft()
			return nil
		})
	})
	command(s, mux, storageapi.Seal, func(_ context.Context, _ *storage, req storageapi.Slot) error {
		return s.withSlot(req.Name, (*slot).seal)
	})
	query(s, mux, storageapi.Commit, func(ctx context.Context, st *storage, req storageapi.CommitRequest) (size hostrpc.CaptureSize, err error) {
		err = s.withSlot(req.Name, func(slot *slot) error {
			err := slot.commit(ctx, st, req)
			size = slot.sizer.size
			return err
		})
		if req.Hurry {
			st.Hurry(req.Capture)
		}
		return size, err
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
}

func (s *server) collectionRoutes(mux *http.ServeMux) {
	command(s, mux, hostrpc.BeginCollection, func(_ context.Context, st *storage, req hostrpc.Collection) error {
		st.BeginCollection(req.ID)
		return nil
	})
	query(s, mux, hostrpc.Pins, func(_ context.Context, st *storage, req hostrpc.Collection) (hostrpc.PinList, error) {
		return st.Pins(req.ID)
	})
	command(s, mux, hostrpc.PingStorage, func(_ context.Context, st *storage, _ rpc.Empty) error {
		st.Held() // waits for the lock that a sweep needs, as when the host's disk hangs under it
		return nil
	})
	query(s, mux, hostrpc.OpenLedger, func(ctx context.Context, st *storage, session string) (hostrpc.OpenLedgerReply, error) {
		return st.OpenLedger(ctx, session)
	})
	command(s, mux, hostrpc.UpdateLedger, func(_ context.Context, st *storage, req hostrpc.LedgerUpdate) error {
		return st.Sweeper.Update(req)
	})
	command(s, mux, hostrpc.Audit, func(ctx context.Context, st *storage, req hostrpc.AuditRequest) error {
		return st.Sweeper.Audit(ctx, req)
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
			return resp, rpc.Errorf(rpc.Unavailable, "the storage server has not been configured")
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

func describe(ctx context.Context, st *storage, req hostrpc.CaptureRef) (storageapi.Description, error) {
	if err := capture.CheckID(req.Capture); err != nil {
		return storageapi.Description{}, err
	}
	m, err := st.Describe(ctx, req.Capture)
	if err != nil {
		return storageapi.Description{}, err
	}
	return storageapi.Description{DiskBytes: m.Drives[0].Bytes, MemoryBytes: m.Memory.Bytes, Meta: m.Meta}, nil
}
