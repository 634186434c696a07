package agent

import (
	"context"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// activity implements agentapi.GetActivity.
func (s *Server) activity(_ context.Context, req agentapi.ActivityRequest) (agentapi.Activity, error) {
	reply := s.processes.Activity(req)
	now, _ := readMetrics() // root in the guest can have unmounted /proc, and the events count all the same
	reply.PeakMemoryBytes = max(reply.PeakMemoryBytes, now.MemoryUsedBytes)
	return reply, nil
}
