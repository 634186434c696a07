package process

import "os"

// setOOMExempt says whether the kernel must spare this process when memory runs out. Children inherit that. Only root in
// the guest can make it fail, by unmounting /proc, and commands should still start then.
func setOOMExempt(exempt bool) {
	score := "0"
	if exempt {
		score = "-1000"
	}
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte(score), 0o644)
}

// ExemptFromOOM has the kernel spare the agent, but not its commands, when memory runs out. PID 1 does not need it.
func (s *Service) ExemptFromOOM() {
	s.reaper.mu.Lock()
	defer s.reaper.mu.Unlock()
	s.reaper.oomExempt = true
	setOOMExempt(true)
}
