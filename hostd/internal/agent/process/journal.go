package process

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// maxEventText bounds the text of one event, in bytes.
const maxEventText = 256

// Journal remembers when the last commands started and ended. It holds no variables and no output.
type Journal struct {
	mu      sync.Mutex
	sandbox string
	events  []hostrpc.Event
}

// Claim assigns the journal to a sandbox, and empties it if it was another's.
func (j *Journal) Claim(sandbox string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if sandbox != j.sandbox {
		j.sandbox, j.events = sandbox, nil
	}
}

// Events returns the events, oldest first.
func (j *Journal) Events() []hostrpc.Event {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.events)
}

func (j *Journal) started(pid int, config envd.ProcessConfig) {
	j.add(hostrpc.Event{PID: pid, Command: commandLine(append([]string{config.Cmd}, config.Args...))})
}

func commandLine(argv []string) string { return clip(strings.Join(argv, " ")) }

func (j *Journal) ended(pid int, exit envd.Exit) {
	j.add(hostrpc.Event{PID: pid, Exit: &hostrpc.Exit{Code: exit.Code, Error: clip(exit.Error)}})
}

func (j *Journal) add(e hostrpc.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	e.At = time.Now()
	j.events = append(j.events[max(0, len(j.events)+1-agentapi.MaxEvents):], e)
}

func clip(text string) string {
	if len(text) <= maxEventText {
		return text
	}
	return strings.ToValidUTF8(text[:maxEventText], "") + "…"
}
