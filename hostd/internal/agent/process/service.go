// Package process runs commands in the guest, and serves envd's process.Process.
package process

import (
	"net/http"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// Bounds on what is remembered of ended commands, all together. The oldest go first.
const (
	maxResults     = 1024
	maxResultBytes = 8 << 20
	maxTagBytes    = 1024
)

// Config says what the service may take charge of.
type Config struct {
	// Cgroup is the cgroup v2 directory under which each command gets its own. Without one, a timeout
	// reaches only the command's process group.
	Cgroup string
	// ReapOrphans makes the service wait for every child of this process, as PID 1 must.
	ReapOrphans bool
	// UnderSystemd says that systemd can move a command's processes out of Cgroup.
	UnderSystemd bool
	// EtcDir holds the files that the start of an entrypoint can change, such as hosts.
	EtcDir string
}

// Service owns the commands.
type Service struct {
	Journal Journal

	accounts    *account.Directory
	reaper      *reaper
	cgroups     *cgroups
	moved       *movedProcesses
	null        *os.File
	etcDir      string
	entrypoint  *entrypoint
	supervisors sync.WaitGroup

	mu         sync.Mutex
	running    []*command // oldest first, like ended
	ended      []*result
	replays    []replay // the ended commands that still have output
	replayLoad int64
}

type replay struct {
	output *output
	size   int64
}

// Open returns a service without commands.
func Open(config Config, accounts *account.Directory) (*Service, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	groups, err := openCgroups(config.Cgroup)
	if err != nil {
		_ = null.Close()
		return nil, err
	}
	s := &Service{
		accounts: accounts, reaper: newReaper(config.ReapOrphans), cgroups: groups, null: null, etcDir: config.EtcDir, entrypoint: newEntrypoint(),
	}
	if config.UnderSystemd {
		s.moved = newMovedProcesses(config.Cgroup)
	}
	s.Journal.memoryKills = func() int64 { return s.shortages().memoryKills }
	return s, nil
}

// Close kills the running commands and waits for them. No call may be in progress.
func (s *Service) Close() error {
	for _, c := range s.commands() {
		c.cgroup.kill()
		_ = c.signal(syscall.SIGKILL) // it may have just ended
	}
	s.supervisors.Wait()
	s.reaper.close()
	s.cgroups.close()
	s.moved.close()
	return s.null.Close()
}

// Register adds the service's routes.
func (s *Service) Register(mux *http.ServeMux) {
	serve.ServerStream(mux, envd.PathStart, s.start)
	serve.ServerStream(mux, envd.PathConnect, s.connect)
	serve.ClientStream(mux, envd.PathStreamInput, s.streamInput)
	serve.Unary(mux, envd.PathList, s.list)
	serve.Unary(mux, envd.PathSendInput, s.sendInput)
	serve.Unary(mux, envd.PathSendSignal, s.sendSignal)
	serve.Unary(mux, envd.PathCloseStdin, s.closeStdin)
	serve.Unary(mux, envd.PathUpdate, s.update)
	serve.Unary(mux, envd.PathEntrypointStart, s.startEntrypoint)
	serve.Unary(mux, envd.PathEntrypointStop, s.stopEntrypoint)
	serve.Unary(mux, envd.PathEntrypointStatus, s.describeEntrypoint)
	serve.ServerStream(mux, envd.PathEntrypointWatch, s.watchEntrypoint)
	serve.Prepare[envd.ProcessResponse]()
	serve.Prepare[envd.EntrypointStatus]()
}

func (s *Service) commands() []*command {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.running)
}

func (s *Service) adopt(c *command) {
	s.Journal.started(c.pid, c.config)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running = append(s.running, c)
	s.supervisors.Go(c.supervise)
}

func (s *Service) retire(c *command) {
	s.noteEnd(c)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running = slices.DeleteFunc(s.running, func(other *command) bool { return other == c })
	s.ended = append(s.ended, c.result)
	if len(s.ended) > maxResults {
		s.ended[0] = nil
		s.ended = s.ended[1:]
	}
	if size := c.output.kept(); size > 0 {
		s.replays = append(s.replays, replay{c.output, size})
		s.replayLoad += size
	}
	for s.replayLoad > maxResultBytes || len(s.replays) > maxResults {
		s.replays[0].output.forget()
		s.replayLoad -= s.replays[0].size
		s.replays = s.replays[1:]
	}
}

func (r *result) matches(selector envd.Selector) bool {
	if selector.PID != 0 {
		return r.pid == selector.PID
	}
	return r.tag != "" && r.tag == selector.Tag
}

// find returns the newest running command that matches.
func (s *Service) find(selector envd.Selector) (*command, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range slices.Backward(s.running) {
		if c.matches(selector) {
			return c, nil
		}
	}
	if selector.PID == 0 && selector.Tag != "" {
		return nil, envd.Errorf(envd.NotFound, "process with tag %s not found", selector.Tag)
	}
	return nil, envd.Errorf(envd.NotFound, "process with pid %d not found", selector.PID)
}

// findResult is like find, but also returns ended commands.
func (s *Service) findResult(selector envd.Selector) (*result, error) {
	c, err := s.find(selector)
	if err == nil {
		return c.result, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range slices.Backward(s.ended) {
		if r.matches(selector) {
			return r, nil
		}
	}
	return nil, err
}
