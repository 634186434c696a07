package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

// filled is what a cluster of the first release was given.
type filled struct {
	*harness.Dev
	registry *dockerRegistry

	team         client.Team
	key, revoked client.Key
	joinToken    string
	template     client.Template
	policy       client.SnapshotPolicy
	pool         client.Pool
	volume       volume
	// files are the volume's, by path.
	files map[string]string

	// paused mounts the volume. It has changed since its snapshot, when it held atSnapshot.
	paused     *keeper
	snapshot   client.Snapshot
	atSnapshot kept

	image      string
	imageLayer it.Layer
	// linked is of an overlaybd image, and still runs when the release is stopped.
	linked *harness.Sandbox

	backupID, backupFile string
	// deleted was paused before the backup and deleted after it.
	deleted *keeper
}

func TestAClusterThatTheFirstReleaseFilledOpensWhole(t *testing.T) {
	testsize.OnlyFull(t, "it builds the first release, and boots four machines")
	released := harness.ReleaseBin(t, harness.FirstRelease)
	f := &filled{registry: startDockerRegistry(t, true)}
	f.Dev = harness.Start(t, harness.Options{Bin: released})
	f.fillRecords(t)
	f.fillSandboxes(t)
	// What came before is then in a snapshot of Raft's, and what follows in its log.
	must(t, f.Client.Compact(harness.Context(t)))
	f.fillImages(t)
	f.backUp(t)

	f.Stop(t)
	f.Options.Bin, f.Options.Args = "", []string{"--image-memory-mb=640"}
	f.Resume(t)
	verifyStore(t, f.Dev)
	for round := range 2 {
		t.Logf("after the upgrade and %d collections", round)
		f.checkRecords(t)
		f.checkVolume(t)
		f.checkSandboxes(t)
		f.checkImages(t)
		collect(t, f.Dev)
		verifyStore(t, f.Dev)
	}
	wantNoEntrypoint(t, f.Dev, client.CreateSandboxRequest{Template: "base", Entrypoint: true}, "an earlier release")
	f.checkBackup(t)
}

func (f *filled) fillRecords(t *testing.T) {
	ctx := harness.Context(t)
	// Today's client would also send the quotas that came later.
	if status, body := callAPI(t, f.Dev, http.MethodPost, "/warren/v1/teams", `{"name":"acme","quota":{"sandboxes":7,"memory_mb":4096}}`); status != http.StatusCreated {
		t.Fatalf("create a team: %d %s", status, body)
	}
	f.team = ensure.Value(f.Client.Team(ctx, "acme"))
	f.key = ensure.Value(f.Client.CreateKey(ctx, client.CreateKeyRequest{Team: "acme", Name: "kept", Role: client.RoleOperator}))
	f.revoked = ensure.Value(f.Client.CreateKey(ctx, client.CreateKeyRequest{Team: "acme", Role: client.RoleAdmin}))
	must(t, f.Client.RevokeKey(ctx, f.revoked.ID))
	f.joinToken = strings.TrimSpace(textOf(t, f.DataDir, "server", "join.token"))
	ensure.Value(f.Client.PutRegistry(ctx, f.registry.host, registryAccount))

	f.volume = newVolume(t, f.Client, f.Endpoint, "data")
	f.files = map[string]string{"/small": "uploaded", "/deep/down/large": strings.Repeat("0123456789abcde\n", 200_000)}
	for path, content := range f.files {
		f.volume.file(t, http.MethodPut, path, content)
	}

	f.policy = ensure.Value(f.Client.CreateSnapshotPolicy(ctx, client.SnapshotPolicySpec{Name: "hourly", Interval: "1h", KeepLast: 3}))
	f.template = keeperTemplate(t, f.Dev)
	f.pool = f.Pool(t, client.PoolSpec{Name: "keepers", TemplateID: f.template.ID, Warm: 1, SnapshotPolicyID: f.policy.ID, DenyOut: []string{"203.0.113.0/24"}})
}

func (f *filled) fillSandboxes(t *testing.T) {
	f.paused = newKeeper(t, f.Dev, client.CreateSandboxRequest{
		Env: map[string]string{"GIVEN": "at creation"}, Metadata: map[string]string{"job": "old"}, Mounts: []client.Mount{{Volume: "data", Path: "/data"}},
	})
	f.paused.Sudo(t, "cd /data; echo -n written > guest; chown 12:34 guest; chmod 640 guest; ln -s guest link; mkdir empty; sync")
	f.files["/guest"] = "written"
	for range 3 {
		f.paused.change(t)
	}
	f.snapshot, f.atSnapshot = f.paused.snapshot(t, client.CreateSnapshotRequest{Name: "early"}), f.paused.clone()
	f.paused.change(t)
	f.paused.pause(t, client.PauseRequest{})

	f.deleted = newKeeper(t, f.Dev, client.CreateSandboxRequest{})
	f.deleted.change(t)
	f.deleted.pause(t, client.PauseRequest{})
}

func (f *filled) fillImages(t *testing.T) {
	f.imageLayer = it.Gzip(it.Tar(it.File("greeting", 0o644, "converted")))
	converted := it.Image{Layers: []it.Layer{it.Plain(busyboxLayer(t)), f.imageLayer}}.Manifest()
	f.image = f.registry.push(t, f.Dev, "converted:1", converted)
	linked := f.registry.push(t, f.Dev, "linked:1", overlaybdImage(t, 4<<20).Manifest())
	made := createAtOnce(t, f.Dev, []string{f.image, linked}, nil)
	made[0].Delete(t)
	f.linked = made[1]
	f.linked.Sh(t, "echo -n kept > /written")
}

func (f *filled) backUp(t *testing.T) {
	var file bytes.Buffer
	f.backupID, f.backupFile = ensure.Value(f.Client.CreateBackup(harness.Context(t), &file)), filepath.Join(t.TempDir(), "backup")
	must(t, os.WriteFile(f.backupFile, file.Bytes(), 0o600))
	f.deleted.Delete(t)
}

func wantSame[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func (f *filled) checkRecords(t *testing.T) {
	ctx := harness.Context(t)
	wantSame(t, "the team", ensure.Value(f.Client.Team(ctx, "acme")).Spec, f.team.Spec)
	whoIs := func(k client.Key) (client.Key, error) {
		return ensure.Value(client.New(client.Config{Endpoint: f.Endpoint, APIKey: k.Secret})).WhoAmI(ctx)
	}
	key := ensure.Value(whoIs(f.key))
	key.Secret = f.key.Secret
	wantSame(t, "the key", key, f.key)
	if _, err := whoIs(f.revoked); !errors.Is(err, client.ErrUnauthorized) {
		t.Errorf("the revoked key: got %v", err)
	}
	// Only the first release makes tokens without a time of creation.
	isOld := func(j client.JoinToken) bool { return j.ID == pki.TokenID(f.joinToken) && j.CreatedAt.IsZero() }
	if tokens := ensure.Value(f.Client.JoinTokens(ctx)); !slices.ContainsFunc(tokens, isOld) {
		t.Errorf("the old join.token is not among the valid tokens, %+v", tokens)
	}
	if logins := ensure.Value(f.Client.Registries(ctx)); len(logins) != 1 || logins[0].Host != f.registry.host || logins[0].Username != registryAccount.Username {
		t.Errorf("the registry logins are %+v", logins)
	}
	if backups := ensure.Value(f.Client.Backups(ctx)); len(backups) != 1 || backups[0].ID != f.backupID {
		t.Errorf("the backups are %+v", backups)
	}
	template := ensure.Value(f.Client.Template(ctx, f.template.Spec.Name))
	wantSame(t, "the template", template.Spec, f.template.Spec)
	wantEqual(t, "the template's build", template.Build.ID, f.template.Build.ID)
	wantSame(t, "the policy", ensure.Value(f.Client.SnapshotPolicy(ctx, "hourly")).Spec, f.policy.Spec)
	wantSame(t, "the pool", ensure.Value(f.Client.Pool(ctx, "keepers")).Spec, f.pool.Spec)
	harness.Eventually(t, func() error {
		pool, err := f.Client.Pool(harness.Context(t), f.pool.ID)
		if err == nil && pool.Status.Ready != 1 {
			return fmt.Errorf("the pool has %+v", pool.Status)
		}
		return err
	})
}

func (f *filled) checkVolume(t *testing.T) {
	for path, content := range f.files {
		if got := f.volume.file(t, http.MethodGet, path, ""); got != content {
			t.Errorf("%s of the volume has %d bytes, %.20q, want %d, %.20q", path, len(got), got, len(content), content)
		}
	}
}

// checkSandboxes leaves the paused sandbox changed and paused again, on top of its old layers.
func (f *filled) checkSandboxes(t *testing.T) {
	k := f.paused
	record := k.record(t)
	wantEqual(t, "the paused sandbox's state and metadata", fmt.Sprint(record.State, record.Metadata), fmt.Sprint(client.SandboxPaused, map[string]string{"job": "old"}))
	k.resume(t)
	k.check(t)
	wantEqual(t, "its variable and its mount", k.Sudo(t, "cd /data; echo $GIVEN $(cat link) $(stat -c '%u:%g %a' guest) $(stat -c %F empty) $(wc -c < deep/down/large)"),
		"at creation written 12:34 640 directory 3200000")
	k.Sudo(t, "echo -n +more >> /data/small; sync")
	f.files["/small"] += "+more"
	f.checkVolume(t)
	k.change(t)
	k.pause(t, client.PauseRequest{})

	fromSnapshot := k.twin(f.Create(t, client.CreateSandboxRequest{Template: f.snapshot.ID}), f.atSnapshot)
	fromSnapshot.check(t)
	fromSnapshot.Delete(t)
	fromTemplate := newKeeper(t, f.Dev, client.CreateSandboxRequest{Template: f.template.ID})
	fromTemplate.check(t)
	fromTemplate.Delete(t)
}

func (f *filled) checkImages(t *testing.T) {
	sb := createAtOnce(t, f.Dev, []string{f.image}, nil)[0]
	wantEqual(t, "the converted image's file", fileIn(t, sb, "/greeting"), "converted")
	wantEqual(t, "its memory, where the first release gave 512 MiB", sb.MemoryMB, 640)
	wantEqual(t, "downloads of its layer", f.registry.downloadsOf(f.imageLayer), 1)
	sb.Delete(t)

	// Its blocks come from the registry, with the stored login.
	ensure.Value(f.Client.Resume(harness.Context(t), f.linked.ID, client.ResumeRequest{TimeoutSeconds: 3600}))
	wantEqual(t, "the overlaybd sandbox's files", f.linked.Sh(t, "echo $(cat /greeting) $(cat /written) $(cat /filler | busybox wc -c)"), "hello kept 4194304")
	ensure.Value(f.Client.Pause(harness.Context(t), f.linked.ID, client.PauseRequest{}))
}

// checkBackup replaces the control plane's state with the backup's.
func (f *filled) checkBackup(t *testing.T) {
	f.Stop(t)
	server := filepath.Join(f.DataDir, "server")
	must(t, os.RemoveAll(filepath.Join(server, "raft")))
	f.Warren(t, "cluster", "restore", f.backupFile, "--data-dir", server).OK(t)
	f.Resume(t)
	f.checkRecords(t)
	f.deleted.resume(t)
	f.deleted.check(t)
	wantEqual(t, "a file of the volume", f.volume.file(t, http.MethodGet, "/guest", ""), f.files["/guest"])
	verifyStore(t, f.Dev)
}
