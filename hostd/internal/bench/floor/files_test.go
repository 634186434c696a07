package floor

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestSiblingsShareOnlyTheirMemoryAndNoLaterCopyChangesIt(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != os.Getegid() {
		t.Skip("a slot's files get one number as both owner and group")
	}
	v := newCopiedFiles(t.TempDir(), true)
	path := func(dir, name string) string { return filepath.Join(v.Path(dir), name) }
	for _, capture := range []string{"old", "new"} {
		ensure.NoError(t, os.Mkdir(v.Path(capture), 0o700))
		for _, name := range inputs() {
			ensure.NoError(t, os.WriteFile(path(capture, name), []byte(capture), 0o600))
		}
	}
	for _, slot := range []string{"a", "b"} {
		ensure.NoError(t, v.Add(t.Context(), slot, os.Geteuid()))
		ensure.NoError(t, v.Attach(t.Context(), storageapi.AttachRequest{Slot: storageapi.Slot{Name: slot}, Capture: "old"}))
	}
	for _, name := range inputs() {
		shared := os.SameFile(ensure.Value(os.Stat(path("a", name))), ensure.Value(os.Stat(path("b", name))))
		if shared != (name == storageapi.MemoryFile) {
			t.Errorf("%s is shared: %v", name, shared)
		}
	}

	ensure.NoError(t, v.Remove(t.Context(), "a"))
	ensure.NoError(t, v.Remove(t.Context(), "old"))
	ensure.NoError(t, v.clone(path("new", storageapi.MemoryFile), v.Path(storageapi.MemoryFile)))
	if got := string(ensure.Value(os.ReadFile(path("b", storageapi.MemoryFile)))); got != "old" {
		t.Errorf("a running slot's memory became %q", got)
	}
}
