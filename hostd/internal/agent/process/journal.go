package process

import (
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// maxEventText bounds the text of one event, in bytes.
const maxEventText = 256

// Journal remembers when the last commands started and ended, and when processes were killed for lack of
// memory. It holds no variables and no output.
type Journal struct {
	// memoryKills returns the kernel's count. It may be nil.
	memoryKills func() int64

	mu      sync.Mutex
	sandbox string
	events  []hostrpc.Event
	// Events are numbered from 0. next is the number of the next, and returned is the first that Activity has not
	// returned. nextAtClaim and returnedAtClaim are what they were at the last Claim.
	next, returned, nextAtClaim, returnedAtClaim uint64
	// notedKills is the part of the kernel's count that has events. unnamed says that the last of them names no command.
	notedKills int64
	unnamed    bool
	peakBytes  int64
}

// Claim assigns the journal to a run of a sandbox, and empties it if it was another sandbox's.
func (j *Journal) Claim(sandbox string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if sandbox != j.sandbox {
		j.sandbox, j.events, j.returned, j.notedKills, j.unnamed, j.peakBytes = sandbox, nil, j.next, j.kills(), false, 0
	}
	j.nextAtClaim, j.returnedAtClaim = j.next, j.returned
}

func (j *Journal) kills() int64 {
	if j.memoryKills == nil {
		return 0
	}
	return j.memoryKills()
}

// Events returns the events, oldest first.
func (j *Journal) Events() []hostrpc.Event {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.events)
}

// Activity implements agentapi.GetActivity, but for the memory that the guest uses now.
func (s *Service) Activity(req agentapi.ActivityRequest) agentapi.Activity {
	running, j := s.commands(), &s.Journal
	// A kill that has ended no command hit a child of one, or something that an ended one left behind.
	if len(running) == 1 {
		j.noteKills(running[0], false)
	} else {
		j.noteKills(nil, false)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	wanted := min(max(req.From, j.returnedAtClaim), j.next)
	first := max(wanted, j.next-uint64(len(j.events)))
	j.returned = j.next
	return agentapi.Activity{
		Events: slices.Clone(j.events[len(j.events)-int(j.next-first):]), Next: j.next, Omitted: int(first - wanted),
		Earlier: int(max(j.nextAtClaim, first) - first), Running: len(running), PeakMemoryBytes: j.peakBytes,
	}
}

func (j *Journal) started(pid int, config envd.ProcessConfig) {
	j.add(hostrpc.Event{PID: pid, Command: configLine(config)})
}

func configLine(config envd.ProcessConfig) string {
	return commandLine(append([]string{config.Cmd}, config.Args...))
}

func commandLine(argv []string) string { return clip(strings.Join(argv, " ")) }

// noteEnd adds the events of a command that has ended, and is still among the running ones.
func (s *Service) noteEnd(c *command) {
	// A shell gives 128 and the signal's number for a child that was killed.
	status := c.child.status
	killed := (status.Signal() == syscall.SIGKILL || status.ExitStatus() == 128+int(syscall.SIGKILL)) && !c.wasKilled()
	if s.Journal.kills() > c.before.memoryKills && (killed || len(s.commands()) == 1) {
		s.Journal.noteKills(c, killed)
	}
	s.Journal.ended(c.pid, c.exit)
	s.Journal.mu.Lock()
	defer s.Journal.mu.Unlock()
	s.Journal.peakBytes = max(s.Journal.peakBytes, c.child.peakBytes)
}

// noteKills adds an event for the kills that have none, and names the command unless it is nil. If that
// command was itself killed, it also names it for the last kills, should their event name none.
func (j *Journal) noteKills(c *command, killed bool) {
	j.mu.Lock()
	count := j.kills()
	e := hostrpc.Event{OutOfMemory: true, Kills: int(max(0, count-j.notedKills))}
	due := e.Kills > 0 || killed && j.unnamed
	if due {
		j.notedKills, j.unnamed = count, c == nil
	}
	j.mu.Unlock()
	if c != nil {
		e.PID, e.Command = c.pid, configLine(c.config)
	}
	if due {
		j.add(e)
	}
}

func (j *Journal) ended(pid int, exit envd.Exit) {
	j.add(hostrpc.Event{PID: pid, Exit: &hostrpc.Exit{Code: exit.Code, Error: clip(exit.Error)}})
}

func (j *Journal) add(e hostrpc.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	e.At = time.Now()
	j.events = append(j.events[max(0, len(j.events)+1-agentapi.MaxEvents):], e)
	j.next++
}

func clip(text string) string {
	if len(text) <= maxEventText {
		return text
	}
	return strings.ToValidUTF8(text[:maxEventText], "") + "…"
}
