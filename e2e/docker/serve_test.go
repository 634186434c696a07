package docker

import (
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
)

// awaitCount sends bytes that are not HTTP to a server that answers, after their end, how many there were.
func awaitCount(t *testing.T, address string) {
	t.Helper()
	harness.Eventually(t, func() error {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			return err
		}
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(harness.Scale(time.Minute)))
		_, _ = conn.Write(make([]byte, 100_000)) // a failure shows in the reply
		_ = conn.(*net.TCPConn).CloseWrite()
		if reply, err := io.ReadAll(conn); string(reply) != "100000\n" {
			return fmt.Errorf("the server at %s answered %q, %v", address, reply, err) //nolint:errorlint // it may be nil
		}
		return nil
	})
}

func TestAKilledEndpointLosesNoContainerAndNoPort(t *testing.T) {
	e, image := startEndpoint(t, client.RoleUser), busybox(t)
	wantEqual(t, "the socket's mode", ensure.Value(os.Stat(e.socket)).Mode().Perm(), 0o600)
	wantFailure(t, e.Warren(t, "docker", "serve", "--socket", e.socket), "another program serves")

	e.docker(t, "run", "-d", "--name", "server", "-l", "job=7", "-p", "7000", image, "nc", "-ll", "-p", "7000", "-e", "wc", "-c").OK(t)
	address := e.docker(t, "port", "server", "7000").OK(t)
	if !strings.HasPrefix(address, "127.0.0.1:") {
		t.Fatalf("the port is at %q", address)
	}
	awaitCount(t, address)
	wantFailure(t, e.docker(t, "run", "--name", "rival", "-p", address+":80", image, "sh", "-c", "echo done; exit 4"), "port is already allocated")
	wantFailure(t, e.docker(t, "run", "-p", "53:53/udp", image, "true"), "53/udp")
	wantFailure(t, e.docker(t, "run", "-p", "192.0.2.1:80:80", image, "true"), "loopback")

	e.kill()
	e.start(t)
	wantEqual(t, "the containers", e.docker(t, "ps", "-a", "--format", `{{.Names}} {{.State}} {{.Label "job"}}`).OK(t), "rival created \nserver running 7")
	awaitCount(t, address)
	wantEqual(t, "the image", e.docker(t, "images", "--format", "{{.Repository}}:{{.Tag}}", image).OK(t), image)

	e.docker(t, "kill", "server").OK(t)
	wantEqual(t, "a container that takes the port over", e.docker(t, "start", "-a", "rival"), harness.Result{Code: 4, Stdout: "done\n"})
}

func TestRunRemovesOnlyWhatItsCommandLeft(t *testing.T) {
	e, image := startEndpoint(t, client.RoleUser), busybox(t)
	e.docker(t, "create", "--name", "earlier", image, "true").OK(t)
	sandbox := e.Create(t, client.CreateSandboxRequest{Template: image})

	got := e.Warren(t, "docker", "run", "--", "sh", "-c", `docker run -d --name mine $0 sleep 3600 >&2 && docker ps -a --format '{{.Names}}'; exit 9`, image)
	if got.Code != 9 || got.Stdout != "mine\nearlier\n" {
		t.Errorf("got %+v", got)
	}
	wantEqual(t, "the containers afterwards", e.docker(t, "ps", "-a", "--format", "{{.Names}}").OK(t), "earlier")
	sandbox.Sh(t, "true")
}
