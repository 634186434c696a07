package cli

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

var snapshotColumns = []column[client.Snapshot]{
	{"ID", func(s client.Snapshot) any { return s.ID }},
	{"Name", func(s client.Snapshot) any { return s.Name }},
	{"Sandbox", func(s client.Snapshot) any { return s.SandboxID }},
	{"Parent", func(s client.Snapshot) any { return s.ParentID }},
	{"Memory", func(s client.Snapshot) any { return !s.DiskOnly }},
	{"Policy", func(s client.Snapshot) any { return s.PolicyID }},
	{"Created", func(s client.Snapshot) any { return s.CreatedAt }},
	{"Expires", func(s client.Snapshot) any { return s.ExpiresAt }},
	{"Metadata", func(s client.Snapshot) any { return metadataCell(s.Metadata) }},
}

func snapshotCommand(a *app) *cobra.Command {
	var req client.CreateSnapshotRequest
	create := a.remote("create SANDBOX", "Capture a running sandbox, and print the snapshot's ID", func(ctx context.Context, args []string) error {
		snapshot, err := a.api.CreateSnapshot(ctx, args[0], req)
		if err != nil {
			return withListHint(err, "ls")
		}
		return a.result(snapshot, snapshot.ID)
	})
	create.Flags().StringVar(&req.Name, "name", "", "a `name` that start and rollback accept")
	create.Flags().BoolVar(&req.DiskOnly, "disk-only", false, "keep no memory, so that sandboxes boot from the snapshot")

	var sel *selector
	var tree bool
	list := a.remote("list", "List snapshots", func(ctx context.Context, _ []string) error {
		snapshots, err := a.selectedSnapshots(ctx, sel)
		switch {
		case err != nil:
			return err
		case tree:
			return a.printTree(snapshots)
		}
		return printTable(a, snapshots, withTeamColumn(sel, snapshotColumns, func(s client.Snapshot) any { return s.Team }))
	})
	list.Aliases = []string{"ls"}
	list.Flags().BoolVar(&tree, "tree", false, "show each snapshot below its parent")
	sel = newSelector(list.Flags(), "snapshots").withTeams(list.Flags())

	ancestry := a.remote("ancestry SNAPSHOT", "List a snapshot and its ancestors, nearest first", func(ctx context.Context, args []string) error {
		snapshots, err := a.api.Ancestry(ctx, args[0])
		if err != nil {
			return withListHint(err, "snapshot list")
		}
		return printTable(a, snapshots, snapshotColumns)
	})

	remove, _ := deleteCommandFor(a, deletable{
		singular: "snapshot", plural: "snapshots", lister: "snapshot list", remove: (*client.Client).DeleteSnapshot,
		find: func(ctx context.Context, sel *selector) (ids []string, _ error) {
			snapshots, err := a.selectedSnapshots(ctx, sel)
			for _, s := range snapshots {
				ids = append(ids, s.ID)
			}
			return ids, err
		},
	}, "Delete snapshots, by name or by selector; what descends from them is unharmed")

	return group("snapshot", "Take, list and delete snapshots",
		create, list, getCommand(a, "snapshot", snapshotColumns, (*client.Client).Snapshot), ancestry, remove)
}

func (a *app) selectedSnapshots(ctx context.Context, sel *selector) ([]client.Snapshot, error) {
	return allPages(func(token string) (client.Page[client.Snapshot], error) {
		return a.api.Snapshots(ctx, sel.snapshotFilter(token))
	})
}

// printTree shows snapshots, given newest first, below their parents and oldest first. One whose
// parent is deleted or not listed is a root. An only child stays in its parent's column, so that a
// chain of a thousand checkpoints is no wider than one.
func (a *app) printTree(snapshots []client.Snapshot) error {
	listed, children := map[string]bool{}, map[string][]client.Snapshot{}
	for _, s := range snapshots {
		listed[s.ID] = true
	}
	for _, s := range slices.Backward(snapshots) {
		if !listed[s.ParentID] {
			s.ParentID = ""
		}
		children[s.ParentID] = append(children[s.ParentID], s)
	}
	rows := [][]any{{"ID", "NAME", "SANDBOX", "CREATED"}}
	var walk func(s client.Snapshot, first, rest string)
	walk = func(s client.Snapshot, first, rest string) {
		rows = append(rows, []any{first + s.ID, s.Name, s.SandboxID, s.CreatedAt})
		for i, child := range children[s.ID] {
			switch n := len(children[s.ID]); {
			case n == 1:
				walk(child, rest+"↓ ", rest)
			case i < n-1:
				walk(child, rest+"├─ ", rest+"│  ")
			default:
				walk(child, rest+"└─ ", rest+"   ")
			}
		}
	}
	for _, root := range children[""] {
		walk(root, "", "")
	}
	return a.result(append([]client.Snapshot{}, snapshots...), align(rows))
}
