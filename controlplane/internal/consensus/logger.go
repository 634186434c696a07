package consensus

import (
	"context"
	"io"
	"log/slog"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

// newRaftLogger sends Raft's log to slog. Raft warns of every election, so only its errors keep
// their level. It repeats those twice a second while a node is down, so most repeats lose it too.
func newRaftLogger(logger *slog.Logger) hclog.Logger {
	l := hclog.NewInterceptLogger(&hclog.LoggerOptions{Output: io.Discard, Level: hclog.Off})
	l.RegisterSink(&sink{logger: logger.With("component", "raft"), shown: map[string]time.Time{}})
	return l
}

type sink struct {
	logger *slog.Logger

	mu    sync.Mutex
	shown map[string]time.Time
}

func (s *sink) isNews(msg string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.shown[msg]) < time.Minute {
		return false
	}
	s.shown[msg] = time.Now()
	return true
}

func (s *sink) Accept(_ string, level hclog.Level, msg string, args ...any) {
	to := slog.LevelDebug
	if level >= hclog.Error && s.isNews(msg) {
		to = slog.LevelError
	}
	s.logger.Log(context.Background(), to, msg, args...)
}
