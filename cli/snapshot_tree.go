package cli

import (
	"slices"

	"github.com/warren-vm/warren/controlplane/client"
)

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
