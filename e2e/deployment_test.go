package e2e

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

// startInBackground runs a program until stop is called or the test ends, and shows the end of its
// output after a failure.
func startInBackground(t *testing.T, cmd *exec.Cmd, signal syscall.Signal) (stop func(syscall.Signal)) {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	must(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	must(t, cmd.Start())
	stop = func(s syscall.Signal) { _, _ = cmd.Process.Signal(s), cmd.Wait() }
	t.Cleanup(func() {
		stop(signal)
		if text := textOf(t, log.Name()); t.Failed() {
			t.Logf("%s printed:\n%s", cmd, text[max(0, len(text)-3000):])
		}
	})
	return stop
}

// The daemons ignore a variable that they do not know, so no validator would notice one.
func TestDeploymentsSetOnlyVariablesThatHaveFlags(t *testing.T) {
	warren, hostd := harness.Bin(t, "warren"), harness.Bin(t, "warren-hostd")
	help := func(program string, args ...string) string {
		return harness.Exec(t, exec.Command(program, append(args, "--help")...)).OK(t)
	}
	server, host := help(warren, "server"), help(hostd)+help(hostd, "volumes")
	for pattern, flags := range map[string]string{
		"systemd/*server*": server, "systemd/*host*": host, "systemd/*volumes*": host, "docker/compose.yaml": server + host,
		"kubernetes/server.yaml": server, "kubernetes/hostd.yaml": host, "kubernetes/kustomization.yaml": host,
	} {
		paths, _ := filepath.Glob(filepath.Join(harness.Root(t), "examples", pattern))
		if len(paths) == 0 {
			t.Errorf("examples has no %s", pattern)
		}
		for _, path := range paths {
			for _, variable := range regexp.MustCompile(`WARREN_([A-Z_]+)`).FindAllStringSubmatch(textOf(t, path), -1) {
				if flag := "--" + strings.ToLower(strings.ReplaceAll(variable[1], "_", "-")); !strings.Contains(flags, " "+flag+" ") {
					t.Errorf("%s has %s, but its program has no %s", path, variable[0], flag)
				}
			}
		}
	}
}

// host.env comes with a loopback address, which is easily left in when the nodes are elsewhere.
func TestHostOnLoopbackRefusesANodeOnAnotherMachine(t *testing.T) {
	harness.Bin(t, "warren-guest") // hostd reads it first
	got := harness.Exec(t, exec.CommandContext(harness.Context(t), harness.Bin(t, "warren-hostd"), "--vmm", harness.VMM(),
		"--data-dir", filepath.Join(testnet.Dir(), "astray"), "--store", t.TempDir(), "--server", testnet.WebIP+":8001", "--join-token-file", os.DevNull))
	if got.Code != 1 || !strings.Contains(got.Stderr, "set --listen (WARREN_LISTEN) to an address such as "+testnet.HostIP+":8002") {
		t.Errorf("got %+v", got)
	}
}

func TestDeploymentComposeFileIsValid(t *testing.T) {
	testsize.OnlyFull(t, "it needs Docker Compose")
	needPrograms(t, "docker-compose") // the program behind `docker compose`; config needs no engine
	config := func(env ...string) harness.Result {
		cmd := exec.Command("docker-compose", "--file", filepath.Join(harness.Root(t), "examples", "docker", "compose.yaml"), "config")
		cmd.Env = append(env, "HOME="+t.TempDir())
		return harness.Exec(t, cmd)
	}
	got := config("MINIO_PASSWORD=a-password")
	wantEqual(t, "containers that share the mount", strings.Count(strings.Split(got.OK(t), "\nx-")[0], "propagation: rshared"), 2)
	wantEqual(t, "warnings", got.Stderr, "")
	if got := config(); got.Code == 0 || !strings.Contains(got.Stderr, "MINIO_PASSWORD") {
		t.Errorf("without a password: %+v", got)
	}
}

func TestExampleWorkflowPassesActionlint(t *testing.T) {
	testsize.OnlyFull(t, "it needs actionlint")
	needPrograms(t, "actionlint")
	harness.Exec(t, exec.Command("actionlint", filepath.Join(harness.Root(t), "examples", "github-actions", "matrix.yml"))).OK(t)
}

// startKubernetes runs an API server with no controllers and no nodes, and returns kubectl for it.
func startKubernetes(t *testing.T) (kubectl func(args ...string) harness.Result) {
	t.Helper()
	needPrograms(t, "etcd", "kube-apiserver", "kubectl")
	testnet.Require(t) // the ports are the tests' own
	const etcd, peer, api = "http://127.0.0.1:12379", "http://127.0.0.1:12380", "16443"
	dir, token := t.TempDir(), rand.Text()
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	must(t, err)
	keyFile, tokenFile := filepath.Join(dir, "key.pem"), filepath.Join(dir, "tokens.csv")
	must(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}), 0o600))
	must(t, os.WriteFile(tokenFile, []byte(token+",admin,admin,system:masters\n"), 0o600))

	startInBackground(t, exec.Command("etcd", "--data-dir", filepath.Join(dir, "etcd"), "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer), syscall.SIGKILL)
	startInBackground(t, exec.Command("kube-apiserver", "--etcd-servers", etcd, "--cert-dir", dir, "--token-auth-file", tokenFile,
		"--bind-address", "127.0.0.1", "--secure-port", api, "--advertise-address", "127.0.0.1", "--endpoint-reconciler-type", "none",
		"--service-account-issuer", "https://kubernetes.test", "--service-account-key-file", keyFile, "--service-account-signing-key-file", keyFile,
		"--service-cluster-ip-range", "10.96.0.0/24", "--allow-privileged"), syscall.SIGKILL)
	kubectl = func(args ...string) harness.Result {
		cmd := exec.Command("kubectl", append([]string{"--server", "https://127.0.0.1:" + api, "--token", token,
			"--certificate-authority", filepath.Join(dir, "apiserver.crt")}, args...)...)
		cmd.Env = []string{"HOME=" + dir}
		return harness.Exec(t, cmd)
	}
	harness.Eventually(t, func() error {
		// curl starts much faster than kubectl.
		if err := exec.Command("curl", "--fail", "--silent", "--cacert", filepath.Join(dir, "apiserver.crt"),
			"--oauth2-bearer", token, "https://127.0.0.1:"+api+"/readyz").Run(); err != nil {
			return errors.Join(errors.New("the API server is not ready"), err)
		}
		return nil
	})
	return kubectl
}

func TestDeploymentManifestsAreAcceptedByKubernetes(t *testing.T) {
	testsize.OnlyFull(t, "it starts a Kubernetes API server")
	needPrograms(t, "curl")
	kubectl := startKubernetes(t)
	kubectl("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", filepath.Join(harness.Root(t), "examples", "kubernetes")).OK(t)

	// What keeps sandboxes alive, as the server understood it.
	const pod, shared = "{.spec.template.spec", `.containers[0].volumeMounts[?(@.mountPropagation=="Bidirectional")].mountPath}`
	for _, c := range []struct{ object, fields, want string }{
		{"statefulset/server", "{.spec.replicas} {.spec.podManagementPolicy}", "3 Parallel"},
		{"daemonset/hostd", pod + ".hostPID} " + pod + ".hostNetwork} " + pod + shared, "true true /var/lib/warren-host"},
		{"daemonset/volumes", "{.spec.updateStrategy.type} " + pod + shared, "OnDelete /var/lib/warren-host"},
	} {
		wantEqual(t, fmt.Sprint(c.object, " ", c.fields), kubectl("get", "--namespace=warren", c.object, "--output=jsonpath="+c.fields).OK(t), c.want)
	}
}
