package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// terminal returns the stream as a file if it is a terminal, and otherwise nil.
func terminal(stream any) *os.File {
	if f, ok := stream.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		return f
	}
	return nil
}

func sizeOf(f *os.File) envd.Size {
	cols, rows, _ := term.GetSize(int(f.Fd()))                                       // zero if unknown
	return envd.Size{Cols: uint16(cmp.Or(cols, 80)), Rows: uint16(cmp.Or(rows, 24))} // the kernel's sizes have 16 bits
}

func makeRaw(f *os.File) (restore func(), err error) {
	state, err := term.MakeRaw(int(f.Fd()))
	if err != nil {
		return nil, fmt.Errorf("take over the terminal: %w", err)
	}
	return func() { _ = term.Restore(int(f.Fd()), state) }, nil
}

// onTerminal gives the command a terminal of f's size.
func onTerminal(command *envd.Command, f *os.File) {
	command.PTY = new(sizeOf(f))
	// An image may not know the user's own kind of terminal, but nearly all know this one.
	command.Env["TERM"] = cmp.Or(command.Env["TERM"], "xterm-256color")
}

// shell opens a login shell in a sandbox, which does not reach its deadline while that is open.
func (a *app) shell(ctx context.Context, sb client.Sandbox, user string, timeout seconds) error {
	keeping, stop := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() { a.keepAlive(keeping, sb.ID, timeout) })
	err := a.attach(ctx, sb, envd.Command{Cmd: "/bin/bash", Args: []string{"-i", "-l"}, Env: map[string]string{}, User: user}, true)
	stop()
	wg.Wait()
	if sb, err := a.api.Sandbox(ctx, sb.ID); err == nil && sb.State == client.SandboxRunning {
		a.say("Sandbox %s %s. Go back with `warren connect %[1]s`.", sb.ID, note(sb))
	}
	return err
}

// keepAlive puts the deadline off until ctx ends. It leaves alone a later one that someone has set.
func (a *app) keepAlive(ctx context.Context, id string, timeout seconds) {
	for await.Sleep(ctx, timeout.duration()/3) {
		// A failure is tried again in the next round, and the shell reports a sandbox that is gone.
		if sb, err := a.api.Sandbox(ctx, id); err == nil && time.Until(sb.Deadline) < timeout.duration() {
			_, _ = a.api.SetTimeout(ctx, id, client.TimeoutRequest{TimeoutSeconds: int(timeout)})
		}
	}
}
