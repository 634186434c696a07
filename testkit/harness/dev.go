package harness

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

// Options change an instance.
type Options struct {
	// Args are added to the command line of `warren dev`.
	Args []string
	// Env holds NAME=value pairs for it and its children.
	Env []string
	// Bin, if set, is a directory of other programs to run, such as an earlier release's.
	Bin string
}

// Instance is a Warren as its users see it.
type Instance struct {
	// Endpoint and APIKey are what `warren env` prints.
	Endpoint, APIKey string
	Client           *client.Client

	warren, dir string
	exports     []string
	running     func() bool
}

// Dev is one `warren dev`. Its address, key and client stay the same across restarts.
type Dev struct {
	Instance
	// Options apply to the next start.
	Options Options
	// DataDir holds server/, host/ and store/.
	DataDir string
	// CgroupParent is the relative cgroup path that holds the sandboxes.
	CgroupParent string

	listen string
	daemon // its cmd is nil while the instance is stopped
}

var instances atomic.Int32

func newDev(t testing.TB, opts Options) *Dev {
	t.Helper()
	testnet.Require(t)
	Bin(t, "warren-hostd")
	Bin(t, "warren-guest")
	n := int(instances.Add(1))
	dir := filepath.Join(testnet.Dir(), fmt.Sprint(n))
	d := &Dev{
		Instance:     Instance{warren: Bin(t, "warren"), dir: dir},
		Options:      opts,
		DataDir:      filepath.Join(dir, "data"),
		CgroupParent: fmt.Sprintf("%s/%d", testnet.CgroupParent(), n),
		// The network is the tests' own, and ports that the kernel picks are higher.
		listen: net.JoinHostPort("127.0.0.1", fmt.Sprint(18000+n)),
	}
	d.running = func() bool { return d.cmd != nil }
	return d
}

// Start runs an instance for one test, and returns once `base` can start. It costs a cold boot,
// so prefer Shared. The test fails if the instance leaves a process or a mount when it stops.
func Start(t testing.TB, opts Options) *Dev {
	t.Helper()
	d := newDev(t, opts)
	d.showLogOnFailure(t)
	t.Cleanup(func() {
		if err := d.stop(); err != nil {
			t.Error(err)
			return
		}
		_ = os.RemoveAll(d.DataDir)
	})
	d.Resume(t)
	return d
}

var shared struct {
	sync.Mutex
	dev *Dev
	err error
}

// Shared returns the instance that a package's tests share. A test that uses it must remove what
// it creates and give it names of its own. Only one that is not parallel may restart it.
func Shared(t testing.TB) *Dev {
	t.Helper()
	shared.Lock()
	defer shared.Unlock()
	if shared.dev == nil {
		shared.dev = newDev(t, Options{})
	}
	shared.dev.showLogOnFailure(t)
	if shared.err == nil && shared.dev.cmd == nil {
		shared.err = shared.dev.start()
	}
	if shared.err != nil {
		t.Fatalf("the shared instance: %v", shared.err)
	}
	return shared.dev
}

func stopShared() error {
	if shared.dev == nil {
		return nil
	}
	if err := shared.dev.stop(); err != nil {
		return fmt.Errorf("%w\n%s", err, tail(shared.dev.Log()))
	}
	return nil
}

// Stop ends the instance as Ctrl-C would, and checks that it left no process or mount.
func (d *Dev) Stop(t testing.TB) {
	t.Helper()
	ensure.NoError(t, d.stop())
}

// Resume starts a stopped instance on the same data, and returns once `base` can start.
func (d *Dev) Resume(t testing.TB) {
	t.Helper()
	ensure.NoError(t, d.start())
}

// Restart is Stop and then Resume.
func (d *Dev) Restart(t testing.TB) {
	t.Helper()
	d.Stop(t)
	d.Resume(t)
}

func (d *Dev) start() error {
	if d.cmd != nil {
		return errors.New("warren dev is running already")
	}
	if err := os.MkdirAll(d.crashpoints(), 0o755); err != nil {
		return err
	}
	args := []string{"dev", "--data-dir", d.DataDir, "--listen", d.listen, "--vmm", VMM()}
	cmd := exec.Command(filepath.Join(cmp.Or(d.Options.Bin, filepath.Dir(d.warren)), "warren"), append(args, d.Options.Args...)...)
	cmd.Env = slices.Concat(os.Environ(), []string{
		"WARREN_CGROUP_PARENT=" + d.CgroupParent,
		"WARREN_DNS=" + testnet.DNSIP,
		smallImageMemory,
		crashpoint.Variable + "=" + d.crashpoints(),
		instanceVariable(d.dir),
	}, d.Options.Env)
	if err := d.launch(cmd, d.logPath(), cmd.Start); err != nil {
		return fmt.Errorf("start warren dev: %w", err)
	}
	if err := d.awaitHealth(); err != nil {
		return err
	}
	return d.readEnv()
}

func (d *Dev) awaitHealth() error {
	web := &http.Client{Timeout: waitLimit(), Transport: &http.Transport{DisableKeepAlives: true}}
	// The first start converts the image and boots it.
	timeout := time.After(2 * waitLimit())
	for {
		res, err := web.Get("http://" + d.listen + "/health")
		if err == nil {
			reason := make([]byte, 1024)
			n, _ := res.Body.Read(reason)
			_ = res.Body.Close()
			if res.StatusCode == http.StatusOK {
				return nil
			}
			err = fmt.Errorf("%s: %s", res.Status, reason[:n])
		}
		select {
		case <-d.exited:
			return fmt.Errorf("warren dev ended before it was healthy: %s", d.cmd.ProcessState)
		case <-timeout:
			return fmt.Errorf("warren dev did not become healthy: %w", err)
		case <-time.After(Scale(100 * time.Millisecond)):
		}
	}
}

// readEnv evaluates the output of `warren env` in a shell, as a user would.
func (d *Dev) readEnv() error {
	cmd := exec.Command("/bin/sh", "-ec", `lines=$("$0" env --data-dir "$1"); eval "$lines"; /usr/bin/env -0`, d.warren, d.DataDir)
	var stderr strings.Builder
	cmd.Env, cmd.Stderr = []string{}, &stderr
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("warren env: %w: %s", err, &stderr)
	}
	var exports []string
	values := map[string]string{}
	for pair := range strings.SplitSeq(string(out), "\x00") {
		if name, value, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "WARREN_") || strings.HasPrefix(name, "E2B_") {
			exports, values[name] = append(exports, pair), value
		}
	}
	endpoint, key := values["WARREN_ENDPOINT"], values["WARREN_API_KEY"]
	if d.Client != nil {
		if endpoint != d.Endpoint || key != d.APIKey {
			return errors.New("warren env prints another endpoint or key after a restart")
		}
		return nil
	}
	d.exports, d.Endpoint, d.APIKey = exports, endpoint, key
	d.Client, err = client.New(client.Config{Endpoint: endpoint, APIKey: key})
	return err
}

// Env returns what `warren env` exports, as NAME=value pairs.
func (d *Instance) Env() []string { return slices.Clone(d.exports) }

func (d *Dev) stop() (err error) {
	if d.cmd == nil {
		return nil
	}
	_ = d.cmd.Process.Signal(syscall.SIGINT)
	select {
	case <-d.exited:
		if !d.cmd.ProcessState.Success() {
			err = fmt.Errorf("warren dev ended with %s", d.cmd.ProcessState)
		}
	case <-time.After(waitLimit()):
		err = errors.New("warren dev did not end on SIGINT")
		_ = d.cmd.Process.Kill()
		<-d.exited
	}
	d.cmd = nil
	http.DefaultClient.CloseIdleConnections()
	return errors.Join(err, d.removeLeaks())
}

// shownLogLines bounds what a failed test shows of the log.
const shownLogLines = 150

func (d *Dev) logPath() string { return filepath.Join(d.dir, "dev.log") }

// Log returns all that the instance and its children have printed, across restarts.
func (d *Dev) Log() string {
	data, _ := os.ReadFile(d.logPath())
	return string(data)
}

func (d *Dev) showLogOnFailure(t testing.TB) {
	from := len(d.Log())
	t.Cleanup(func() { showLog(t, "warren dev", d.Log()[from:]) })
}

// showLog shows the end of a log if the test has failed, or all of it on request.
func showLog(t testing.TB, of, log string) {
	if os.Getenv("WARREN_TEST_LOG") == "1" {
		t.Logf("%s printed:\n%s", of, log)
	} else if t.Failed() {
		t.Logf("%s printed:\n%s", of, tail(log))
	}
}

func tail(log string) string {
	lines := strings.Split(log, "\n")
	return strings.Join(lines[max(0, len(lines)-shownLogLines):], "\n")
}
