package harness

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

// member is one machine of a Cluster.
type member struct {
	// Name is for people, and ID is the cluster's name for it.
	Name, ID string
	// Address is where it listens for other members.
	Address string
	DataDir string

	dir  string
	last int // byte of its addresses
	ns   *testnet.Namespace
	port *testnet.Port

	mu      sync.Mutex
	daemons map[string]*daemon
}

// daemon is a process that a test has started.
type daemon struct {
	cmd    *exec.Cmd
	exited chan struct{} // closed once cmd has ended
}

// launch has start run cmd, with its output added to a file.
func (d *daemon) launch(cmd *exec.Cmd, logPath string, start func() error) error {
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	d.cmd, d.exited = cmd, exited
	go func() { _ = cmd.Wait(); close(exited) }()
	return nil
}

func (c *Cluster) newMember(t testing.TB, kind, port string) *member {
	t.Helper()
	m := &member{last: firstAddress + len(c.members), daemons: map[string]*daemon{}}
	m.Name, m.Address = fmt.Sprint(kind, m.last), c.backIP(m.last)+":"+port
	m.dir = filepath.Join(c.dir, m.Name)
	m.DataDir = filepath.Join(m.dir, "data")
	ensure.NoError(t, os.MkdirAll(m.dir, 0o755))
	var err error
	m.ns, err = testnet.NewNamespace()
	ensure.NoError(t, err)
	c.members = append(c.members, m)
	m.port, err = c.back.Attach(m.ns, "back", c.backIP(m.last)+"/24")
	ensure.NoError(t, err)
	return m
}

// Partition cuts the machine off from the other nodes and hosts, and from the store. Packets vanish.
func (m *member) Partition(t testing.TB) {
	t.Helper()
	ensure.NoError(t, m.port.Cut())
}

// Heal ends a partition.
func (m *member) Heal(t testing.TB) {
	t.Helper()
	ensure.NoError(t, m.port.Mend())
}

// Log returns all that the machine's daemons have printed, across restarts.
func (m *member) Log() string {
	data, _ := os.ReadFile(filepath.Join(m.dir, "log"))
	return string(data)
}

func (m *member) start(t testing.TB, name string, env []string, program string, args ...string) {
	t.Helper()
	if m.running(name) {
		t.Fatalf("%s runs on %s already", name, m.Name)
	}
	d, cmd := new(daemon), exec.Command(program, args...)
	cmd.Env = slices.Concat(os.Environ(), []string{smallImageMemory, instanceVariable(m.dir)}, env)
	ensure.NoError(t, d.launch(cmd, filepath.Join(m.dir, "log"), func() error { return m.ns.Do(cmd.Start) }))
	m.mu.Lock()
	defer m.mu.Unlock()
	m.daemons[name] = d
}

func (m *member) daemon(name string) *daemon {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.daemons[name]
}

func (m *member) running(name string) bool {
	d := m.daemon(name)
	if d == nil {
		return false
	}
	select {
	case <-d.exited:
		return false
	default:
		return true
	}
}

// end signals a daemon, if it runs, and waits until it has exited.
func (m *member) end(t testing.TB, name string, signal syscall.Signal) {
	t.Helper()
	if d := m.daemon(name); d != nil {
		_ = d.cmd.Process.Signal(signal) // fails only if it has exited
		select {
		case <-d.exited:
		case <-Context(t).Done():
			t.Fatalf("%s on %s did not end on %v", name, m.Name, signal)
		}
	}
}

func (m *member) killAll(t testing.TB) {
	t.Helper()
	for _, name := range []string{"server", "hostd", "volumes"} {
		m.end(t, name, syscall.SIGKILL)
	}
}

// Node is a machine that runs `warren server`.
type Node struct {
	*member
	// Endpoint is its API's, and Client calls only that.
	Endpoint string
	Client   *client.Client

	warren string
	args   []string
}

// NewNode prepares a machine for a node, and starts nothing.
func (c *Cluster) NewNode(t testing.TB) *Node {
	t.Helper()
	n := &Node{member: c.newMember(t, "node", "8001"), warren: c.warren}
	_, err := c.front.Attach(n.ns, "front", c.frontIP(n.last)+"/24")
	ensure.NoError(t, err)
	listen := c.frontIP(n.last) + ":8000"
	n.Endpoint = "http://" + listen
	n.args = append([]string{"server", "--data-dir", n.DataDir, "--listen", listen, "--cluster-listen", n.Address}, c.opts.ServerArgs...)
	return n
}

// Start returns once the node serves. It may know of no leader yet.
func (n *Node) Start(t testing.TB) {
	t.Helper()
	addresses := filepath.Join(n.DataDir, "addresses.json")
	_ = os.Remove(addresses)
	n.start(t, "server", nil, n.warren, n.args...)
	Eventually(t, func() error {
		if !n.Running() {
			t.Fatalf("%s has exited:\n%s", n.Name, tail(n.Log()))
		}
		var at struct{ Node string }
		err := jsonfile.Read(addresses, &at)
		if n.ID == "" {
			n.ID = at.Node
		}
		return err
	})
}

// Running reports whether the node's process is running.
func (n *Node) Running() bool { return n.running("server") }

// Kill is kill -9.
func (n *Node) Kill(t testing.TB) {
	t.Helper()
	n.end(t, "server", syscall.SIGKILL)
}

// Stop shuts the node down with SIGTERM.
func (n *Node) Stop(t testing.TB) {
	t.Helper()
	n.end(t, "server", syscall.SIGTERM)
}

// Host is a machine that runs hostd and a storage server.
type Host struct {
	*member
	// Args is the command line of hostd's next start.
	Args []string

	hostd, cgroupParent string
	storeEnv            []string
}

// NewHost prepares a machine for a host that has no join token, and starts nothing.
func (c *Cluster) NewHost(t testing.TB) *Host {
	t.Helper()
	h := &Host{member: c.newMember(t, "host", "8002"), hostd: Bin(t, "warren-hostd"), storeEnv: c.storeEnv}
	h.cgroupParent = fmt.Sprintf("%s/%d-%s", testnet.CgroupParent(), c.number, h.Name)
	h.Args = append([]string{
		"--data-dir", h.DataDir, "--server", c.clusterAddresses(), "--listen", h.Address, "--store", c.Store.URL("cluster"),
		"--vmm", VMM(), "--cgroup-parent", h.cgroupParent, "--dns", testnet.DNSIP, "--spare-slots", "1",
	}, c.opts.HostArgs...)
	return h
}

// Start starts the storage server and hostd, and does not wait for them.
func (h *Host) Start(t testing.TB) {
	t.Helper()
	h.start(t, "volumes", h.storeEnv, h.hostd, "volumes", "--data-dir", h.DataDir)
	h.StartHostd(t)
}

// StartHostd starts hostd alone, and does not wait for it.
func (h *Host) StartHostd(t testing.TB) {
	t.Helper()
	h.start(t, "hostd", nil, h.hostd, h.Args...)
}

// HostdRunning reports whether hostd's process is running.
func (h *Host) HostdRunning() bool { return h.running("hostd") }

// KillHostd is kill -9 of hostd alone. Its VMs run on.
func (h *Host) KillHostd(t testing.TB) {
	t.Helper()
	h.end(t, "hostd", syscall.SIGKILL)
}

// StopHostd sends hostd SIGTERM, and waits. Its VMs run on.
func (h *Host) StopHostd(t testing.TB) {
	t.Helper()
	h.end(t, "hostd", syscall.SIGTERM)
}

// StopVolumes sends the storage server SIGTERM, and waits.
func (h *Host) StopVolumes(t testing.TB) {
	t.Helper()
	h.end(t, "volumes", syscall.SIGTERM)
}

// Pause runs `warren-hostd pause` on the machine, as the storage server's unit does when it stops.
func (h *Host) Pause(t testing.TB) Result {
	t.Helper()
	cmd := exec.CommandContext(Context(t), h.hostd, append([]string{"pause"}, h.Args...)...)
	var stderr strings.Builder
	cmd.Env, cmd.Stderr = append(os.Environ(), instanceVariable(h.dir)), &stderr
	ensure.NoError(t, h.ns.Do(cmd.Start))
	_ = cmd.Wait() // the result has the exit code
	return Result{Code: cmd.ProcessState.ExitCode(), Stderr: stderr.String()}
}

// Processes lists the host's daemons and VMMs.
func (h *Host) Processes() []Process { return processes(h.dir, h.cgroupParent) }

// Kill is kill -9 of every process of the host. Its disk stays.
func (h *Host) Kill(t testing.TB) {
	t.Helper()
	h.KillHostd(t)
	Eventually(t, func() (err error) {
		for _, p := range h.Processes() {
			_ = syscall.Kill(p.PID, syscall.SIGKILL)
			err = errors.Join(err, fmt.Errorf("%s still has process %d, %s", h.Name, p.PID, p.Name))
		}
		return err
	})
	h.killAll(t)
	for _, path := range slices.Backward(mounts(h.dir)) {
		_ = syscall.Unmount(path, syscall.MNT_DETACH)
	}
}
