package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/buildcontext"
)

func buildCommand(a *app) *cobra.Command {
	var req client.BuildRequest
	var file string
	var buildArgs, secrets []string
	var quiet bool
	cmd := a.remote("build [CONTEXT]", "Build a template from a Dockerfile, and print its ID", func(ctx context.Context, args []string) (err error) {
		dir := "."
		if len(args) > 0 {
			dir = args[0]
		}
		if req.Spec.Name == "" {
			return errors.New("--name is missing")
		}
		req.Spec.BuildArgs = map[string]string{}
		for _, arg := range buildArgs {
			name, value, given := strings.Cut(arg, "=")
			if !given {
				value, given = os.LookupEnv(name)
			}
			if given {
				req.Spec.BuildArgs[name] = value
			}
		}
		if req.Secrets, err = readSecrets(secrets); err != nil {
			return err
		}
		file = cmp.Or(file, findDockerfile(dir))
		if req.Spec.Dockerfile, err = a.readDockerfile(file); err != nil {
			return err
		}
		files, err := buildcontext.Open(dir, file+buildcontext.IgnoreName)
		if err != nil {
			return err
		}
		a.showProgress("Reading the context", nil)
		if req.Spec.Context, err = files.Hash(ctx); err != nil {
			return err
		}
		a.showProgress("Sending the context", nil)
		if err := files.Upload(ctx, a.api, req.Spec.Context); err != nil {
			return err
		}
		return a.runBuild(ctx, req, quiet)
	})
	flags := cmd.Flags()
	flags.StringVar(&req.Spec.Name, "name", "", "the template's `name`; one that exists is built anew")
	flags.StringVarP(&file, "file", "f", "", "the Dockerfile's `path`, or - for the standard input (default CONTEXT/Dockerfile)")
	flags.StringArrayVar(&buildArgs, "build-arg", nil, "set an ARG, as `NAME=VALUE`, or as NAME from the environment")
	flags.StringArrayVar(&secrets, "secret", nil, "give RUN --mount=type=secret a `value`, as id=ID,src=FILE or id=ID,env=VARIABLE")
	flags.StringVar(&req.Spec.Target, "target", "", "the `stage` to build (default the last)")
	flags.BoolVar(&req.NoCache, "no-cache", false, "run every step again")
	flags.IntVar(&req.Spec.CPUCount, "cpu-count", 0, "the `number` of virtual CPUs (default 2, or the base template's)")
	flags.IntVar(&req.Spec.MemoryMB, "memory-mb", 0, "the memory, in `MiB` (default 512, or the base template's)")
	flags.IntVar(&req.Spec.DiskMB, "disk-mb", 0, "the disk, in `MiB` (default the base's)")
	// These are the first release's names for the three sizes.
	for alias, name := range map[string]string{"cpus": "cpu-count", "memory": "memory-mb", "disk": "disk-mb"} {
		flags.VarPF(flags.Lookup(name).Value, alias, "", "").Hidden = true
	}
	flags.StringVar(&req.Spec.Init, "init", "", "the `init` to run before the capture: systemd, auto or none (default none, or the base template's)")
	flags.StringVar(&req.Spec.StartCommand, "start-command", "", "a shell `command` that is left running in every sandbox")
	flags.StringVar(&req.Spec.ReadyCommand, "ready-command", "", "a shell `command` that succeeds once the template is ready")
	flags.BoolVar(&req.Spec.Entrypoint, "entrypoint", false, "run the ENTRYPOINT and CMD in every sandbox, with its variables")
	addRateLimitFlags(flags, &req.Spec.RateLimits)
	flags.BoolVarP(&quiet, "quiet", "q", false, "do not show the build's log")
	return cmd
}

// findDockerfile also takes the name in lower case, as Docker does.
func findDockerfile(dir string) string {
	for _, name := range []string{"Dockerfile", "dockerfile"} {
		if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
			return filepath.Join(dir, name)
		}
	}
	return filepath.Join(dir, "Dockerfile")
}

func (a *app) readDockerfile(name string) (text string, err error) {
	if name == "-" {
		text, err = buildcontext.ReadText("the standard input", a.stdin)
	} else if f, openErr := os.Open(name); openErr != nil {
		return "", fmt.Errorf("read the Dockerfile: %w", openErr)
	} else {
		defer f.Close()
		text, err = buildcontext.ReadText(name, f)
	}
	if err == nil && text == "" {
		err = errors.New("the Dockerfile is empty")
	}
	return text, err
}

func (a *app) runBuild(ctx context.Context, req client.BuildRequest, quiet bool) error {
	t, err := a.api.StartBuild(ctx, req)
	if err != nil {
		return err
	}
	a.showProgress("Building", nil)
	b, err := a.api.FollowBuild(ctx, t.ID, t.Build.ID, func(line string) {
		if !quiet {
			a.showBuildLine(line)
		}
	})
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("the build goes on; `warren template get %s` shows how it ends", t.Spec.Name)
	case err != nil:
		return err
	case b.Status != client.BuildReady && quiet:
		return errors.New(withoutControls(b.Failure))
	case b.Status != client.BuildReady:
		cause, _, _ := strings.Cut(b.Failure, "\n") // the rest is output, which the log has shown
		return errors.New(withoutControls(cause))
	}
	if t, err = a.api.Template(ctx, t.ID); err != nil {
		return err
	}
	return a.result(t, t.ID)
}

func (a *app) showBuildLine(line string) {
	a.say("%s", withoutControls(line))
	a.showProgress("Building", nil)
}

// withoutControls keeps a guest's output from driving the user's terminal.
func withoutControls(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\t' && r != '\n' {
			return -1
		}
		return r
	}, text)
}
