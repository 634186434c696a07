package process

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// The exit codes of an entrypoint that could not start, which are Docker's.
const (
	codeCannotRun = 126
	codeNotFound  = 127
	codeNoStart   = 128
)

// entrypoint is the sandbox's main process, through all its runs.
type entrypoint struct {
	// log has the output of every run, and is never closed.
	log *output
	// starting is held for the whole of a start or a restart.
	starting sync.Mutex

	// gate is held for reading while a command that must end with the entrypoint starts. open says that one may.
	gate sync.RWMutex
	open bool

	mu      sync.Mutex
	status  envd.EntrypointStatus
	running *run
	// changed is closed and replaced with each change of status.
	changed chan struct{}
}

// run is one run of the entrypoint.
type run struct {
	*command
	ended chan struct{}
}

func newEntrypoint() *entrypoint { return &entrypoint{log: newLog(), changed: make(chan struct{})} }

// look returns the status, and a channel that is closed once it is out of date.
func (e *entrypoint) look() (envd.EntrypointStatus, <-chan struct{}) {
	e.mu.Lock()
	defer e.mu.Unlock()
	status := e.status
	status.Offset = e.log.size()
	return status, e.changed
}

func (e *entrypoint) change(f func(*envd.EntrypointStatus)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	f(&e.status)
	close(e.changed)
	e.changed = make(chan struct{})
	e.log.wake()
}

func (e *entrypoint) setGate(open bool) {
	e.gate.Lock()
	defer e.gate.Unlock()
	e.open = open
}

// Events returns the journal's events. If the image has an entrypoint that was never started, the first says so.
func (s *Service) Events() []hostrpc.Event {
	events := s.Journal.Events()
	status, _ := s.entrypoint.look()
	if argv := s.accounts.Defaults().Command.Argv(); len(argv) > 0 && status.StartedAt.IsZero() {
		events = slices.Insert(events, 0, hostrpc.Event{Command: commandLine(argv), Skipped: true})
	}
	return events
}

func (s *Service) startEntrypoint(_ context.Context, _ serve.Call, req envd.EntrypointRequest) (envd.EntrypointStatus, error) {
	e := s.entrypoint
	e.starting.Lock()
	defer e.starting.Unlock()
	switch status, _ := e.look(); {
	case req.Once && !status.StartedAt.IsZero():
		return status, nil
	case status.PID == 0:
	case req.Restart == nil:
		return status, envd.Errorf(envd.AlreadyExists, "the entrypoint is already running")
	default:
		if err := checkSignal(req.Restart.Signal); err != nil {
			return status, err
		}
		e.change(func(status *envd.EntrypointStatus) { status.Restarting = true })
		<-e.stop(*req.Restart) // a restart goes on if its caller leaves
	}
	err := s.runEntrypoint(req)
	if err != nil {
		e.change(func(status *envd.EntrypointStatus) {
			status.Restarting, status.FinishedAt, status.OOMKilled = false, time.Now(), false
			status.Ends, status.ExitCode, status.Error = status.Ends+1, startFailureCode(err), err.Error()
		})
		err = envd.Errorf(envd.InvalidArgument, "%v", err)
	}
	status, _ := e.look()
	return status, err
}

func startFailureCode(err error) int {
	switch {
	case errors.Is(err, syscall.ENOENT):
		return codeNotFound
	case errors.Is(err, syscall.EACCES), errors.Is(err, syscall.ENOEXEC):
		return codeCannotRun
	}
	return codeNoStart
}

// entrypointArgv fills in what the request leaves to the image.
func entrypointArgv(req envd.EntrypointRequest, image *hostrpc.ImageCommand) ([]string, error) {
	command := hostrpc.ImageCommand{Cmd: req.Cmd}
	switch {
	case req.Entrypoint != nil:
		command.Entrypoint = *req.Entrypoint
	case image == nil:
		return nil, errors.New("an earlier release of Warren prepared the image or the template, and did not record its ENTRYPOINT and CMD: " +
			"build the template and its parents again, or run `warren image evict` for an image")
	case len(req.Cmd) == 0:
		command = *image
	default:
		command.Entrypoint = image.Entrypoint
	}
	if len(command.Argv()) == 0 {
		return nil, errors.New("the image has no ENTRYPOINT and no CMD")
	}
	return command.Argv(), nil
}

func (s *Service) runEntrypoint(req envd.EntrypointRequest) error {
	defaults := s.accounts.Defaults()
	argv, err := entrypointArgv(req, defaults.Command)
	if err != nil {
		return err
	}
	if req.Setup != nil {
		if err := setUp(*req.Setup, s.etcDir); err != nil {
			return err
		}
	}
	// As in a container, and unlike other commands, it starts in the root directory if the image names none.
	dir := cmp.Or(req.Cwd, defaults.Workdir, "/")
	if filepath.IsAbs(dir) {
		_ = os.MkdirAll(dir, 0o755) // spawn says what is wrong with the directory
	}
	c, err := s.spawn(req.User, envd.StartRequest{
		Process: envd.ProcessConfig{Cmd: argv[0], Args: argv[1:], Envs: req.Env, Cwd: dir},
		PTY:     req.PTY, Tag: envd.EntrypointTag, Stdin: &req.Stdin, Exact: true,
	})
	if err != nil {
		return err
	}
	e, r := s.entrypoint, &run{command: c, ended: make(chan struct{})}
	c.log = e.log
	c.onExit = func() {
		e.setGate(false)
		if req.EndsAll {
			s.killAll(c)
			e.log.setPaced(false) // little is left to copy, and a stalled reader must not hold up the end
			c.stdio.cutOff()
		}
	}
	c.onEnd = func() {
		oom := s.shortages().memoryKills > c.before.memoryKills
		e.change(func(status *envd.EntrypointStatus) {
			status.PID, status.FinishedAt, status.OOMKilled, e.running = 0, time.Now(), oom, nil
			status.Ends, status.ExitCode = status.Ends+1, c.exit.ShellCode()
		})
		close(r.ended)
	}
	e.log.setPaced(true)
	e.setGate(true)
	e.change(func(status *envd.EntrypointStatus) {
		status.PID, status.Restarting, status.StartedAt, status.Error, e.running = c.pid, false, time.Now(), "", r
		s.adopt(c) // here, so that whoever sees the status can also find the command
	})
	return nil
}

// killAll kills every command but one that has exited, and all that any command has left running.
func (s *Service) killAll(exited *command) {
	for _, c := range s.commands() {
		if c != exited {
			_ = c.signal(syscall.SIGKILL) // it may have just ended
		}
	}
	if s.reaper.orphans && os.Getpid() == 1 {
		_ = syscall.Kill(-1, syscall.SIGKILL) // reaches those that have left their cgroups, and fails if there are none
	}
	s.cgroups.killAll()
	s.moved.killSessions()
}

// stop signals the entrypoint, and returns a channel that is closed once it has ended. If none runs, that is closed already.
func (e *entrypoint) stop(req envd.StopRequest) <-chan struct{} {
	e.mu.Lock()
	r := e.running
	e.mu.Unlock()
	if r == nil {
		ended := make(chan struct{})
		close(ended)
		return ended
	}
	_ = r.signal(syscall.Signal(req.Signal)) // it may have just ended
	if req.Grace >= 0 {
		r.service.supervisors.Go(func() {
			select {
			case <-r.ended:
			case <-time.After(req.Grace):
				_ = r.signal(syscall.SIGKILL)
			}
		})
	}
	return r.ended
}

func (s *Service) stopEntrypoint(ctx context.Context, _ serve.Call, req envd.StopRequest) (resp envd.StopResponse, err error) {
	if err := checkSignal(req.Signal); err != nil {
		return resp, err
	}
	before, _ := s.entrypoint.look()
	select {
	case <-s.entrypoint.stop(req):
	case <-ctx.Done():
		return resp, ctx.Err()
	}
	resp.Status, _ = s.entrypoint.look()
	resp.WasRunning = before.Running()
	return resp, nil
}

func (s *Service) describeEntrypoint(context.Context, serve.Call, envd.Empty) (details envd.EntrypointDetails, _ error) {
	defaults := s.accounts.Defaults()
	details.EntrypointStatus, _ = s.entrypoint.look()
	if details.Env = defaults.Env; defaults.Command != nil {
		details.Entrypoint, details.Cmd = defaults.Command.Entrypoint, defaults.Command.Cmd
	}
	return details, nil
}
