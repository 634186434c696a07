package api

import (
	"cmp"
	"path"
	"strings"
	"unicode/utf8"

	"github.com/warren-vm/warren/controlplane/client"
)

const maxDiffPathBytes = 4096

func (a sandboxAPI) diff(r request, req client.DiffRequest) (reply, error) {
	only := cmp.Or(req.Path, "/")
	if !path.IsAbs(only) || len(only) > maxDiffPathBytes || strings.Contains(only, "\x00") {
		return reply{}, invalidf("path is %.100q, and must be absolute, without a NUL, and at most %d bytes", only, maxDiffPathBytes)
	}
	result, err := r.leader.Sandboxes.Diff(r.Context(), r.team, r.param("id"), req.Snapshot, path.Clean(only))
	diff := client.Diff{Changes: make([]client.FileChange, len(result.Changes)), Truncated: result.Truncated}
	for i, c := range result.Changes {
		diff.Changes[i] = client.FileChange{Path: strings.ToValidUTF8(string(c.Path), "\uFFFD"), Change: client.ChangeKind(c.Change), Type: c.Type, Size: c.Size}
		if !utf8.Valid(c.Path) {
			diff.Changes[i].RawPath = c.Path
		}
	}
	return ok(diff), err
}
