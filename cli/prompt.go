package cli

import (
	"errors"
	"io"
	"syscall"

	"golang.org/x/term"
)

// askSecret reads a line without showing it, or else all of a standard input that is no terminal.
func (a *app) askSecret(prompt string) (string, error) {
	if terminal(a.stdin) != nil {
		return a.ask(prompt, true)
	}
	data, err := io.ReadAll(io.LimitReader(a.stdin, maxPasswordBytes))
	return string(data), err
}

// ask reads a line from the terminal on standard input. In raw mode Ctrl-C is a key like any other,
// so it cannot end the program while the echo is off.
func (a *app) ask(prompt string, secret bool) (line string, err error) {
	a.idle()
	restore, err := makeRaw(terminal(a.stdin))
	if err != nil {
		return "", err
	}
	t := term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{oneByOne{a.stdin}, a.stderr}, escape(prompt))
	size := sizeOf(terminal(a.stdin))
	_ = t.SetSize(int(size.Cols), int(size.Rows)) // only the wrapping depends on it
	if secret {
		line, err = t.ReadPassword(escape(prompt))
	} else {
		line, err = t.ReadLine()
	}
	restore()
	if errors.Is(err, io.EOF) { // Ctrl-C or Ctrl-D
		a.say("")
		return "", exitCode(128 + syscall.SIGINT)
	}
	return line, err
}

// oneByOne leaves what was typed ahead to the next prompt.
type oneByOne struct{ io.Reader }

func (r oneByOne) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
