package build

import (
	"bytes"
	"cmp"
	"io"
	"slices"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// minHiddenLineBytes keeps a line such as "{", in a secret of many lines, from hiding that text everywhere.
const minHiddenLineBytes = 4

// secretLines returns the texts to hide from a step's log, longest first: the lines of its secrets.
func secretLines(mounts []hostrpc.StepMount) (hidden [][]byte) {
	for _, m := range mounts {
		lines := bytes.FieldsFunc(bytes.TrimSpace(m.Secret), func(r rune) bool { return r == '\n' || r == '\r' })
		for _, line := range lines {
			if line = bytes.TrimSpace(line); len(line) >= minHiddenLineBytes || len(lines) == 1 {
				hidden = append(hidden, line)
			}
		}
	}
	slices.SortFunc(hidden, func(a, b []byte) int { return cmp.Compare(len(b), len(a)) })
	return hidden
}

// secretVariables returns the variables that a step's secrets set.
func secretVariables(mounts []hostrpc.StepMount) map[string]string {
	env := map[string]string{}
	for _, m := range mounts {
		if m.Variable != "" {
			env[m.Variable] = string(m.Secret)
		}
	}
	return env
}

// censor passes on one stream of a command's output with *** in place of each hidden text, however the writes cut it.
type censor struct {
	to io.Writer
	// hidden is a result of secretLines.
	hidden [][]byte
	// held is the end of an unfinished line, which could be the start of a hidden text.
	held []byte
}

func (c *censor) Write(p []byte) (int, error) {
	if len(c.hidden) == 0 {
		return c.to.Write(p)
	}
	c.held = append(c.held, p...)
	return len(p), c.pass(max(bytes.LastIndexByte(c.held, '\n')+1, len(c.held)-len(c.hidden[0])+1))
}

// Close passes on what is held.
func (c *censor) Close() error { return c.pass(len(c.held)) }

// pass writes what begins in the first n bytes that are held.
func (c *censor) pass(n int) error {
	covered := make([]bool, len(c.held))
	for _, text := range c.hidden {
		for from := 0; from < n; {
			i := bytes.Index(c.held[from:], text)
			if i < 0 || from+i >= n {
				break
			}
			from += i + len(text)
			for j := from - len(text); j < from; j++ {
				covered[j] = true
			}
		}
	}
	var shown []byte
	i := 0
	for ; i < n || i < len(c.held) && covered[i]; i++ {
		if !covered[i] {
			shown = append(shown, c.held[i])
		} else if i == 0 || !covered[i-1] {
			shown = append(shown, "***"...)
		}
	}
	c.held = append(c.held[:0], c.held[i:]...)
	_, err := c.to.Write(shown)
	return err
}
