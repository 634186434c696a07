package storage

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

var buildWithCrashPoints = sync.OnceValues(func() ([]byte, error) {
	cmd := exec.Command("go", "build", "-tags", "crashpoints", "-buildvcs=false", "-ldflags=-s -w", "-o", filepath.Join(testnet.Dir(), "server"), "./testdata/server")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	return cmd.CombinedOutput()
})

func withCrashPoints(h *host) {
	if out, err := buildWithCrashPoints(); err != nil {
		h.t.Fatalf("build the server: %v\n%s", err, out)
	}
	h.program = filepath.Join(testnet.Dir(), "server")
}

func (h *host) arm(point string) {
	ensure.NoError(h.t, os.WriteFile(filepath.Join(h.points, "volumes-"+point), nil, 0o600))
}

// restartAfterCrash waits for an armed point to kill the server, and starts another.
func (h *host) restartAfterCrash() {
	h.t.Helper()
	ensure.Eventually(h.t, "the server dies", h.hasExited)
	if signal := h.cmd.ProcessState.Sys().(syscall.WaitStatus).Signal(); signal != syscall.SIGKILL {
		h.t.Fatalf("the server ended with %v", h.cmd.ProcessState)
	}
	h.start()
}

func (h *host) holds(c *snapshot) bool {
	return slices.ContainsFunc(h.status().Captures, func(s hostrpc.CaptureStatus) bool { return s.ID == c.id })
}

func TestKillDuringCommitOrUploadLosesNothingPromised(t *testing.T) {
	t.Parallel()
	for point, survives := range map[string]bool{
		"commit-start": false, "commit-layers": false, "commit-partial": false, "commit-done": true,
		"upload-partial": true, "upload-pack": true, "upload-index": true, "upload-layers": true, "upload-manifest": true,
	} {
		t.Run(point, func(t *testing.T) {
			t.Parallel()
			h := startHost(t, withCrashPoints)
			v := h.restore(h.template())
			restore := h.hideStore()
			v.work()
			earlier := v.capture()
			v.work()
			c := v.seal()
			h.arm(point)
			if err := v.commit(c); (err == nil) != strings.HasPrefix(point, "upload") {
				t.Fatalf("Commit gave %v", err)
			}
			restore()
			h.restartAfterCrash()

			if _, err := os.Stat(v.path("disk0")); !os.IsNotExist(err) {
				t.Errorf("the old slot is still there: %v", err)
			}
			promised := []*snapshot{earlier}
			if h.holds(c) != survives {
				t.Fatalf("the server holds %v", h.status().Captures)
			} else if survives {
				promised = append(promised, c)
			}
			other := startHost(t, sharing(h))
			for _, c := range promised {
				h.wantCapture(c)
				other.wantCapture(h.waitDurable(c))
			}
			h.verify(promised...)
			h.wantEmpty()
		})
	}
}

func TestKillDuringForgetOrSweepLosesNothingInUse(t *testing.T) {
	t.Parallel()
	for _, point := range []string{"forget", "sweep-marked", "sweep-manifests", "sweep-indexes", "sweep-packs"} {
		t.Run(point, func(t *testing.T) {
			t.Parallel()
			h := startHost(t, withCrashPoints)
			template := h.template()
			garbage, kept := h.waitDurable(h.restore(template).pause()), h.waitDurable(h.restore(template).pause())
			h.arm(point)
			_, err := try(h, hostrpc.Forget, hostrpc.CaptureList{Captures: []string{garbage.id, kept.id}})
			if err == nil {
				_, err = collect(func() []string { return []string{kept.id} }, h)
			}
			if err == nil {
				t.Fatal("the server outlived the point")
			}
			h.restartAfterCrash()
			if _, err := os.Stat(filepath.Join(h.config.Store, "captures", garbage.id)); err == nil {
				h.verify(garbage) // a manifest is never left without its layers
			}
			h.collect(kept)
			h.verify(kept)
			h.wantCapture(kept)
			fails(h, storageapi.Describe, hostrpc.CaptureRef{Capture: garbage.id}, rpc.Damaged, garbage.id)
			h.wantEmpty()
		})
	}
}

func TestPowerLossLeavesACaptureWholeOrDamaged(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	template := h.template()
	reboot := func() {
		name := filepath.Join(t.TempDir(), "boot_id")
		ensure.NoError(t, os.WriteFile(name, []byte(newID()), 0o600))
		h.env = []string{"STORAGE_BOOT_ID=" + name}
		h.start()
	}
	pauseWithoutUpload := func(end func()) *snapshot {
		v := h.restore(template)
		defer h.hideStore()()
		defer end()
		return v.pause()
	}

	stopped := pauseWithoutUpload(h.stop)
	reboot()
	h.wantCapture(h.waitDurable(stopped))

	synced := pauseWithoutUpload(func() {
		ensure.Eventually(t, "the layers are synced", func() bool { return len(ensure.Value(filepath.Glob(h.local("layers/*.synced")))) == 3 })
		h.kill()
	})
	reboot()
	h.wantCapture(h.waitDurable(synced))

	unsynced := pauseWithoutUpload(h.kill)
	for _, name := range ensure.Value(filepath.Glob(h.local("layers/*.data"))) {
		_ = os.Remove(strings.TrimSuffix(name, ".data") + ".synced") // there only if this machine is very slow
		spoil(t, name)
	}
	torn := &snapshot{id: newID()}
	ensure.NoError(t, os.WriteFile(h.local("captures/"+torn.id+".pending"), nil, 0o600))
	reboot()
	for _, c := range []*snapshot{unsynced, torn} {
		fails(h, storageapi.Attach, storageapi.AttachRequest{Slot: h.addSlot(), Capture: c.id}, rpc.Damaged, c.id)
		fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.id}, rpc.Damaged, c.id)
	}
	h.wantCapture(template)
	h.wantEmpty()
}
