package controlplane_test

import (
	"bytes"
	"compress/gzip"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/simhost"
)

func TestABackupRestoresOntoAnEmptyCluster(t *testing.T) {
	old := startNodes(t, 2)
	sb := old.create("base")
	old.write(sb, "backed up")
	old.pause(sb.ID)
	var file bytes.Buffer
	id := must(old.via(old.followers()[0]).CreateBackup(old.ctx, &file))

	// The old cluster goes on, and only the backup keeps the capture.
	last := old.resume(sb.ID)
	old.write(sb, "later")
	check(t, old.DeleteSandbox(old.ctx, sb.ID))
	old.awaitIdleHost(0)
	old.awaitStored(2)
	for _, m := range old.all {
		old.crash(m)
	}

	n := newNodes(t, old.store)
	first := n.newMember()
	if b := must(controlplane.Restore(first.cfg.DataDir, bytes.NewReader(file.Bytes()))); b.ID != id || b.Captures != 2 {
		t.Errorf("restored %+v, want backup %s", b, id)
	}
	wantError(t, errOf(controlplane.Restore(first.cfg.DataDir, bytes.NewReader(file.Bytes()))), nil, "holds a cluster")
	n.found(first)
	n.key = old.key
	second := n.addNode()
	n.host = n.join(simhost.Config{})
	if resumed := n.via(second).resume(sb.ID); resumed.Epoch>>40 <= last.Epoch>>40+100 {
		t.Errorf("the restored cluster gives epoch %#x, and the old one had reached %#x", resumed.Epoch, last.Epoch)
	}
	n.via(second).wantGuest(sb, "backed up", "backed up")
	stale := must(pki.Load(filepath.Join(old.all[0].cfg.DataDir, "raft")))
	check(t, stale.Require(nil, t.TempDir())) // or it would not speak to a node that has another key
	to := as(stale, first)
	to.HTTP.Transport = withHeader{to.HTTP.Transport, "Warren-Caller", "node"}
	wantError(t, errOf(rpc.Method[rpc.Empty, uint64]("/node/v1/applied").Call(n.ctx, to, rpc.Empty{})), rpc.Denied, "removed")

	must(n.ConfirmRestore(n.ctx))
	check(t, n.DeleteSandbox(n.ctx, sb.ID))
	n.awaitIdleHost(0)
	n.awaitStored(2)
	check(t, n.DeleteBackup(n.ctx, id))
	n.awaitStored(1)
	wantError(t, n.DeleteBackup(n.ctx, id), client.ErrNotFound, id)
}

func TestADamagedBackupRestoresNothing(t *testing.T) {
	t.Parallel()
	pack := func(text []byte) []byte {
		var b bytes.Buffer
		w := gzip.NewWriter(&b)
		must(w.Write(text))
		check(t, w.Close())
		return b.Bytes()
	}
	// The stored file is as the first release wrote it, unpacked. It is never edited.
	text := must(os.ReadFile("testdata/v1-backup.jsonl"))
	whole := pack(text)
	wrongSum := slices.Clone(whole)
	wrongSum[len(whole)-6]++
	for _, bad := range []struct {
		file []byte
		want string
	}{
		{nil, "not a backup"},
		{text, "not a backup"},
		{pack([]byte("{}\n")), "not a backup"},
		{pack(bytes.Replace(text, []byte(`"version":1`), []byte(`"version":2`), 1)), "version 2"},
		{whole[:len(whole)-20], "cannot be read"},
		{wrongSum, "checksum"},
	} {
		dir := t.TempDir()
		wantError(t, errOf(controlplane.Restore(dir, bytes.NewReader(bad.file))), nil, bad.want)
		if left := must(os.ReadDir(dir)); len(left) > 0 {
			t.Errorf("the refusal with %q left %v", bad.want, left)
		}
	}
	if b := must(controlplane.Restore(t.TempDir(), bytes.NewReader(whole))); b.ID != "a1" || b.Captures != 1 {
		t.Errorf("the stored backup restores as %+v", b)
	}
}

type withHeader struct {
	http.RoundTripper
	name, value string
}

func (t withHeader) RoundTrip(r *http.Request) (*http.Response, error) {
	r.Header.Set(t.name, t.value)
	return t.RoundTripper.RoundTrip(r)
}
