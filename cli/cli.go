// Package cli is the warren command.
package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/version"
)

const defaultListen = "127.0.0.1:8000"

// Exit codes, other than a command's own in exec.
const (
	exitFailure = 1
	exitUsage   = 2
	// exitExecFailure sets Warren's failures apart from the codes that commands commonly use.
	exitExecFailure = 125
)

// app is what the commands of one invocation share: the console, the global flags and the API's client.
type app struct {
	console

	endpoint, apiKey, context string
	// api is set before a command that remote has made runs.
	api *client.Client
	// parsed is set once the command line is accepted. An error before that is shown with the usage.
	parsed bool
}

// exitCode ends the program with that code, and no message.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit status %d", int(c)) }

// Run carries out a command line, and returns the exit code.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	a := &app{console: console{stdin: stdin, stdout: stdout, stderr: stderr, output: formatTable}}
	root := rootCommand(a)
	root.SetArgs(append([]string{}, args...)) // given nil, cobra would read os.Args
	cmd, err := root.ExecuteContextC(ctx)
	a.clearProgress()
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	}
	a.say("warren: %v", err)
	code := exitFailure
	if !a.parsed {
		code = exitUsage
		a.say("Usage: %s\nRun `%s --help` for more.", cmd.UseLine(), cmd.CommandPath())
	} else if advice := a.advice(err); advice != "" {
		a.say("%s", advice)
	}
	if cmd.Name() == "exec" {
		return exitExecFailure
	}
	return code
}

func rootCommand(a *app) *cobra.Command {
	root := &cobra.Command{
		Use:              "warren",
		Short:            "Linux machines for agents that start, pause and fork in milliseconds",
		Version:          version.String(),
		SilenceErrors:    true,
		SilenceUsage:     true,
		PersistentPreRun: func(*cobra.Command, []string) { a.parsed = true },
	}
	root.SetIn(a.stdin)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.SetVersionTemplate("warren {{.Version}}\n")
	flags := root.PersistentFlags()
	flags.StringVar(&a.endpoint, "endpoint", "", "the API's `URL`, or several with commas between (default $WARREN_ENDPOINT, or http://"+defaultListen+")")
	flags.StringVar(&a.apiKey, "api-key", "", "the API `key` (default $WARREN_API_KEY)")
	flags.StringVar(&a.context, "context", "", "the `name` of a context from warren auth (default $WARREN_CONTEXT, or the current one)")
	flags.VarP(&a.output, "output", "o", "table or json")
	_ = root.RegisterFlagCompletionFunc("context", completeContexts) // the flags exist
	_ = root.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"table", "json"}, cobra.ShellCompDirectiveNoFileComp))

	section := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, cmd := range commands {
			cmd.GroupID = title
			root.AddCommand(cmd)
		}
	}
	section("Sandboxes", startCommand(a), execCommand(a), connectCommand(a), cpCommand(a), logsCommand(a), lsCommand(a), topCommand(a), diffCommand(a), usageCommand(a),
		timeoutCommand(a), egressCommand(a),
		pauseCommand(a), resumeCommand(a), snapshotCommand(a), forkCommand(a), rollbackCommand(a), deleteCommand(a), volumeCommand(a), dockerCommand(a))
	section("Images and builds", buildCommand(a), pullCommand(a), imageCommand(a), registryCommand(a))
	section("Inspection and operations", templateCommand(a), poolCommand(a), policyCommand(a), hostCommand(a), clusterCommand(a))
	section("Access", teamCommand(a), keyCommand(a), secretCommand(a), auditCommand(a))
	section("This machine",
		viaHostd("setup", "Prepare the guest kernel, the base image and Firecracker"),
		viaHostd("doctor", "Say what this host can run, and how to mend what it cannot"),
		devCommand(a), envCommand(a), serverCommand(a), benchCommand(a))
	root.AddCommand(&cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return a.result(map[string]string{"version": version.String()}, "warren "+version.String())
		},
	})
	root.AddCommand(authCommand(a))
	a.completeArguments(root)
	return root
}

// remote makes a command that calls the API. The number of its arguments is read from use, where
// "[X]" is optional and "X..." repeats.
func (a *app) remote(use, short string, run func(ctx context.Context, args []string) error) *cobra.Command {
	return &cobra.Command{
		Use:   use,
		Short: short,
		Args:  cobra.MatchAll(arguments(use), refuseEmptyFlags, refuseZeroFlags),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := a.connect(); err != nil {
				return err
			}
			if what := progressLabels[cmd.CommandPath()]; what != "" {
				a.showProgress(what, nil)
			}
			return run(cmd.Context(), args)
		},
	}
}

func arguments(use string) cobra.PositionalArgs {
	names := strings.Fields(use)[1:]
	return func(_ *cobra.Command, args []string) error {
		if len(args) < len(names) && !strings.HasPrefix(names[len(args)], "[") {
			return fmt.Errorf("%s is missing", strings.TrimSuffix(names[len(args)], "..."))
		}
		if len(args) > len(names) && !strings.Contains(use, "...") {
			return fmt.Errorf("unexpected argument %q", args[len(names)])
		}
		return nil
	}
}

// group makes a command that only holds others.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use:   name + " COMMAND",
		Short: short,
		// Without these two, cobra answers a mistyped subcommand with help and success.
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(commands...)
	return cmd
}

func (a *app) connect() error {
	l, err := a.chooseLogin()
	if err != nil {
		return err
	}
	return a.useLogin(l)
}

func (a *app) useLogin(l login) (err error) {
	a.endpoint = l.Endpoint
	a.api, err = client.New(client.Config{Endpoint: l.Endpoint, APIKey: l.APIKey, UserAgent: "warren/" + version.String()})
	return err
}

const keyAdvice = "Run `warren auth login`, or set WARREN_API_KEY. For a `warren dev` on this machine, run: eval \"$(sudo warren env)\""

// advice says what to do about the errors that any command can meet.
func (a *app) advice(err error) string {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "dial" && a.api != nil {
		return "Nothing answers at " + a.endpoint + ". Start `sudo warren dev`, or name your cluster with `warren auth login` or WARREN_ENDPOINT."
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return "Use the name in the cluster's certificate, and add its authority to the system's (on Linux, SSL_CERT_FILE does too)."
	}
	switch {
	case errors.Is(err, client.ErrUnauthorized):
		return keyAdvice
	case errors.Is(err, client.ErrForbidden):
		return "`warren key whoami` shows the key's role, and `warren team get` the team's quota."
	case errors.Is(err, client.ErrBusy):
		return "Try again later, or make room: `warren team get`, `warren pool list` and `warren host list` show what is full."
	case errors.Is(err, client.ErrUnavailable):
		return "`warren host list` shows the state of the hosts."
	}
	return ""
}

// withListHint adds to a not-found error the command that shows what exists.
func withListHint(err error, command string) error {
	if errors.Is(err, client.ErrNotFound) {
		return fmt.Errorf("%w\n`warren %s` shows what exists", err, command)
	}
	return err
}
