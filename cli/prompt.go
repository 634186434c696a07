package cli

import (
	"errors"
	"io"
	"syscall"

	"golang.org/x/term"
)

// askSecret reads a line without showing it, or else all of a standard input that is no terminal.
func (c *console) askSecret(prompt string) (string, error) {
	if terminal(c.stdin) != nil {
		return c.ask(prompt, true)
	}
	data, err := io.ReadAll(io.LimitReader(c.stdin, maxPasswordBytes))
	return string(data), err
}

// ask reads a line from the terminal on standard input. In raw mode Ctrl-C is a key like any other,
// so it cannot end the program while the echo is off.
func (c *console) ask(prompt string, secret bool) (line string, err error) {
	c.clearProgress()
	restore, err := makeRaw(terminal(c.stdin))
	if err != nil {
		return "", err
	}
	t := term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{byteAtATime{c.stdin}, c.stderr}, escape(prompt))
	size := sizeOf(terminal(c.stdin))
	_ = t.SetSize(int(size.Cols), int(size.Rows)) // only the wrapping depends on it
	if secret {
		line, err = t.ReadPassword(escape(prompt))
	} else {
		line, err = t.ReadLine()
	}
	restore()
	if errors.Is(err, io.EOF) { // Ctrl-C or Ctrl-D
		c.say("")
		return "", exitCode(128 + syscall.SIGINT)
	}
	return line, err
}

// byteAtATime reads one byte in each call, so that a prompt does not consume what was typed for the next one.
type byteAtATime struct{ io.Reader }

func (r byteAtATime) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
