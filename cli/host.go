package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
)

const (
	drainPoll = 250 * time.Millisecond
	// drainOutageLimit is how long followDrain keeps asking an API that fails, as it does during an election.
	drainOutageLimit = time.Minute
)

func hostCommand(a *app) *cobra.Command {
	type T = client.Host
	columns := []column[T]{
		{"ID", func(h T) any { return h.ID }},
		{"Hostname", func(h T) any { return h.Hostname }},
		{"VMM", func(h T) any { return h.Class.VMM + "/" + h.Class.Version + "/" + h.Class.Accelerator }},
		{"CPUs", func(h T) any { return h.CPUCount }},
		{"Free-memory", func(h T) any { return fmt.Sprintf("%d/%dMiB", h.MemoryAvailableMB, h.MemoryMB) }},
		{"Free-disk", func(h T) any { return fmt.Sprintf("%d/%dMiB", h.DiskAvailableMB, h.DiskMB) }},
		{"Sandboxes", func(h T) any { return fmt.Sprintf("%d/%d", h.Sandboxes, h.MaxSandboxes) }},
		{"Ready", func(h T) any { return h.Ready }},
		{"State", func(h T) any { return hostState(h) }},
		{"Labels", func(h T) any { return pairs(h.Labels) }},
		{"Fault", func(h T) any { return h.Fault }},
	}
	details := slices.Concat(columns, []column[T]{
		{"Address", func(h T) any { return h.Address }},
		{"CPU", func(h T) any { return h.Class.CPU }},
		{"Last seen", func(h T) any { return h.LastSeenAt }},
		{"Drain", func(h T) any { return drainProgress(h.Drain) }},
	})
	change := func(use, short string, call func(*client.Client, context.Context, string) (T, error)) *cobra.Command {
		return a.remote(use, short, func(ctx context.Context, args []string) error {
			return a.printHostChange(call(a.api, ctx, args[0]))
		})
	}
	remove := removeCommand(a, "remove HOST", "Take a drained or lost host out of the cluster for good",
		(*client.Client).RemoveHost, "host list", "removed", "%s is removed")
	return group("host", "Inspect, cordon, drain and remove hosts",
		listCommand(a, "hosts", columns, (*client.Client).Hosts),
		getCommand(a, "host", details, (*client.Client).Host),
		change("cordon HOST", "Keep new sandboxes off a host", (*client.Client).CordonHost),
		change("uncordon HOST", "Put a cordoned or drained host back into service", (*client.Client).UncordonHost),
		drainCommand(a), remove)
}

func hostState(h client.Host) string {
	switch {
	case h.Lost:
		return "lost"
	case h.Drain != nil && h.Drain.Done:
		return "drained"
	case h.Drain != nil:
		return "draining"
	case h.Cordoned:
		return "cordoned"
	case len(h.ShortOf) > 0:
		return "short of " + strings.Join(h.ShortOf, " and ")
	}
	return "active"
}

func (a *app) printHostChange(h client.Host, err error) error {
	if err != nil {
		return withListHint(err, "host list")
	}
	return a.result(h, h.ID+" is "+hostState(h))
}

func drainProgress(d *client.Drain) string {
	if d == nil || d.Done {
		return ""
	}
	line := fmt.Sprintf("%d to move, %d to upload", d.Sandboxes, d.Uploads)
	if d.Building {
		line += ", a build to finish"
	}
	if d.Blocked != "" {
		line += "; blocked: " + d.Blocked
	}
	return line
}

func drainCommand(a *app) *cobra.Command {
	var detach bool
	cmd := a.remote("drain HOST", "Cordon a host and move its running sandboxes to others", func(ctx context.Context, args []string) error {
		h, err := a.api.DrainHost(ctx, args[0])
		if err == nil && !detach {
			h, err = a.followDrain(ctx, h)
		}
		return a.printHostChange(h, err)
	})
	cmd.Long = cmd.Short + `.

Sandboxes keep their IDs, tokens, memory and files. One that has nowhere to go runs on where it is.
The drain goes on if this command is interrupted, until the host is cordoned or uncordoned.`
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "return at once instead of showing the progress")
	return cmd
}

func (a *app) followDrain(ctx context.Context, h client.Host) (client.Host, error) {
	for shown, read := "", time.Now(); ; {
		if h.Drain == nil {
			return h, fmt.Errorf("the drain was called off: %s is %s", h.ID, hostState(h))
		} else if h.Drain.Done {
			return h, nil
		}
		if line := drainProgress(h.Drain); line != shown {
			shown = line
			a.say("%s", line)
		}
		if !await.Sleep(ctx, drainPoll) {
			return h, ctx.Err()
		}
		if next, err := a.api.Host(ctx, h.ID); err == nil {
			h, read = next, time.Now()
		} else if errors.Is(err, client.ErrNotFound) || time.Since(read) > drainOutageLimit {
			return h, err
		}
	}
}
