package controlplane_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/simhost"
)

func TestFirstStartMakesSecretsThatAreStoredHashed(t *testing.T) {
	c := startBare(t)
	if !regexp.MustCompile(`^e2b_[0-9a-f]{40}$`).MatchString(c.key) {
		t.Errorf("the key is %q", c.key)
	}
	key, token := c.key, c.secret("join.token")
	c.restart()
	if c.key != key || c.secret("join.token") != token {
		t.Error("a restart changed a secret")
	}
	log := must(os.ReadFile(filepath.Join(c.dir, "raft", "log.db")))
	for _, name := range []string{"admin.key", "join.token"} {
		if mode := must(os.Stat(filepath.Join(c.dir, name))).Mode(); mode != 0o600 {
			t.Errorf("%s has mode %v", name, mode)
		}
		if bytes.Contains(log, []byte(c.secret(name))) {
			t.Errorf("the Raft log holds %s", name)
		}
	}

	check(t, os.Remove(filepath.Join(c.dir, "admin.key")))
	c.restart()
	c.want(http.StatusOK, http.MethodGet, "/v2/sandboxes", "")
	c.want(http.StatusOK, http.MethodGet, "/v2/sandboxes", "", "X-API-Key", key)
}

func TestHealthWaitsForTheBaseTemplate(t *testing.T) {
	c := startBare(t)
	wantError(t, c.Health(c.ctx), client.ErrUnavailable, "no host")
	c.host = c.join(simhost.Config{})
	c.awaitHealth()
	want := hostrpc.Machine{CPUs: 2, MemoryMiB: 512, DiskMiB: hostrpc.BaseDiskMiB}
	if builds := c.host.Builds(); len(builds) != 1 || builds[0].From != "" || builds[0].Machine != want {
		t.Errorf("the host ran %+v", builds)
	}
}

func TestOnlyHostsWithTheTokenJoinAndReport(t *testing.T) {
	c := startBare(t)
	token := c.secret("join.token")
	wantError(t, errOf(pki.Enroll(c.ctx, pki.Host, t.TempDir(), c.clusterAddress(), token+"0")), rpc.Denied, "token")

	anonymous := must(pki.Enroll(c.ctx, pki.Host, t.TempDir(), c.clusterAddress(), token)).ClientTLS()
	anonymous.GetClientCertificate = nil
	to := rpc.Client{HTTP: &http.Client{Transport: &http.Transport{TLSClientConfig: anonymous}}, Base: "https://" + c.clusterAddress()}
	wantError(t, errOf(hostrpc.SendReport.Call(c.ctx, to, hostrpc.Report{Address: "127.0.0.1:1"})), rpc.Denied, "certificate")
	if hosts := must(c.Hosts(c.ctx)); len(hosts) != 0 {
		t.Errorf("the cluster has hosts %+v", hosts)
	}
}

func TestADataDirectoryServesOneServer(t *testing.T) {
	c := startBare(t)
	err := controlplane.Run(c.ctx, controlplane.Config{DataDir: c.dir, Listen: "127.0.0.1:0", ClusterListen: "127.0.0.1:0"})
	wantError(t, err, nil, "in use by another server")
}

func TestTheAPIServesTLSWithHTTP2(t *testing.T) {
	t.Parallel()
	donor := httptest.NewTLSServer(nil)
	donor.Close()
	cert, dir := donor.TLS.Certificates[0], t.TempDir()
	both := filepath.Join(dir, "tls.pem")
	check(t, os.WriteFile(both, append(
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Certificate[0]}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(cert.PrivateKey))})...), 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	wait := async(func() error {
		return controlplane.Run(ctx, controlplane.Config{
			DataDir: dir, Listen: "127.0.0.1:0", ClusterListen: "127.0.0.1:0", TLSCertFile: both, TLSKeyFile: both, Logger: slog.New(slog.DiscardHandler),
		})
	})
	defer func() { cancel(); check(t, wait()) }()
	var at struct{ API string }
	eventually(t, "the server writes its addresses", func() bool {
		data, err := os.ReadFile(filepath.Join(dir, "addresses.json"))
		return err == nil && json.Unmarshal(data, &at) == nil
	})
	roots := x509.NewCertPool()
	roots.AddCert(donor.Certificate())
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
	defer transport.CloseIdleConnections()
	res := must(transport.RoundTrip(must(http.NewRequestWithContext(ctx, http.MethodGet, at.API+"/health", nil))))
	defer res.Body.Close()
	if res.ProtoMajor != 2 || res.StatusCode != http.StatusServiceUnavailable {
		t.Errorf("got %s over %s", res.Status, res.Proto)
	}
}

func TestBadRequestsGetJSONErrorsAndLeaveNothing(t *testing.T) {
	c := startCluster(t)
	const create = "POST /v2/sandboxes"
	for _, bad := range []struct {
		route, body string
		status      int
		text        string
	}{
		{"GET /nowhere", "", 404, "unknown_route"},
		{"PATCH /sandboxes", "", 405, "PATCH"},
		{"GET /sandboxes/nosuch", "", 404, "nosuch"},
		{"DELETE /sandboxes/%00", "", 404, "not found"},
		{"GET /v2/sandboxes?state=stopped", "", 400, "stopped"},
		{"GET /v2/sandboxes?limit=0", "", 400, "limit"},
		{"GET /v2/sandboxes?nextToken=x", "", 400, "token"},
		{"GET /v2/sandboxes?metadata=a%3D%25zz", "", 400, "metadata"},
		{"POST /sandboxes/x/timeout", `{}`, 400, "timeout is missing"},
		{"POST /sandboxes/x/fork", `{"count":101}`, 400, "count"},
		{"POST /sandboxes/x/snapshots", `{"name":"A B"}`, 400, "name"},
		{"PUT /sandboxes/x/network", `{"allowOut":["example.com"]}`, 400, "example.com"},
		{create, `{"templateID":"nosuch"}`, 404, "nosuch"},
		{create, `{"templateID":`, 400, "not JSON"},
		{create, `{} {}`, 400, "not JSON"},
		{create, `[]`, 400, "request body"},
		{create, strings.Repeat("[", 100000), 400, "depth"},
		{create, "{\"metadata\":{\"a\":\"\xff\"}}", 400, "UTF-8"},
		{create, `{"metadata":{"a":"` + strings.Repeat("x", 1<<20) + `"}}`, 413, "larger"},
		{create, `{"metadata":{"a":"` + strings.Repeat("x", 1<<15) + `"}}`, 400, "metadata"},
		{create, `{"timeout":-1}`, 400, "timeout"},
		{create, `{"timeout":9223372036854775807}`, 400, "timeout"},
		{create, `{"timeout":"soon"}`, 400, "timeout"},
		{create, `{"envVars":{"A=B":"c"}}`, 400, "A=B"},
		{create, `{"envVars":{"A":"\u0000"}}`, 400, "NUL"},
		{create, `{"autoPauseMemory":false}`, 400, "autoPauseMemory"},
		{create, `{"allowInternetAccess":false}`, 400, "allowInternetAccess"},
		{create, `{"network":{"deny_out":["0.0.0.0/0"]}}`, 400, "network.deny_out"},
		{create, `{"network":{"allowOut":["*.example.com"]}}`, 400, "*.example.com"},
		{create, `{"network":{"denyOut":["::/0"]}}`, 400, "::/0"},
		{create, `{"network":{"httpsPorts":[49983]}}`, 400, "httpsPorts"},
		{create, `{"network":{"exposeLocalhostPorts":false}}`, 400, "exposeLocalhostPorts"},
		{create, `{"network":{"maskRequestHost":"a\r\nb"}}`, 400, "maskRequestHost"},
		{create, `{"volumeMounts":[{"name":"v","path":"/v"}]}`, 400, "cannot mount"},
		{create, `{"mcp":{}}`, 400, "mcp"},
		{create, `{"iam":{"tokens":{"a":{}}}}`, 400, "iam"},
		{"POST /warren/v1/templates", `{"name":"a","image":"Not Python"}`, 400, "image"},
		{"POST /warren/v1/templates", `{"name":"a/b"}`, 400, "name"},
		{"POST /warren/v1/templates", `{"name":"a","memory_mb":1}`, 400, "memory_mb"},
		{"POST /warren/v1/templates", `{"name":"a","disk_mb":1}`, 400, "disk_mb"},
		{"POST /warren/v1/templates", `{"name":"a","from_template":"nosuch"}`, 404, "nosuch"},
		{"POST /warren/v1/templates", `{"name":"base"}`, 409, "taken"},
		{"PUT /warren/v1/templates/base", `{"name":"base"}`, 409, "built in"},
		{"DELETE /templates/base", ``, 409, "built in"},
		{"POST /warren/v1/pools", `{"name":"a","template_id":"nosuch"}`, 404, "nosuch"},
		{"POST /warren/v1/pools", `{"name":"a","template_id":"base"}`, 400, "must be an ID"},
		{"POST /warren/v1/pools", `{"name":"a","template_id":"x","warm":2,"max_sandboxes":1}`, 400, "max_sandboxes"},
		{"POST /warren/v1/snapshot-policies", `{"name":"a","interval":"often"}`, 400, "interval"},
		{"POST /warren/v1/snapshot-policies", `{"name":"a","max_age":"-1h"}`, 400, "max_age"},
		{"POST /warren/v1/snapshot-policies", `{"name":"a","on_host_loss":"retry"}`, 400, "restore"},
	} {
		method, path, _ := strings.Cut(bad.route, " ")
		res := c.send(method, path, bad.body)
		var e client.Error
		if res.into(&e); res.status != bad.status || e.Code != bad.status || !strings.Contains(res.body, bad.text) {
			t.Errorf("%s %.60s: got %d %s, want %d with %q", bad.route, bad.body, res.status, res.body, bad.status, bad.text)
		}
	}
	c.want(http.StatusUnauthorized, http.MethodPost, "/v2/sandboxes", "{}", "X-API-Key", "e2b_"+strings.Repeat("0", 40))
	c.want(http.StatusUnauthorized, http.MethodGet, "/warren/v1/templates", "", "X-API-Key", "")

	records := len(c.list()) + len(must(c.Templates(c.ctx))) + len(must(c.Pools(c.ctx))) + len(must(c.SnapshotPolicies(c.ctx)))
	if starts := c.host.Calls(string(hostrpc.Start)); records != 1 || starts != 0 {
		t.Errorf("there are %d records and %d VMs were started, want only the base template", records, starts)
	}
}
