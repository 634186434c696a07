package vmm

import (
	"bytes"
	"context"
	"io"
	"strings"
	"sync"

	"github.com/warren-vm/warren/internal/await"
)

// consoleBytes is how much of a console is kept. A panic with its stack trace fits several times.
const consoleBytes = 32 << 10

// Console holds the end of what a VMM and its guest's serial port have printed.
type Console struct {
	mu      sync.Mutex
	tail    []byte
	changed await.Signal // by each write
	ended   chan struct{}
}

func newConsole() *Console { return &Console{ended: make(chan struct{})} }

// drain reads r to its end.
func (c *Console) drain(r io.Reader) {
	defer close(c.ended)
	buf := make([]byte, 4096)
	for {
		n, err := r.Read(buf)
		c.append(buf[:n])
		if err != nil {
			return
		}
	}
}

func (c *Console) append(p []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tail = append(c.tail, p...)
	if len(c.tail) > 2*consoleBytes {
		c.tail = append(c.tail[:0], c.tail[len(c.tail)-consoleBytes:]...)
	}
	c.changed.Raise()
}

// WaitFor returns once text has been printed, or ErrGone if the console ends without it.
func (c *Console) WaitFor(ctx context.Context, text string) error {
	for ended := false; ; {
		c.mu.Lock()
		found := bytes.Contains(c.tail, []byte(text))
		changed := c.changed.Next()
		c.mu.Unlock()
		if found {
			return nil
		}
		if ended {
			return ErrGone
		}
		select {
		case <-changed:
		case <-c.ended:
			ended = true
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Lines returns the kept lines that are not empty, as valid UTF-8 without control characters.
func (c *Console) Lines() []string {
	c.mu.Lock()
	text := string(c.tail)
	c.mu.Unlock()
	text = strings.Map(func(r rune) rune {
		if r != '\n' && (r < ' ' || (r >= 0x7f && r < 0xa0)) {
			return -1
		}
		return r
	}, text)
	return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
}

// Last returns the last n lines as one text.
func (c *Console) Last(n int) string {
	lines := c.Lines()
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
