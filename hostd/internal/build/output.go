package build

import (
	"bytes"
	"strings"
	"sync"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	maxLineBytes = 4 << 10
	maxTailBytes = 4 << 10 // of a failed step's output, in its error
)

// output cuts a command's output into lines for the log, and keeps its end. It is safe for
// concurrent use.
type output struct {
	step int
	emit func(hostrpc.BuildOutput) // nil keeps only the end

	mu      sync.Mutex
	partial []byte
	tail    []byte
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.tail = append(o.tail, p...); len(o.tail) > 2*maxTailBytes {
		o.tail = append(o.tail[:0], o.tail[len(o.tail)-maxTailBytes:]...)
	}
	rest := append(o.partial, p...)
	var lines []string
	for {
		if i := bytes.IndexByte(rest, '\n'); i >= 0 && i <= maxLineBytes {
			lines, rest = append(lines, visible(rest[:i])), rest[i+1:]
		} else if len(rest) > maxLineBytes {
			lines, rest = append(lines, visible(rest[:maxLineBytes])), rest[maxLineBytes:]
		} else {
			break
		}
	}
	o.partial = bytes.Clone(rest)
	o.send(lines)
	return len(p), nil
}

// visible keeps the last state of a line that a progress bar has rewritten.
func visible(line []byte) string {
	line = bytes.TrimRight(line, "\r")
	return strings.ToValidUTF8(string(line[bytes.LastIndexByte(line, '\r')+1:]), "?")
}

func (o *output) send(lines []string) {
	if o.emit != nil && len(lines) > 0 {
		o.emit(hostrpc.BuildOutput{Step: o.step, Lines: lines})
	}
}

// finish logs an unfinished last line, and returns the end of the output.
func (o *output) finish() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.partial) > 0 {
		o.send([]string{visible(o.partial)})
		o.partial = nil
	}
	return strings.ToValidUTF8(string(o.tail[max(0, len(o.tail)-maxTailBytes):]), "?")
}
