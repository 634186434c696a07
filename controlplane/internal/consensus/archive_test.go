package consensus

import (
	"log/slog"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

func newArchive(t testing.TB) Archive {
	return archive.New(archive.Config{Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler)}, state.NewStore().View())
}
