package agent

import (
	"context"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// OfferHandOver serves agentapi.HandOver. Unless obstacle returns an error, the call stops the server, and the
// channel is closed once the reply has been sent.
func (s *Server) OfferHandOver(obstacle func() error) <-chan struct{} {
	stopped := make(chan struct{})
	agentapi.HandOver.Handle(s.mux, func(context.Context, rpc.Empty) (reply agentapi.HandOverReply, _ error) {
		if err := obstacle(); err != nil {
			reply.Obstacle = err.Error()
			return reply, nil
		}
		go func() {
			defer close(stopped)
			// The limit is for connections that others left open, which Close then resets.
			ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
			defer cancel()
			_ = s.http.Shutdown(ctx)
		}()
		return reply, nil
	})
	return stopped
}

// OfferSystemd serves agentapi.StartSystemd, in an agent that is not PID 1.
func (s *Server) OfferSystemd(start func(wait time.Duration) (finished bool, _ error)) {
	s.processes.ExemptFromOOM()
	agentapi.StartSystemd.Handle(s.mux, func(_ context.Context, req agentapi.SystemdRequest) (agentapi.SystemdReply, error) {
		finished, err := start(req.Wait)
		return agentapi.SystemdReply{Finished: finished}, err
	})
}
