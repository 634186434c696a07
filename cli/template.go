package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

func templateCommand(a *app) *cobra.Command {
	type T = client.Template
	columns := []column[T]{
		{"ID", func(t T) any { return t.ID }},
		{"Name", func(t T) any { return t.Spec.Name }},
		{"From", func(t T) any { return t.Spec.FromTemplate + t.Spec.Image }},
		{"CPUs", func(t T) any { return t.Effective.CPUCount }},
		{"Memory", func(t T) any { return fmt.Sprintf("%dMiB", t.Effective.MemoryMB) }},
		{"Disk", func(t T) any { return fmt.Sprintf("%dMiB", t.Effective.DiskMB) }},
		{"Build", func(t T) any { return t.Build.Status }},
		{"Updated", func(t T) any { return t.UpdatedAt }},
	}
	details := slices.Concat(columns, []column[T]{
		{"Variables", func(t T) any { return pairs(t.Effective.Env) }},
		{"Run", func(t T) any { return strings.Join(t.Spec.Run, "; ") }},
		{"Init", func(t T) any { return t.Effective.Init }},
		{"Start command", func(t T) any { return t.Effective.StartCommand }},
		{"Ready command", func(t T) any { return t.Effective.ReadyCommand }},
		{"Rate limits", func(t T) any { return rateLimitsCell(t.Effective.RateLimits) }},
		{"Failure", func(t T) any { return t.Build.Failure }},
	})
	logs := a.remote("logs TEMPLATE", "Print the output of a template's latest build", func(ctx context.Context, args []string) error {
		t, err := a.findTemplate(ctx, args[0])
		if err != nil {
			return withListHint(err, "template list")
		}
		if t.Build.Status == client.BuildNone {
			return fmt.Errorf("template %s has no build", t.Spec.Name)
		}
		build, err := a.api.Build(ctx, t.ID, t.Build.ID)
		if err != nil {
			return err
		}
		if build.Status != client.BuildReady {
			defer a.say("%s", strings.TrimSpace(fmt.Sprintf("Build status: %s\n%s", build.Status, build.Failure)))
		}
		return a.result(build, strings.TrimSuffix(build.Log, "\n"))
	})
	list := listCommand(a, "templates, with a row for each tag", columns, func(api *client.Client, ctx context.Context) (rows []T, _ error) {
		templates, err := api.Templates(ctx)
		if a.output == formatJSON {
			return templates, err
		}
		for _, t := range templates {
			rows = append(rows, withTags(t)...)
		}
		return rows, err
	})
	get := a.remote("get TEMPLATE", "Show one template, by ID or name", func(ctx context.Context, args []string) error {
		find := a.findTemplate
		if a.output == formatJSON {
			find = a.api.Template
		}
		t, err := find(ctx, args[0])
		if err != nil {
			return withListHint(err, "template list")
		}
		return printItem(a, t, details)
	})
	remove := removeCommand(a, "delete TEMPLATE", "Delete a template with all its tags, or one tag given as NAME:TAG",
		(*client.Client).DeleteTemplate, "template list", "name", "%s")
	return group("template", "Inspect and delete templates", list, get, logs, remove)
}

// withTags returns the template and its tags. It leaves out a template that was built only under tags.
func withTags(t client.Template) []client.Template {
	if t.Build.Status == client.BuildNone && len(t.Tags) > 0 {
		return t.Tags
	}
	return append([]client.Template{t}, t.Tags...)
}

// findTemplate returns a template or, if it was built only under tags, the tag whose build is the latest.
func (a *app) findTemplate(ctx context.Context, ref string) (client.Template, error) {
	t, err := a.api.Template(ctx, ref)
	if err != nil || t.Build.Status != client.BuildNone || len(t.Tags) == 0 {
		return t, err
	}
	latest := slices.MaxFunc(t.Tags, func(a, b client.Template) int { return a.Build.StartedAt.Compare(b.Build.StartedAt) })
	a.say("Template %s has no default tag. This is %s, its latest build.", t.Spec.Name, latest.Spec.Name)
	return latest, nil
}
