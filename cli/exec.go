package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	// exitTimedOut is timeout(1)'s code.
	exitTimedOut = 124
	// controlTimeout bounds the delivery of a signal, so that Ctrl-C ends exec even if the guest hangs.
	controlTimeout = 10 * time.Second
)

func execCommand(a *app) *cobra.Command {
	var (
		command = envd.Command{Env: pairs{}}
		timeout seconds
		tty     bool
	)
	cmd := a.remote("exec SANDBOX COMMAND [ARGUMENT...]", "Run a command in a sandbox", func(ctx context.Context, args []string) error {
		argv := args[1:]
		if argv[0] == "--" {
			argv = argv[1:]
		}
		if len(argv) == 0 {
			return errors.New("COMMAND is missing")
		}
		if strings.HasPrefix(argv[0], "-") {
			return fmt.Errorf("%q is not a command; flags of exec go before the sandbox's ID", argv[0])
		}
		sb, err := a.runnableSandbox(ctx, args[0])
		if err != nil {
			return err
		}
		command.Cmd, command.Args, command.Timeout = argv[0], argv[1:], timeout.duration()
		return a.attach(ctx, sb, command, tty)
	})
	cmd.Long = cmd.Short + `.

The arguments reach the command as they are, with no shell. Standard input, SIGINT, SIGTERM, SIGHUP
and SIGQUIT are passed on. The exit code is the command's, 128 plus the signal that killed it, 124
after --timeout, or 125 if Warren failed.`
	cmd.Example = "  warren exec $id python3 -V\n  warren exec $id sh -c 'ls | wc -l'\n  warren exec --tty $id bash -l"
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows the sandbox is the command's
	flags.StringVarP(&command.User, "user", "u", "", "the `user` to run as (default the template's)")
	flags.StringVarP(&command.Cwd, "cwd", "w", "", "the working `directory` (default the template's)")
	flags.VarP(pairs(command.Env), "env", "e", "set a variable (repeatable)")
	flags.Var(&timeout, "timeout", "kill the command and all that it started after this long")
	flags.BoolVarP(&tty, "tty", "t", false, "run the command on a terminal")
	return cmd
}

func (a *app) runnableSandbox(ctx context.Context, id string) (client.Sandbox, error) {
	sb, err := a.api.Sandbox(ctx, id)
	if err != nil {
		return sb, withListHint(err, "ls")
	}
	return sb, runnable(sb)
}

func runnable(sb client.Sandbox) error {
	switch {
	case sb.State == client.SandboxEnded:
		return fmt.Errorf("sandbox %s has ended (%s)", sb.ID, note(sb))
	case sb.State == client.SandboxPaused && !sb.AutoResume && !sb.Dozing:
		return fmt.Errorf("sandbox %s is paused\nRun `warren resume %[1]s` first", sb.ID)
	}
	return nil
}

// attach runs a command joined to this process's streams and signals. It returns an exitCode if the
// command does not succeed.
func (a *app) attach(ctx context.Context, sb client.Sandbox, command envd.Command, tty bool) error {
	base, header := a.api.Gateway(sb, client.AgentPort)
	s := &session{agent: envd.Client{Base: base, Header: header}}
	command.Stdin = true
	if tty {
		if s.terminal = terminal(a.stdin); s.terminal == nil {
			return errors.New("--tty needs a terminal on standard input")
		}
		onTerminal(&command, s.terminal)
	}

	exit, err := s.run(ctx, command, a.stdin, a.stdout, a.stderr)
	switch {
	case errors.Is(err, syscall.EPIPE):
		return exitCode(128 + syscall.SIGPIPE)
	case errors.Is(err, envd.DeadlineExceeded):
		a.say("warren: the command was killed after %v", command.Timeout)
		return exitCode(exitTimedOut)
	case errors.Is(err, envd.Unavailable) && errors.As(err, new(*envd.Error)):
		return err // the gateway has named the cause
	case errors.Is(err, envd.Unavailable):
		// Ask the control plane why the connection broke.
		if now, lookup := a.api.Sandbox(ctx, sb.ID); lookup == nil && runnable(now) != nil {
			return runnable(now)
		} else if errors.Is(lookup, client.ErrNotFound) {
			return lookup
		}
		return err
	case err != nil:
		return err
	case exit.Code == 0:
		return nil
	}
	if exit.Error != "" && exit.Error != exit.Status {
		a.say("warren: %s", exit.Error)
	}
	return codeOf(exit)
}

// codeOf gives the code that a shell would report. It is never zero.
func codeOf(exit envd.Exit) exitCode {
	if 0 < exit.Code && exit.Code <= 255 {
		return exitCode(exit.Code)
	}
	name := strings.TrimSuffix(strings.TrimPrefix(exit.Status, "signal: "), " (core dumped)")
	for sig := syscall.Signal(1); sig <= 64; sig++ {
		if sig.String() == name {
			return exitCode(128 + sig)
		}
	}
	return 255
}

// session is one command in a sandbox.
type session struct {
	agent envd.Client
	// terminal is nil unless the command has one.
	terminal *os.File
	pid      int
}

func (s *session) run(ctx context.Context, command envd.Command, stdin io.Reader, stdout, stderr io.Writer) (envd.Exit, error) {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)

	// Signals are caught from before the start, so that none leaves the command running unattended.
	// The first four have the same numbers on every Unix.
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGPIPE, syscall.SIGWINCH)
	defer signal.Stop(signals)
	started := make(chan struct{})
	wg.Go(func() { abort(s.relay(ctx, signals, started)) })

	stream, err := s.agent.Start(ctx, command)
	if err != nil {
		return envd.Exit{}, err
	}
	defer stream.Close()
	s.pid = stream.PID
	close(started)

	if s.terminal != nil {
		restore, err := makeRaw(s.terminal)
		if err != nil {
			return envd.Exit{}, err
		}
		defer restore()
	}
	// Nothing can interrupt a read of standard input, so this goroutine ends with the process.
	go func() {
		if err := s.feed(ctx, stdin); err != nil {
			abort(err)
		}
	}()

	exit, err := stream.Wait(stdout, stderr)
	if errors.Is(err, syscall.EPIPE) {
		// As in a local pipeline, the command learns that its reader has gone.
		_ = s.signal(ctx, syscall.SIGPIPE)
	}
	return exit, err
}

// relay passes signals on until ctx ends, or one cannot be delivered.
func (s *session) relay(ctx context.Context, signals <-chan os.Signal, started <-chan struct{}) error {
	for {
		var sig syscall.Signal
		select {
		case <-ctx.Done():
			return nil
		case received := <-signals:
			sig, _ = received.(syscall.Signal)
		}
		if sig == syscall.SIGPIPE || (sig == syscall.SIGWINCH && s.terminal == nil) {
			continue
		}
		giveUp := time.After(controlTimeout)
		if sig == syscall.SIGWINCH {
			giveUp = nil
		}
		select {
		case <-ctx.Done():
			return nil
		case <-giveUp:
			return fmt.Errorf("%v before the sandbox had started the command", sig)
		case <-started:
		}
		if sig == syscall.SIGWINCH {
			resize, cancel := context.WithTimeout(ctx, controlTimeout)
			_ = s.agent.Resize(resize, s.pid, sizeOf(s.terminal)) // a wrong size is no reason to end
			cancel()
		} else if err := s.signal(ctx, sig); err != nil {
			return fmt.Errorf("the command may still run: cannot pass on the signal %q: %w", sig, err)
		}
	}
}

func (s *session) signal(ctx context.Context, sig syscall.Signal) error {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	if err := s.agent.Signal(ctx, s.pid, envd.Signal(sig)); !errors.Is(err, envd.NotFound) {
		return err
	}
	return nil
}

// feed copies standard input to the command. Input that is cut short is an error, and is never
// passed off as the end of the file.
func (s *session) feed(ctx context.Context, stdin io.Reader) error {
	buf := make([]byte, 256<<10)
	for {
		n, readErr := stdin.Read(buf)
		var err error
		if n > 0 {
			err = s.agent.SendInput(ctx, s.pid, buf[:n])
		}
		if err == nil && errors.Is(readErr, io.EOF) && s.terminal == nil {
			err = s.agent.CloseStdin(ctx, s.pid)
		}
		switch {
		case errors.Is(err, envd.NotFound), errors.Is(err, envd.FailedPrecondition):
			return nil // the command has ended, or wants no more
		case err != nil:
			return fmt.Errorf("send standard input: %w", err)
		case errors.Is(readErr, io.EOF):
			return nil
		case readErr != nil:
			return errors.Join(fmt.Errorf("read standard input: %w", readErr), s.signal(ctx, syscall.SIGKILL))
		}
	}
}
