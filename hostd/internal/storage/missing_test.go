package storage

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestAMissingObjectFailsOnlyWhatNeedsItAndOnlyWhileItIsMissing(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	before := files(h.config.Store)
	c := h.waitDurable(v.capture()) // its drive is still the template's
	v.remove()
	h.forget(c)
	tried := 0
	for name := range files(h.config.Store) {
		if _, old := before[name]; old || filepath.Ext(name) != ".index" && filepath.Base(name) != c.id {
			continue
		}
		tried++
		h.restartCold()
		path, aside := filepath.Join(h.config.Store, name), filepath.Join(t.TempDir(), "aside")
		ensure.NoError(t, os.Rename(path, aside))
		fails(h, storageapi.Attach, storageapi.AttachRequest{Slot: h.addSlot(), Capture: c.id}, rpc.Damaged, c.id)
		if filepath.Ext(name) == ".index" {
			h.attach(c, storageapi.AttachRequest{BlankMemoryBytes: mib}).wantFiles()
		}
		ensure.NoError(t, os.Rename(aside, path))
		h.wantCapture(c)
	}
	if tried != 3 {
		t.Errorf("%d objects were tried, want the manifest and the indexes of the memory and the device state", tried)
	}
}

func TestSweepsKeepWhatALostHostMayHaveUploaded(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	garbage := func(seed uint64) *snapshot {
		defer h.forgetAll()
		return h.waitDurable(h.importDisk(noise(seed, mib)))
	}
	start := time.Now()
	sweep := func(hour int, grace time.Duration, lostAt ...time.Time) hostrpc.SweepResult {
		l := leader{hosts: []*host{h}, roots: only(), now: start.Add(time.Duration(hour) * time.Hour), lost: map[string]time.Time{}}
		for _, at := range lostAt {
			l.lost["lost"] = at
		}
		return ensure.Value(l.pass(grace))
	}
	garbage(1)
	sweep(0, time.Hour)
	uploaded, lostAt := garbage(2), start.Add(time.Minute)
	earlier := sweep(2, time.Hour, lostAt)
	garbage(3)
	later := sweep(100, 0, lostAt)
	if earlier.Bytes/mib != 1 || later.Bytes/mib != 1 || !later.Due.IsZero() {
		t.Errorf("the sweeps of other garbage gave %+v and %+v", earlier, later)
	}
	h.verify(uploaded)
	sweep(101, time.Hour)
	h.wantEmpty()
}
