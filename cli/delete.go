package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/client"
)

// parallelDeletes bounds the calls that one command has in flight.
const parallelDeletes = 16

// deletable describes sandboxes or snapshots to the command that deletes them.
type deletable struct {
	singular, plural string
	// lister is the command that shows what exists.
	lister string
	// find returns the IDs of what a selector selects.
	find   func(context.Context, *selector) ([]string, error)
	remove func(*client.Client, context.Context, string) error
}

// deleteCommandFor makes a command that deletes either what its arguments name or what its flags select.
func deleteCommandFor(a *app, kind deletable, short string) (*cobra.Command, *selector) {
	var sel *selector
	var yes bool
	argument := strings.ToUpper(kind.singular)
	cmd := a.remote("delete ["+argument+"...]", short, func(ctx context.Context, refs []string) error {
		remove := func(ctx context.Context, ref string) error { return kind.remove(a.api, ctx, ref) }
		if len(refs) > 0 {
			return withListHint(a.deleteEach(ctx, refs, remove), kind.lister)
		}
		// The deletes go by ID, so that nothing that is created after the count is among them.
		ids, err := kind.find(ctx, sel)
		if err == nil {
			err = a.confirmDelete(kind, len(ids), yes)
		}
		if err != nil {
			return err
		}
		return a.deleteSelected(ctx, kind, ids, remove)
	})
	cmd.Args = cobra.MatchAll(cmd.Args, func(_ *cobra.Command, refs []string) error {
		switch {
		case len(refs) == 0 && !sel.narrows():
			return fmt.Errorf("%s is missing; name the %s, or select them with a flag such as --metadata or --older-than", argument, kind.plural)
		case len(refs) > 0 && (sel.narrows() || len(sel.states) > 0):
			return fmt.Errorf("name the %s or select them with flags, but not both", kind.plural)
		}
		return sel.metadata.refuseEmptyValues()
	})
	cmd.Aliases = []string{"rm"}
	sel = newSelector(cmd.Flags(), kind.plural)
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "delete what the flags select without asking")
	return cmd, sel
}

func (kind deletable) count(n int) string {
	if n == 1 {
		return "1 " + kind.singular
	}
	return fmt.Sprintf("%d %s", n, kind.plural)
}

// confirmDelete shows the count, and returns nil if the user agrees or already has.
func (a *app) confirmDelete(kind deletable, n int, yes bool) error {
	switch {
	case n == 0:
		a.say("No %s matches.", kind.singular)
		return nil
	case yes:
		a.say("Deleting %s.", kind.count(n))
		return nil
	case terminal(a.stdin) == nil:
		return fmt.Errorf("this would delete %s; give --yes, since there is no terminal on which to ask", kind.count(n))
	}
	answer, err := a.ask(fmt.Sprintf("Delete %s for good? [y/N] ", kind.count(n)), false)
	if answer = strings.ToLower(strings.TrimSpace(answer)); err == nil && answer != "y" && answer != "yes" {
		return errors.New("nothing was deleted")
	}
	return err
}

// deleteEach goes on past a failure, and prints what it did delete.
func (a *app) deleteEach(ctx context.Context, refs []string, remove func(context.Context, string) error) error {
	deleted := []string{}
	var errs []error
	for _, ref := range refs {
		if err := remove(ctx, ref); err != nil {
			errs = append(errs, fmt.Errorf("delete %s: %w", ref, err))
		} else {
			deleted = append(deleted, ref)
		}
	}
	return errors.Join(append(errs, a.result(deleted, deleted...))...)
}

// deleteSelected is deleteEach for what a selector has found. That can be much, and some of it may have gone
// since, which is no failure.
func (a *app) deleteSelected(ctx context.Context, kind deletable, ids []string, remove func(context.Context, string) error) error {
	a.showProgress("Deleting", nil)
	results := make([]error, len(ids))
	var g errgroup.Group
	g.SetLimit(parallelDeletes)
	for i, id := range ids {
		g.Go(func() error {
			results[i] = remove(ctx, id)
			return nil
		})
	}
	_ = g.Wait() // no goroutine returns an error
	deleted, gone := []string{}, 0
	var errs []error
	for i, err := range results {
		switch {
		case err == nil:
			deleted = append(deleted, ids[i])
		case errors.Is(err, client.ErrNotFound):
			gone++
		default:
			errs = append(errs, fmt.Errorf("delete %s: %w", ids[i], err))
		}
	}
	if gone > 0 {
		a.say("%s had already gone.", kind.count(gone))
	}
	if len(errs) > 0 {
		errs = append(errs, fmt.Errorf("%d of %s may be left", len(errs), kind.count(len(ids))))
	}
	return errors.Join(append(errs, a.result(deleted, deleted...))...)
}
