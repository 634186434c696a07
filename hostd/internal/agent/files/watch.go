package files

import (
	"context"
	"crypto/rand"

	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const maxWatchers = 256

func (s *Service) watchDir(ctx context.Context, call serve.Call, req envd.WatchRequest, stream *serve.Stream) error {
	ctx, cancel := call.Context(ctx)
	defer cancel()
	w, err := s.watch(call.User, req)
	if err != nil {
		return err
	}
	defer w.close()
	if err := stream.Send(envd.WatchResponse{Start: &envd.Empty{}}); err != nil {
		return err
	}
	for ctx.Err() == nil {
		events, err := w.take()
		if err != nil {
			return err
		}
		for i := range events {
			if err := stream.Send(envd.WatchResponse{Filesystem: &events[i]}); err != nil {
				return err
			}
		}
		if err := stream.Flush(); err != nil {
			return err
		}
		if len(events) == 0 {
			if err := stream.Await(ctx, w.wake, envd.WatchResponse{Keepalive: &envd.Empty{}}); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

func (s *Service) createWatcher(_ context.Context, call serve.Call, req envd.WatchRequest) (envd.Watcher, error) {
	w, err := s.watch(call.User, req)
	if err != nil {
		return envd.Watcher{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.watchers) == maxWatchers {
		w.close()
		return envd.Watcher{}, envd.Errorf(envd.ResourceExhausted, "the sandbox already has %d watchers: stop one first", maxWatchers)
	}
	id := rand.Text()
	s.watchers[id] = w
	return envd.Watcher{ID: id}, nil
}

func (s *Service) getWatcherEvents(_ context.Context, _ serve.Call, req envd.Watcher) (envd.WatcherEvents, error) {
	s.mu.Lock()
	w := s.watchers[req.ID]
	s.mu.Unlock()
	if w == nil {
		return envd.WatcherEvents{}, unknownWatcher(req.ID)
	}
	events, err := w.take()
	return envd.WatcherEvents{Events: events}, err
}

func (s *Service) removeWatcher(_ context.Context, _ serve.Call, req envd.Watcher) (envd.Empty, error) {
	s.mu.Lock()
	w := s.watchers[req.ID]
	delete(s.watchers, req.ID)
	s.mu.Unlock()
	if w == nil {
		return envd.Empty{}, unknownWatcher(req.ID)
	}
	w.close()
	return envd.Empty{}, nil
}

func unknownWatcher(id string) error {
	return envd.Errorf(envd.NotFound, "watcher with id %.100s not found", id)
}
