package e2e

import (
	"bytes"
	"context"
	"crypto/md5"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

//go:embed testdata/keeper.py
var keeperSource string

const (
	keeperPort                         = 8081
	keeperPiece, keeperPieces, keptMax = 1 << 16, 32, 16
)

// keeperSpec declares a template whose start command is testdata/keeper.py.
func keeperSpec(name string, memoryMiB int) client.TemplateSpec {
	return client.TemplateSpec{
		Name: name, CPUCount: 1, MemoryMB: memoryMiB,
		Run:          []string{"cat > ~/keeper.py <<'END'\n" + keeperSource + "END"},
		StartCommand: fmt.Sprint("sudo python3 -S ~/keeper.py ", keeperPort),
		ReadyCommand: fmt.Sprintf("curl -fs localhost:%d/digest", keeperPort),
	}
}

// keeperTemplate builds the template "keeper" on first use, and leaves it for later tests.
func keeperTemplate(t *testing.T, d *harness.Dev) client.Template {
	t.Helper()
	return lastingTemplate(t, d, keeperSpec("keeper", 256))
}

// kept is what a keeper should hold, worked out without it.
type kept struct {
	memory  []byte
	files   map[string][]byte
	changes int
}

func (k kept) clone() kept { return kept{bytes.Clone(k.memory), maps.Clone(k.files), k.changes} }

func (k kept) digest() string {
	files := md5.New()
	for _, name := range slices.Sorted(maps.Keys(k.files)) {
		files.Write(append([]byte(name), k.files[name]...))
	}
	return fmt.Sprintf("%x %x", md5.Sum(k.memory), files.Sum(nil))
}

// keeper is a sandbox that runs the keeper, with the model of its state.
type keeper struct {
	*harness.Sandbox
	kept
	dev *harness.Dev
}

func newKeeper(t *testing.T, d *harness.Dev, req client.CreateSandboxRequest) *keeper {
	t.Helper()
	if req.Template == "" {
		req.Template = keeperTemplate(t, d).ID
	}
	return &keeper{d.Create(t, req), kept{memory: make([]byte, keeperPiece*keeperPieces), files: map[string][]byte{}}, d}
}

// twin wraps a sandbox that should hold the given state.
func (k *keeper) twin(sb *harness.Sandbox, state kept) *keeper {
	return &keeper{sb, state.clone(), k.dev}
}

// change makes the next change, and checks the result.
func (k *keeper) change(t *testing.T) {
	t.Helper()
	k.changes++
	n, piece := k.changes, make([]byte, keeperPiece)
	if n%7 != 0 {
		sum := md5.Sum(fmt.Append(nil, n))
		piece = bytes.Repeat(sum[:], keeperPiece/len(sum))
	}
	copy(k.memory[n*11%keeperPieces*keeperPiece:], piece)
	k.files[fmt.Sprintf("%02d", n%keptMax)] = piece
	if n%3 == 0 {
		delete(k.files, fmt.Sprintf("%02d", (n+5)%keptMax))
	}
	k.expect(t, fmt.Sprint("/change/", n))
}

// check compares the guest's memory and its disk with the model.
func (k *keeper) check(t *testing.T) {
	t.Helper()
	k.expect(t, "/reread")
}

func (k *keeper) expect(t *testing.T, path string) {
	t.Helper()
	if status, got := k.Get(t, keeperPort, path); status != http.StatusOK || got != k.digest() {
		t.Fatalf("%s in %s after %d changes: got %d %s, want %s", path, k.ID, k.changes, status, got, k.digest())
	}
}

func (k *keeper) pause(t *testing.T, req client.PauseRequest) {
	t.Helper()
	_, err := k.dev.Client.Pause(harness.Context(t), k.ID, req)
	must(t, err)
}

func (k *keeper) resume(t *testing.T) {
	t.Helper()
	_, err := k.dev.Client.Resume(harness.Context(t), k.ID, client.ResumeRequest{TimeoutSeconds: 3600})
	must(t, err)
}

func (k *keeper) record(t *testing.T) client.Sandbox {
	t.Helper()
	now, err := k.dev.Client.Sandbox(harness.Context(t), k.ID)
	must(t, err)
	return now
}

func (k *keeper) awaitState(t *testing.T, want client.SandboxState) (now client.Sandbox) {
	t.Helper()
	harness.Eventually(t, func() (err error) {
		if now, err = k.dev.Client.Sandbox(harness.Context(t), k.ID); err == nil && now.State != want {
			return fmt.Errorf("%s is %s, not %s: %+v", k.ID, now.State, want, now.End)
		}
		return err
	})
	return now
}

func (k *keeper) snapshot(t *testing.T, req client.CreateSnapshotRequest) client.Snapshot {
	t.Helper()
	s, err := k.dev.Client.CreateSnapshot(harness.Context(t), k.ID, req)
	must(t, err)
	t.Cleanup(func() {
		if err := k.dev.Client.DeleteSnapshot(harness.Context(t), s.ID); !errors.Is(err, client.ErrNotFound) {
			must(t, err)
		}
	})
	return s
}

func (k *keeper) fork(t *testing.T, count int) []*keeper {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), harness.Scale(2*time.Minute+time.Duration(count)*5*time.Second))
	defer cancel()
	results, err := k.dev.Client.Fork(ctx, k.ID, client.ForkRequest{Count: count, TimeoutSeconds: 3600})
	must(t, err)
	wantEqual(t, "children", len(results), count)
	var children []*keeper
	for _, r := range results {
		if r.Error != nil {
			t.Fatal(r.Error)
		}
		children = append(children, k.twin(k.dev.Attach(t, *r.Sandbox), k.kept))
	}
	return children
}

// collect runs a collection, which has to wait for a host that has just restarted.
func collect(t *testing.T, d *harness.Dev) {
	t.Helper()
	harness.Eventually(t, func() error {
		_, err := d.Client.Collect(harness.Context(t))
		return err
	})
}

func verifyStore(t *testing.T, d *harness.Dev) {
	t.Helper()
	var result client.VerifyResult
	harness.Eventually(t, func() (err error) {
		result, err = d.Client.Verify(harness.Context(t))
		return err
	})
	if len(result.Problems) > 0 || result.Captures == 0 {
		t.Fatalf("verify: %+v", result)
	}
}
