package vmm

import (
	"errors"
	"strings"
	"testing"
)

func TestConsoleKeepsABoundedTailWithoutControlCharacters(t *testing.T) {
	c := newConsole()
	c.drain(strings.NewReader("first\n" + strings.Repeat("noise\r\n", consoleBytes) + "\x1b[31mlast \xff\r\n"))
	if got := c.Last(2); got != "noise\n[31mlast \ufffd" {
		t.Errorf("got %q", got)
	}
	if len(c.tail) > 2*consoleBytes {
		t.Errorf("kept %d bytes", len(c.tail))
	}
	if err := c.WaitFor(t.Context(), "last"); err != nil {
		t.Error(err)
	}
	if err := c.WaitFor(t.Context(), "first"); !errors.Is(err, ErrGone) {
		t.Errorf("got %v, want ErrGone", err)
	}
}
