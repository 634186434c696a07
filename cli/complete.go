package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

// completionTimeout keeps a cluster that does not answer from hanging the shell.
const completionTimeout = 3 * time.Second

// completeArguments teaches a command and those below it to complete by the names in their usage.
func (a *app) completeArguments(cmd *cobra.Command) {
	for _, child := range cmd.Commands() {
		a.completeArguments(child)
	}
	for flag, kind := range map[string]string{"template": "TEMPLATE", "sandbox": "SANDBOX"} {
		// This fails for a command without the flag.
		_ = cmd.RegisterFlagCompletionFunc(flag, func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
			return a.suggest(cmd, kind, typed), cobra.ShellCompDirectiveNoFileComp
		})
	}
	if cmd.ValidArgsFunction != nil || cmd.HasSubCommands() {
		return
	}
	names := strings.Fields(cmd.Use)[1:]
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= len(names) && !strings.Contains(cmd.Use, "...") {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		switch kind := strings.Trim(names[min(len(args), len(names)-1)], "[]."); kind {
		case "CONTEXT", "FILE":
			return nil, cobra.ShellCompDirectiveDefault
		case "SOURCE", "TARGET":
			var ids []string
			if typed != "" && !strings.ContainsAny(typed, "./:") {
				ids = a.suggest(cmd, "SANDBOX", typed)
			}
			if len(ids) == 0 {
				return nil, cobra.ShellCompDirectiveDefault
			}
			for i := range ids {
				ids[i] = strings.Replace(ids[i], "\t", ":\t", 1)
			}
			return ids, cobra.ShellCompDirectiveNoSpace
		default:
			return slices.DeleteFunc(a.suggest(cmd, kind, typed), func(s string) bool {
				word, _, _ := strings.Cut(s, "\t")
				return slices.Contains(args, word)
			}), cobra.ShellCompDirectiveNoFileComp
		}
	}
}

// suggest returns "word\tdescription" for what begins with typed. Of sandboxes and snapshots it knows
// the newest page. A failure suggests nothing, since the shell has no place for a message.
func (a *app) suggest(cmd *cobra.Command, kind, typed string) (found []string) {
	if a.connect() != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	add := func(word, description string) {
		if strings.HasPrefix(word, typed) {
			found = append(found, escape(word)+"\t"+escape(description))
		}
	}
	switch kind {
	case "SANDBOX":
		states := map[string][]client.SandboxState{
			"resume": {client.SandboxPaused},
			"pause":  {client.SandboxRunning},
			"logs":   {client.SandboxRunning, client.SandboxPaused, client.SandboxEnded},
		}
		page, _ := a.api.Sandboxes(ctx, client.SandboxFilter{States: states[cmd.Name()]})
		for _, sb := range page.Items {
			add(sb.ID, cmp.Or(sb.TemplateName, sb.TemplateID)+", "+string(sb.State))
		}
	case "TEMPLATE":
		templates, _ := a.api.Templates(ctx)
		for _, t := range templates {
			add(t.Spec.Name, "template")
		}
		if cmd.Name() != "start" {
			break
		}
		fallthrough
	case "SNAPSHOT":
		page, _ := a.api.Snapshots(ctx, client.SnapshotFilter{})
		for _, s := range page.Items {
			add(cmp.Or(s.Name, s.ID), "snapshot of "+s.SandboxID)
		}
	case "POOL":
		pools, _ := a.api.Pools(ctx)
		for _, p := range pools {
			add(p.Spec.Name, "pool")
		}
	case "POLICY":
		policies, _ := a.api.SnapshotPolicies(ctx)
		for _, p := range policies {
			add(p.Spec.Name, "policy")
		}
	case "HOST":
		if cmd.Parent().Name() == "host" { // and not a registry's
			hosts, _ := a.api.Hosts(ctx)
			for _, h := range hosts {
				add(h.ID, h.Hostname)
			}
		}
	}
	return found
}

func completeContexts(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	c, _ := loadConfig()
	return c.names(), cobra.ShellCompDirectiveNoFileComp
}
