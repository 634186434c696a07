package cli

import (
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

var changeLetters = map[client.ChangeKind]string{client.FileAdded: "A", client.FileChanged: "C", client.FileDeleted: "D"}

func diffCommand(a *app) *cobra.Command {
	var req client.DiffRequest
	cmd := a.remote("diff SANDBOX [SNAPSHOT]", "List the files that differ from the template or a snapshot", func(ctx context.Context, args []string) error {
		if len(args) > 1 {
			if req.Snapshot = args[1]; req.Snapshot == "" {
				return errors.New("the snapshot's name is empty")
			}
		}
		a.showProgress("Comparing", nil)
		diff, err := a.api.Diff(ctx, args[0], req)
		if err != nil {
			return err
		}
		lines := make([]string, len(diff.Changes))
		for i, c := range diff.Changes {
			lines[i] = changeLetters[c.Change] + " " + shownPath(c)
		}
		if err := a.result(diff, lines...); err != nil || !diff.Truncated {
			return err
		}
		return errors.New("more files differ than one list holds; compare a part with --path")
	})
	cmd.Long = cmd.Short + ".\n\nEach line begins with A for added, C for changed or D for deleted. The sandbox stays as it is."
	cmd.Flags().StringVar(&req.Path, "path", "", "compare only this absolute `path`, and what is below it")
	return cmd
}

// shownPath ends a directory with a slash. It quotes a path that could be taken for another, as Git does.
func shownPath(c client.FileChange) string {
	path := c.Path
	if c.RawPath != nil {
		path = string(c.RawPath)
	}
	if c.Type == "directory" && path != "/" {
		path += "/"
	}
	if quoted := strconv.Quote(path); len(quoted) != len(path)+2 || strings.HasSuffix(path, " ") {
		return quoted
	}
	return path
}
