package e2e

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

// The names share an address. Requests to keyedName get the secret, checkedName has an empty rule, plainName is only allowed,
// and closedName is not.
const (
	keyedName   = "api." + testnet.WebName
	checkedName = "mirror." + testnet.WebName
	plainName   = "cdn." + testnet.WebName
	closedName  = "answers." + testnet.WebName
)

// site is the server of all the names, over HTTP and HTTPS.
type site struct {
	// A request for /wait says that it waits, and returns once it is told to. The body of one for /report goes to reports.
	waiting, proceed chan struct{}
	reports          chan string

	mu sync.Mutex
	// keys has the last Authorization of each name and first element of a path.
	keys map[string]string
}

func startSite(t *testing.T, certificate testnet.Certificate) *site {
	s := &site{waiting: make(chan struct{}, 1), proceed: make(chan struct{}, 1), reports: make(chan string, 1), keys: map[string]string{}}
	certificate.Serve(t, testnet.Internet().Listen(t, testnet.OtherWebIP+":443"), s)
	plain := testnet.Internet().Listen(t, testnet.OtherWebIP+":8080")
	go func() { _ = http.Serve(plain, s) }()
	return s
}

func (s *site) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	first, _, _ := strings.Cut(r.URL.Path[1:], "/")
	s.mu.Lock()
	s.keys[strings.TrimSuffix(r.Host, ":8080")+"/"+first] = r.Header.Get("Authorization")
	s.mu.Unlock()
	switch first {
	case "away":
		http.Redirect(w, r, "https://"+plainName+"/landed", http.StatusFound)
	case "echo":
		w.Header().Set("Echo", r.Header.Get("Authorization"))
		_ = r.Header.Write(w)
	case "pip":
		w.Header().Set("Content-Type", "text/html")
		_, _ = io.WriteString(w, `<!DOCTYPE html><a href="thing-1.0.tar.gz">thing-1.0.tar.gz</a>`)
	case "git": // an empty repository
	case "wait":
		s.waiting <- struct{}{}
		select {
		case <-s.proceed:
		case <-r.Context().Done():
		}
	case "report":
		body, _ := io.ReadAll(r.Body)
		s.reports <- strings.TrimSpace(string(body))
	default:
		_, _ = fmt.Fprintln(w, "answered")
	}
}

// take returns what a request carried, or "no request", and forgets it.
func (s *site) take(name, path string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	key, ok := s.keys[name+"/"+path]
	if delete(s.keys, name+"/"+path); !ok {
		return "no request"
	}
	return key
}

func receive[T any](t *testing.T, what string, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-harness.Context(t).Done():
		t.Fatalf("%s did not come", what)
	}
	return v
}

// tryNames prints the status of eight requests, with 000 for one that got no reply. curl looks up no name, like a program
// that has kept an address.
var tryNames = strings.NewReplacer("KEYED", keyedName, "CHECKED", checkedName, "PLAIN", plainName, "CLOSED", closedName, "ADDRESS", testnet.OtherWebIP).Replace(
	`try() { curl -s -o /dev/null -w '%{http_code} ' --connect-to ::ADDRESS: "$@" || true; }
	try https://KEYED/names https://CLOSED/names -o /dev/null http://PLAIN:8080/names -o /dev/null http://CLOSED:8080/names -o /dev/null
	try -H 'Host: CLOSED' https://KEYED/names http://PLAIN:8080/names -o /dev/null https://CHECKED/names -o /dev/null
	try https://CHECKED/names`)

func (s *site) wantNames(t *testing.T, when, printed, key string) {
	t.Helper()
	wantEqual(t, when, strings.TrimSpace(printed), "200 000 200 000 421 000 421 200")
	wantEqual(t, when+", the key", s.take(keyedName, "names"), key)
	wantEqual(t, when+", the other name", s.take(closedName, "names"), "no request")
}

func TestSecretsStayOutsideTheGuestAndNamesAreEnforced(t *testing.T) {
	testsize.OnlyFull(t, "it boots two releases of the agent, and runs Node and pip in a guest")
	testnet.Require(t)
	certificate, roots := testnet.NewCertificate(), filepath.Join(t.TempDir(), "roots.pem")
	must(t, os.WriteFile(roots, certificate.PEM, 0o600))
	s := startSite(t, certificate)
	value, nextValue := "sk-"+rand.Text(), "sk-"+rand.Text()
	rules := client.Egress{
		NoInternet: true, AllowOut: []string{keyedName, checkedName, plainName},
		Headers: map[string]map[string]string{keyedName: {"Authorization": "Bearer ${e2b.secrets.key}"}, checkedName: {}},
	}

	d := harness.Start(t, harness.Options{Bin: harness.ReleaseBin(t, harness.FirstRelease), Env: []string{"SSL_CERT_FILE=" + roots}})
	old := d.Create(t, client.CreateSandboxRequest{})
	ensure.Value(d.Client.Pause(harness.Context(t), old.ID, client.PauseRequest{}))
	d.Options.Bin = ""
	d.Restart(t)
	ensure.Value(d.Client.CreateSecret(harness.Context(t), client.SecretSpec{Name: "key", Value: value, Domains: []string{keyedName}}))

	// The first release's agent, in an image without certificates, gets its rules while it runs.
	old = d.Attach(t, ensure.Value(d.Client.Resume(harness.Context(t), old.ID, client.ResumeRequest{TimeoutSeconds: 3600})))
	old.Sudo(t, "mv /etc/ssl /etc/ssl.gone")
	ensure.Value(d.Client.SetEgress(harness.Context(t), old.ID, rules))
	s.wantNames(t, "with the first release's agent", old.Sh(t, tryNames), "Bearer "+value)
	old.Delete(t)

	sb := d.Create(t, client.CreateSandboxRequest{Egress: rules, MemoryMB: 640}) // a new size boots this release's agent
	installClients(t, sb)
	must(t, sb.Agent.WriteFile(harness.Context(t), "", "/tmp/real.pem", bytes.NewReader(certificate.PEM)))
	var replies strings.Builder
	for tool, command := range map[string]string{
		"curl":     `curl -fsS URL`,
		"sudo":     `sudo curl -fsS --http1.1 URL`,
		"requests": `python3 -c 'from pip._vendor import requests; requests.get("URL").raise_for_status()'`,
		"httpx":    `python3 -c 'import httpx; httpx.get("URL").raise_for_status()'`,
		"pip":      `python3 -m pip index versions thing --no-cache-dir --disable-pip-version-check --index-url URL`,
		"node":     `LD_LIBRARY_PATH=/tmp/clients /tmp/clients/node -e 'require("https").get("URL", r => process.exit(r.statusCode - 200))'`,
		"git":      `git ls-remote URL`,
		"echo":     `curl -fsSi URL`,
		"away":     `cat /tmp/real.pem $SSL_CERT_FILE > /tmp/both.pem; curl -fsS --location-trusted --cacert /tmp/both.pem URL`,
	} {
		r := sb.Run(t, harness.Script("", "export PYTHONPATH=/tmp/clients; "+strings.ReplaceAll(command, "URL", "https://"+keyedName+"/"+tool)))
		if replies.WriteString(r.Stdout + r.Stderr); r.Code != 0 {
			t.Errorf("%s ended with %d: %s", tool, r.Code, r.Stderr)
		}
		wantEqual(t, "the key from "+tool, s.take(keyedName, tool), "Bearer "+value)
	}
	wantEqual(t, "the key after a redirect", s.take(plainName, "landed"), "")
	s.wantNames(t, "after a create", sb.Sh(t, tryNames), "Bearer "+value)

	sb.Sh(t, fmt.Sprintf("(curl -s https://%[1]s/wait; { %s\n} | curl -s -d @- https://%[1]s/report) >/dev/null 2>&1 &", keyedName, tryNames))
	receive(t, "the guest's request", s.waiting)
	restart := d.KillAndHold(t, harness.Hostd)
	s.proceed <- struct{}{}
	s.wantNames(t, "while hostd is down", receive(t, "the guest's report", s.reports), "Bearer "+value)
	restart()

	ensure.Value(d.Client.UpdateSecret(harness.Context(t), "key", client.SecretChange{Value: nextValue}))
	harness.Eventually(t, func() error {
		if sb.Sh(t, "curl -s https://"+keyedName+"/next"); s.take(keyedName, "next") != "Bearer "+nextValue {
			return errors.New("the new value has not reached the sandbox")
		}
		return nil
	})
	log := fmt.Sprint(ensure.Value(d.Client.SandboxLog(harness.Context(t), sb.ID)))
	for _, want := range []string{"allowed tls " + keyedName + ":443", "denied tls " + closedName + ":443"} {
		if !strings.Contains(log, want) {
			t.Errorf("the sandbox's log lacks %q: %s", want, log)
		}
	}

	// The guest makes these two itself, to prove that the search sees its memory and its disk.
	inMemory, onDisk := strings.ToUpper("in-memory-"+sb.ID), strings.ToUpper("on-disk-"+sb.ID)
	sb.Sh(t, `echo in-memory-$E2B_SANDBOX_ID | tr a-z A-Z > /dev/shm/mark; echo on-disk-$E2B_SANDBOX_ID | tr a-z A-Z > ~/mark; sync`)
	forks := ensure.Value(d.Client.Fork(harness.Context(t), sb.ID, client.ForkRequest{Count: 1}))
	fork := d.Attach(t, *forks[0].Sandbox)
	s.wantNames(t, "in a fork", fork.Sh(t, tryNames), "Bearer "+nextValue)

	socks := &testnet.SOCKS{Username: "user", Password: "pw-" + rand.Text(), Dial: func(string) (net.Conn, error) {
		return net.Dial("tcp4", testnet.OtherWebIP+":443")
	}}
	listener := testnet.Internet().Listen(t, testnet.WebIP+":1080")
	go socks.Serve(listener)
	rules.Proxy = &client.EgressProxy{Address: listener.Addr().String(), Username: socks.Username, Password: socks.Password}
	ensure.Value(d.Client.SetEgress(harness.Context(t), fork.ID, rules))
	const trySOCKS = "curl -s https://" + keyedName + "/socks || echo failed"
	wantEqual(t, "through SOCKS5", fork.Sh(t, trySOCKS)+fmt.Sprint(socks.Targets()), "answered["+keyedName+":443]")
	must(t, listener.Close())
	wantEqual(t, "while the SOCKS5 proxy is down", fork.Sh(t, trySOCKS), "failed")

	for _, id := range []string{sb.ID, fork.ID} {
		ensure.Value(d.Client.Pause(harness.Context(t), id, client.PauseRequest{}))
		for _, path := range []string{"/sandboxes/" + id, "/warren/v1/sandboxes/" + id, "/sandboxes/" + id + "/logs", "/secrets"} {
			_, reply := callAPI(t, d, http.MethodGet, path, "")
			replies.WriteString(reply)
		}
	}
	d.Stop(t)
	must(t, os.WriteFile(filepath.Join(d.DataDir, "replies and logs"), []byte(replies.String()+log+d.Log()), 0o600))
	found := searchFiles(t, d.DataDir, value, nextValue, socks.Password, inMemory, onDisk)
	if len(found) != 2 || found[inMemory] == "" || found[onDisk] == "" {
		t.Errorf("found %q, want only the guest's two marks", found)
	}
}

// glibc matches the libraries that must be the guest's own.
var glibc = regexp.MustCompile(`^(ld-linux.*|lib(c|m|dl|rt|pthread))\.so`)

// installClients copies this machine's Node with its libraries, and the pip and httpx of the SDK's environment, to /tmp/clients.
func installClients(t *testing.T, sb *harness.Sandbox) {
	node := ensure.Value(filepath.EvalSymlinks(ensure.Value(exec.LookPath("node"))))
	packages, _ := filepath.Glob(filepath.Join(harness.Root(t), ".tools/venv/lib/python3*/site-packages"))
	if len(packages) != 1 {
		t.Fatal("run `sudo scripts/deps.sh` for the Python SDK's environment")
	}
	args := []string{"-ch", "-C", packages[0], "pip", "httpx", "httpcore", "h11", "certifi", "idna", "anyio", "typing_extensions.py"}
	files := []string{node}
	for _, word := range strings.Fields(harness.Exec(t, exec.Command("ldd", node)).Stdout) {
		if filepath.IsAbs(word) && !glibc.MatchString(filepath.Base(word)) {
			files = append(files, word)
		}
	}
	for _, file := range files {
		args = append(args, "-C", filepath.Dir(file), filepath.Base(file))
	}
	archive, err := exec.Command("tar", args...).Output()
	must(t, err)
	sb.Sh(t, "mkdir /tmp/clients")
	must(t, sb.Agent.Extract(harness.Context(t), "/tmp/clients", bytes.NewReader(archive), envd.ExtractOptions{}))
}

// searchFiles returns, for each text that a file below dir holds, one such file. The store keeps a capture's blocks as they are.
func searchFiles(t *testing.T, dir string, texts ...string) map[string]string {
	found := map[string]string{}
	overlap := len(slices.MaxFunc(texts, func(a, b string) int { return len(a) - len(b) }))
	buf := make([]byte, 4<<20)
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		for at := int64(0); ; at += int64(len(buf) - overlap) {
			if at, err = f.Seek(at, unix.SEEK_DATA); errors.Is(err, syscall.ENXIO) {
				return nil
			} else if err != nil {
				return err
			}
			n, err := f.ReadAt(buf, at)
			if err != nil && !errors.Is(err, io.EOF) {
				return err
			}
			for _, text := range texts {
				if bytes.Contains(buf[:n], []byte(text)) {
					found[text] = path
				}
			}
		}
	}))
	return found
}
