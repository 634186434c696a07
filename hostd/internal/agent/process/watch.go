package process

import (
	"context"
	"fmt"

	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// watchEntrypoint streams the entrypoint's changes, and its output if that is asked for, until the caller leaves.
func (s *Service) watchEntrypoint(ctx context.Context, _ serve.Call, req envd.FollowRequest, stream *serve.Stream) error {
	var r *reader
	if req.Output {
		var err error
		if r, err = s.entrypoint.log.attachLog(req.From, req.Paced); err != nil {
			return err
		}
		defer r.detach()
	}
	var sent <-chan struct{} // stands for the last status that was sent
	for {
		status, changed := s.entrypoint.look()
		wake := changed
		if r != nil {
			if err := sendLog(r, status.Offset, stream); err != nil {
				return err
			}
			status.Offset, wake = r.offset, r.wake
		}
		if changed != sent {
			if err := stream.Send(envd.EntrypointEvent{Status: &status}); err != nil {
				return err
			}
			sent = changed
		}
		if err := stream.Flush(); err != nil {
			return err
		}
		if err := stream.Await(ctx, wake, envd.EntrypointEvent{}); err != nil {
			return err
		}
	}
}

// sendLog sends the output before the offset end.
func sendLog(r *reader, end int64, stream *serve.Stream) error {
	for r.offset < end {
		next, _, err := r.peek()
		if err != nil {
			return envd.Errorf(envd.DataLoss, "this stream fell more than %d MiB behind the entrypoint's output", lagBytes>>20)
		}
		prefix := fmt.Sprintf(`{"output":{"at":%d,"offset":%d,"stderr":%t,"data":"`, next.at, next.offset, next.kind == stderr)
		if err := stream.SendBytes(prefix, next.data, `"}}`); err != nil {
			return err
		}
		r.advance(len(next.data))
	}
	return nil
}
