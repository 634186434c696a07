package volume

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// The archives in testdata hold one volume: as the first release left it on its home, and as version 2
// has it in the store. They are never edited.
const (
	fixtureLog, fixtureOrphan, fixtureLastNode = 6, 7, 8
	fixtureLastAppend                          = 11
)

func unpack(t *testing.T, archive, dir string) {
	t.Helper()
	if out, err := exec.Command("tar", "-C", dir, "-xzf", filepath.Join("testdata", archive)).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}

func (h *host) wantFixture() {
	h.t.Helper()
	for path, want := range map[string]string{
		"/dir/note": "uploaded", "/soft": "uploaded", "/empty": "", "/log": "once", "/hard": "once",
		"/large": strings.Repeat("0123456789", 600000), "/sparse": strings.Repeat("\x00", 3<<20) + "far",
	} {
		h.wantFile(path, want)
	}
	h.wantBytes(fixtureOrphan, "still open")
	note, sparse := decode[entry](h.content("", "GET path", "/dir/note", "", "")), decode[entry](h.content("", "GET path", "/sparse", "", ""))
	if note.UID != 7 || note.GID != 8 || note.Mode != 0o600 || sparse.Mtime.Year() != 2001 {
		h.t.Errorf("got %+v and %+v", note, sparse)
	}
	h.audit()
}

func TestAVolumeOfVersion1IsServedWhileItIsUploaded(t *testing.T) {
	h := openHost(t, &memoryStore{}, "a")
	unpack(t, "version1.tar.gz", h.cfg.Dir)
	other := openHost(t, h.store.memoryStore, "b")
	ensure.Error(t, other.put(false, 64<<20), rpc.Damaged, "neither in the store nor on host")

	stored := func() bool {
		return ensure.Value(hostrpc.PutVolume.Call(t.Context(), h.rpc, hostrpc.PutVolumeRequest{VolumeRef: volumeRef, MaxBytes: 64 << 20})).Stored
	}
	if stored() {
		t.Error("the volume counts as stored before its files are")
	}
	again := appending(fixtureLog, "once")
	again.ID, h.lastID = fixtureLastAppend, fixtureLastAppend
	h.want(0, again)
	if n := h.want(0, making(fileop.Root, "new", syscall.S_IFREG, "")).Attr.Node; n <= fixtureLastNode {
		t.Errorf("a new file has the number %d", n)
	}
	h.wantFixture()
	ensure.Error(t, other.put(false, 64<<20), rpc.Damaged, "neither in the store nor on host")

	h = h.reboot()
	h.wantFixture()
	ensure.NoError(t, h.opened().tidy(t.Context()))
	if _, err := os.Stat(filepath.Join(h.cfg.Dir, volumeID)); err == nil || !stored() {
		t.Error("the upload has not ended")
	}
	h = h.successor()
	h.wantFixture()
	h.wantFile("/new", "")
}

func TestAVolumeOfVersion2Opens(t *testing.T) {
	h, dir := openHost(t, &memoryStore{}, "new"), t.TempDir()
	unpack(t, "version2.tar.gz", dir)
	for _, path := range ensure.Value(filepath.Glob(dir + "/*/*")) {
		h.store.set(strings.TrimPrefix(path, dir+"/"), ensure.Value(os.ReadFile(path)))
	}
	ensure.NoError(t, h.put(false, 64<<20))
	h.wantFixture()
}
