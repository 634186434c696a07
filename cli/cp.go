package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/cli/treecopy"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// discardTimeout bounds the removal of what a failed copy has left in the sandbox.
const discardTimeout = 30 * time.Second

// copier is one run of cp. A file goes through the agent, and a directory through the guest's tar, since
// the agent's protocol has no links or modes.
type copier struct {
	agent envd.Client
	user  string
	tally treecopy.Tally
}

func cpCommand(a *app) *cobra.Command {
	var c copier
	var maxSize, id, local, remote string
	var upload bool
	cmd := a.remote("cp SOURCE TARGET", "Copy a file or a directory to or from a sandbox", func(ctx context.Context, _ []string) error {
		sb, err := a.runnableSandbox(ctx, id)
		if err != nil {
			return err
		}
		c.agent.Base, c.agent.Header = a.api.Gateway(sb, client.AgentPort)
		ctx, stop := interruptible(ctx)
		defer stop()
		a.showProgress("Copying", &c.tally.Bytes)
		if upload {
			err = c.upload(ctx, local, remote)
		} else {
			err = c.download(ctx, remote, local)
		}
		switch {
		case err != nil && ctx.Err() != nil:
			a.say("warren: the copy was interrupted, and is incomplete")
			return exitCode(128 + syscall.SIGINT)
		case errors.Is(err, treecopy.ErrTooLarge):
			return fmt.Errorf("%w\nRaise --max-size if you expect more than %s", err, maxSize)
		case err != nil:
			return err
		case c.tally.Skipped > 0:
			a.say("Devices, pipes and sockets left out: %d", c.tally.Skipped)
		}
		return a.result(map[string]int64{"files": c.tally.Files, "bytes": c.tally.Bytes.Load(), "skipped": c.tally.Skipped})
	})
	cmd.Args = cobra.MatchAll(cmd.Args, func(_ *cobra.Command, args []string) error {
		from, source := splitSandboxPath(args[0])
		to, target := splitSandboxPath(args[1])
		if (from == "") == (to == "") {
			return errors.New("exactly one of SOURCE and TARGET must be SANDBOX:PATH; write a local name that has a colon as ./NAME")
		}
		if id, local, remote, upload = from, target, source, to != ""; upload {
			id, local, remote = to, source, target
		}
		if local == "" {
			return errors.New("the local path is empty")
		}
		limit, err := humanize.ParseBytes(maxSize)
		if c.tally.MaxBytes = int64(limit); err != nil || c.tally.MaxBytes <= 0 {
			return fmt.Errorf("--max-size is %q, and must be a size such as 500MiB", maxSize)
		}
		return nil
	})
	cmd.Long = cmd.Short + `.

One side is SANDBOX:PATH. As with cp -R, the source goes inside a target that is a directory, and
otherwise takes the target's name. A source that ends in /. stands for its contents.`
	cmd.Example = "  warren cp src $id:/home/user\n  warren cp $id:/tmp/results/. out"
	cmd.Flags().StringVarP(&c.user, "user", "u", "", "the sandbox's `user` who reads or owns the files (default the template's)")
	cmd.Flags().StringVar(&maxSize, "max-size", "16GiB", "the greatest `size` to accept from the sandbox")
	return cmd
}

// splitSandboxPath splits SANDBOX:PATH. For a local path the sandbox is empty.
func splitSandboxPath(arg string) (sandbox, name string) {
	sandbox, name, found := strings.Cut(arg, ":")
	switch {
	case !found || sandbox == "" || strings.ContainsAny(sandbox, "./"):
		return "", arg
	case name == "":
		return sandbox, "."
	}
	return sandbox, name
}

// nameInTarget returns the name that a source gets inside a target directory. It comes from the
// command line, because a name from the guest could lead outside the target.
func nameInTarget(source string) string {
	if name := path.Base(source); name != ".." && name != "/" && source != "~" && source != "~/" {
		return name
	}
	return "."
}

func (c *copier) download(ctx context.Context, source, target string) error {
	entry, err := c.agent.Stat(ctx, c.user, source)
	if err != nil {
		return err
	}
	isDir := entry.Type == envd.TypeDirectory
	dir, name := target, nameInTarget(source)
	if info, err := os.Stat(target); err != nil || !info.IsDir() {
		if !isDir && strings.HasSuffix(target, "/") {
			return fmt.Errorf("%s is not a directory", target)
		}
		dir, name = filepath.Dir(filepath.Clean(target)), filepath.Base(target)
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	// An earlier copy may have left a link here that leads anywhere.
	if info, err := root.Lstat(name); err == nil && !info.IsDir() && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is a link or a special file\nRemove it, or name another target", filepath.Join(dir, name))
	}
	if !isDir {
		content, err := c.agent.ReadFile(ctx, c.user, source)
		if err != nil {
			return err
		}
		defer content.Close()
		return c.tally.WriteFile(root, name, fs.FileMode(entry.Mode), content)
	}

	if err := root.MkdirAll(name, 0o755); err != nil {
		return err
	}
	tree, err := root.OpenRoot(name)
	if err != nil {
		return err
	}
	defer tree.Close()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	r, w := io.Pipe()
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := c.tally.Unpack(tree, r); err != nil {
			abort(err)
			r.CloseWithError(err)
		}
	})
	err = c.run(ctx, nil, w, "tar", "-cf", "-", "-C", entry.Path, ".")
	w.CloseWithError(err)
	wg.Wait()
	if cause := context.Cause(ctx); cause != nil {
		return cause
	}
	return err
}

func (c *copier) upload(ctx context.Context, source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	entry, err := c.agent.Stat(ctx, c.user, target)
	if err != nil && !errors.Is(err, envd.NotFound) {
		return err
	}
	if entry.Type == envd.TypeDirectory || (!info.IsDir() && strings.HasSuffix(target, "/")) {
		target = strings.TrimSuffix(target, "/") + "/" + nameInTarget(source)
	}
	if !info.IsDir() {
		return c.uploadFile(ctx, source, target, info)
	}

	tree, err := os.OpenRoot(source)
	if err != nil {
		return err
	}
	defer tree.Close()
	if err := c.agent.Call(ctx, envd.PathMakeDir, c.user, envd.PathRequest{Path: target}, &envd.Empty{}); err != nil && !errors.Is(err, envd.AlreadyExists) {
		return err
	}
	if entry, err = c.agent.Stat(ctx, c.user, target); err != nil {
		return err
	}
	staging := treecopy.NewStaging()
	if err = c.sendTree(ctx, tree, staging, entry.Path); err == nil {
		err = c.run(ctx, strings.NewReader(staging.Commit(entry.Path)), nil, "sh")
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
		defer cancel()
		_ = c.run(ctx, strings.NewReader(staging.Discard(entry.Path)), nil, "sh") // the copy's own error says more
	}
	return err
}

func (c *copier) sendTree(ctx context.Context, tree *os.Root, staging *treecopy.Staging, target string) error {
	r, w := io.Pipe()
	var wg sync.WaitGroup
	var packErr error
	wg.Go(func() {
		packErr = c.tally.Pack(w, tree, staging)
		w.CloseWithError(packErr)
	})
	err := c.run(ctx, r, nil, "tar", "-xof", "-", "-C", target)
	_ = r.Close()
	wg.Wait()
	if packErr != nil && (err == nil || !errors.Is(packErr, io.ErrClosedPipe)) {
		return fmt.Errorf("read %s: %w", tree.Name(), packErr)
	}
	return err
}

func (c *copier) uploadFile(ctx context.Context, source, target string, info fs.FileInfo) error {
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a file or a directory\nPipe it instead: warren exec SANDBOX sh -c 'cat > FILE'", source)
	}
	f, err := os.Open(source)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := c.agent.WriteFile(ctx, c.user, target, c.tally.Count(f)); err != nil {
		return err
	}
	c.tally.Files++
	entry, err := c.agent.Stat(ctx, c.user, target)
	if mode := info.Mode().Perm() &^ 0o022; err == nil && fs.FileMode(entry.Mode) != mode {
		if err := c.run(ctx, nil, nil, "chmod", fmt.Sprintf("%o", uint32(mode)), entry.Path); err != nil {
			return fmt.Errorf("the file was copied, but not its mode: %w", err)
		}
	}
	return err
}

// run runs one of the image's programs, and kills it if the copy ends first.
func (c *copier) run(ctx context.Context, stdin io.Reader, stdout io.Writer, program string, args ...string) error {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	stream, err := c.agent.Start(ctx, envd.Command{Cmd: program, Args: args, User: c.user, Cwd: "/", Stdin: stdin != nil})
	if err != nil {
		return fmt.Errorf("run %s in the sandbox: %w", program, err)
	}
	s := &session{agent: c.agent, pid: stream.PID}
	if stdin != nil {
		wg.Go(func() {
			if err := s.feed(ctx, stdin); err != nil {
				abort(err)
			}
		})
	}
	var stderr head
	exit, err := stream.Wait(stdout, &stderr)
	if err != nil {
		_ = s.signal(context.WithoutCancel(ctx), syscall.SIGKILL) // the copy has failed either way
		return err
	}
	if exit.Code == 0 {
		return nil
	}
	message := strings.TrimSpace(stderr.text.String())
	if strings.Contains(message, "Permission denied") {
		message += "\nTry --user root"
	}
	return fmt.Errorf("%s failed in the sandbox (%s)\n%s", program, exit.Status, message)
}

// head keeps the first 2 KiB of what is written to it.
type head struct{ text bytes.Buffer }

func (h *head) Write(p []byte) (int, error) {
	h.text.Write(p[:min(len(p), 2<<10-h.text.Len())])
	return len(p), nil
}
