package controlplane_test

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

// longLogin has a password that is in no file by chance.
var longLogin = client.RegistryCredentials{Username: "reader", Password: "the-registry-password"}

func longLoginImage() simhost.Published {
	img := imageOf("a")
	img.Login = hostrpc.RegistryLogin(longLogin)
	return img
}

const readKey rpc.Method[string, string] = "/node/v1/secrets-key/read"

func keyFileOf(dir string) string { return filepath.Join(dir, "secrets.key") }

// filesWith names the files below dir that hold the text, as it is or in base64.
func filesWith(dir, text string) (found []string) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		data, _ := os.ReadFile(path) // a directory holds nothing
		if bytes.Contains(data, []byte(text)) || bytes.Contains(data, []byte(base64.RawStdEncoding.EncodeToString([]byte(text[:len(text)/3*3])))) {
			found = append(found, path)
		}
		return nil
	})
	return found
}

func TestValuesAreStoredEncryptedAndARestoreAsksForTheKey(t *testing.T) {
	c, h := startWithProxy(t)
	shown := t.TempDir()
	log := must(os.Create(filepath.Join(shown, "log")))
	t.Cleanup(func() { _ = log.Close() })
	c.configure = func(cfg *controlplane.Config) {
		cfg.Logger = slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	c.restart()
	values := []string{"first-secret-value", "second-secret-value", "the-proxy-password", "the-pool-password", longLogin.Password}
	must(c.CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: values[0]}))
	must(c.UpdateSecret(c.ctx, "key", client.SecretChange{Value: values[1]}))
	must(c.PutRegistry(c.ctx, "private.example", longLogin))
	c.store.Publish("private.example/a:1", longLoginImage())
	c.pool(client.PoolSpec{Proxy: &client.EgressProxy{Address: "pool.test:1", Username: "u", Password: values[3]}})
	sb := must(c.createWith("base", client.Egress{Headers: bearer("api.test", "key"), Proxy: &client.EgressProxy{Address: "own.test:1", Username: "u", Password: values[2]}}))
	c.pause(sb.ID)
	var backup bytes.Buffer
	must(c.CreateBackup(c.ctx, &backup))
	replies := must(io.ReadAll(must(gzip.NewReader(bytes.NewReader(backup.Bytes())))))
	for _, path := range []string{"/secrets", "/secrets/key", "/sandboxes/" + sb.ID} {
		replies = append(replies, c.want(http.StatusOK, http.MethodGet, path, "").body+c.want(http.StatusOK, http.MethodGet, "/warren/v1"+path, "").body...)
	}
	for _, path := range []string{"pools", "registries", "audit"} {
		replies = append(replies, c.want(http.StatusOK, http.MethodGet, "/warren/v1/"+path, "").body...)
	}
	check(t, os.WriteFile(filepath.Join(shown, "replies"), replies, 0o600))
	c.want(http.StatusNoContent, http.MethodPost, "/warren/v1/cluster/compact", "")
	c.stop()
	old := c.dir
	for _, value := range values {
		if found := append(filesWith(old, value), filesWith(shown, value)...); found != nil {
			t.Errorf("%q is in %q", value, found)
		}
	}
	digits := c.secret("secrets.key")[len("warren-secrets-1-"):]
	if found := append(filesWith(old, digits), filesWith(shown, digits)...); len(found) != 1 || must(os.Stat(found[0])).Mode() != 0o600 {
		t.Errorf("the key is in %q", found)
	}

	restore := func(opts controlplane.RestoreOptions) error {
		c.dir = t.TempDir()
		_, err := controlplane.RestoreWith(c.dir, bytes.NewReader(backup.Bytes()), opts)
		if left := must(os.ReadDir(c.dir)); err != nil && len(left) > 0 {
			t.Errorf("the refusal left %v", left)
		}
		return err
	}
	wantError(t, restore(controlplane.RestoreOptions{}), nil, "1 secrets, 1 registry logins and the header rules or proxy passwords of 2")
	wantError(t, restore(controlplane.RestoreOptions{KeyFile: filepath.Join(old, "admin.key")}), nil, "not a copy of secrets.key")
	wrong := filepath.Join(shown, "wrong")
	check(t, os.WriteFile(wrong, []byte("warren-secrets-1-"+strings.Repeat("0", 64)), 0o600))
	wantError(t, restore(controlplane.RestoreOptions{KeyFile: wrong}), nil, "does not hold the backup's key")

	start := func() {
		c.start()
		eventually(t, "the host reports", func() bool { return must(c.Host(c.ctx, h.ID())).Ready })
		c.resume(sb.ID)
	}
	password := func() string {
		s := must(h.fresh(sb.ID, c.guest(sb).Egress.Forwarding.Proxy.Password))
		return s.Value + s.Missing
	}
	check(t, restore(controlplane.RestoreOptions{KeyFile: keyFileOf(old)}))
	start()
	h.wantSends(sb, "api.test", "Authorization", values[1])
	c.create("private.example/a:1")
	if got := password(); got != values[2] {
		t.Errorf("the proxy's password is %q", got)
	}
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	c.stop()

	check(t, restore(controlplane.RestoreOptions{WithoutSecrets: true}))
	c.start()
	if left := len(must(c.Secrets(c.ctx))) + len(must(c.Registries(c.ctx))); left != 0 || len(must(c.Pools(c.ctx))) != 1 {
		t.Errorf("without the key there are %d secrets and logins", left)
	}
	must(c.CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: "anew"}))
}

func TestTheKeyReachesEveryNodeAndNobodyElse(t *testing.T) {
	testsize.OnlyFull(t, "it waits for elections")
	n := startNodes(t, 3)
	founder, key := n.all[0], n.secret("secrets.key")
	has := func(m *member) bool {
		data, _ := os.ReadFile(keyFileOf(m.cfg.DataDir))
		return strings.TrimSpace(string(data)) == key
	}
	for _, m := range n.all {
		if !has(m) {
			t.Fatalf("node %s votes without the key", m.id)
		}
	}
	must(n.PutRegistry(n.ctx, "private.example", longLogin))
	n.store.Publish("private.example/a:1", longLoginImage())

	host := as(must(pki.Enroll(n.ctx, pki.Host, t.TempDir(), n.anyAddress(), n.secret("join.token"))), founder)
	outsider := as(must(pki.Enroll(n.ctx, pki.Node, t.TempDir(), n.anyAddress(), n.nodeToken())), founder)
	wantError(t, errOf(readKey.Call(n.ctx, host, "")), rpc.Denied, "node's certificate")
	wantError(t, errOf(readKey.Call(n.ctx, outsider, "")), rpc.Denied, "not a member")

	// Whichever of the two is elected, one has lost its file.
	forgetful := n.all[1]
	n.stopNode(forgetful)
	check(t, os.Remove(keyFileOf(forgetful.cfg.DataDir)))
	n.crash(founder)
	n.startNode(forgetful)
	eventually(t, "the node has the key again", func() bool { return has(forgetful) })
	n.via(n.leader()).create("private.example/a:1")
}

func TestLoginsInAnOldBackupAreEncryptedAsItIsRestored(t *testing.T) {
	c := startCluster(t)
	c.store.Publish("private.example/a:1", longLoginImage())
	var backup, old bytes.Buffer
	must(c.CreateBackup(c.ctx, &backup))
	packed := gzip.NewWriter(&old)
	for line := range strings.Lines(string(must(io.ReadAll(must(gzip.NewReader(&backup)))))) {
		if strings.HasPrefix(line, `{"table":"secrets_key"`) {
			line = fmt.Sprintf(`{"table":"registry_login","record":{"team":"default","registry":"private.example","login":{"username":%q,"password":%q}}}`+"\n",
				longLogin.Username, longLogin.Password)
		}
		must(io.WriteString(packed, line))
	}
	check(t, packed.Close())
	c.stop()
	c.dir = t.TempDir()
	must(controlplane.Restore(c.dir, &old))
	if found := filesWith(c.dir, longLogin.Password); found != nil {
		t.Errorf("the password is in %q", found)
	}
	c.start()
	c.join(simhost.Config{})
	c.create("private.example/a:1")
}
