package bench

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/jsonfile"
)

const (
	nodePoll = 20 * time.Millisecond
	// logTail is how much of each node's log goes with an error.
	logTail = 1500
)

// nodeSet is one control plane, whose nodes are `warren server` processes. At first, the first leads.
type nodeSet struct {
	*simulation
	dir string
	all []*nodeProcess
	api *client.Client
	// hosts is nil until they have joined.
	hosts *simulatedHosts
}

type nodeProcess struct {
	dir    string
	cmd    *exec.Cmd
	exited chan struct{}
	at     struct{ API, Cluster, Metrics string }
}

func (c *simulation) newNodeSet(name string) *nodeSet {
	return &nodeSet{simulation: c, dir: filepath.Join(c.dataDir, name)}
}

func (s *nodeSet) dirOf(i int) string { return filepath.Join(s.dir, strconv.Itoa(i)) }

// launch starts a node, and returns once it says that it is ready.
func (s *nodeSet) launch(ctx context.Context, n *nodeProcess, flags ...string) error {
	if err := n.spawn(ctx, flags...); err != nil {
		return err
	}
	return s.awaitReady(ctx, n)
}

func (n *nodeProcess) spawn(ctx context.Context, flags ...string) error {
	self, err := os.Executable()
	if err = errors.Join(err, os.MkdirAll(n.dir, 0o700), os.RemoveAll(filepath.Join(n.dir, "addresses.json"))); err != nil {
		return err
	}
	log, err := os.OpenFile(n.dir+".log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	const anyPort = "127.0.0.1:0"
	cmd := exec.CommandContext(ctx, self, append([]string{
		"server", "--data-dir", n.dir, "--listen", anyPort, "--cluster-listen", anyPort, "--metrics-listen", anyPort, "--trust-tags", "24h",
	}, flags...)...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "WARREN_") })
	if cmd.Stderr = log; cmd.Start() != nil {
		return fmt.Errorf("cannot run %s server", self)
	}
	exited := make(chan struct{})
	n.cmd, n.exited = cmd, exited
	go func() { _ = cmd.Wait(); close(exited) }() // the log says why
	return nil
}

func (s *nodeSet) awaitReady(ctx context.Context, n *nodeProcess) error {
	return s.await(ctx, "a node is ready", func() bool {
		if jsonfile.Read(filepath.Join(n.dir, "addresses.json"), &n.at) != nil {
			return false
		}
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+n.at.Metrics+"/readyz", nil)
		res, err := http.DefaultClient.Do(req)
		return err == nil && res.Body.Close() == nil && res.StatusCode == http.StatusOK
	})
}

func (n *nodeProcess) kill() {
	if n.cmd != nil {
		_ = n.cmd.Process.Kill() // it may have exited
		<-n.exited
	}
}

func (s *nodeSet) add(ctx context.Context, flags ...string) error {
	s.all = append(s.all, &nodeProcess{dir: s.dirOf(len(s.all))})
	return s.launch(ctx, s.all[len(s.all)-1], flags...)
}

// start runs the first node, and points the hosts and the clients at it.
func (s *nodeSet) start(ctx context.Context) (err error) {
	if err := s.add(ctx); err != nil {
		return err
	}
	first := s.all[0]
	if s.hosts != nil {
		s.hosts.reportTo(first.at.Cluster)
		s.hosts.mute(false)
	}
	if s.key == "" {
		key, err := os.ReadFile(filepath.Join(first.dir, "admin.key"))
		if s.key = strings.TrimSpace(string(key)); err != nil {
			return err
		}
	}
	s.api, err = s.clientOf(first)
	return err
}

// clientOf returns a client that calls only that node, and repeats no call.
func (s *nodeSet) clientOf(n *nodeProcess) (*client.Client, error) {
	return client.New(client.Config{Endpoint: n.at.API, APIKey: s.key, HTTPClient: keepAlive(s.clients), MaxRetries: -1})
}

// addHosts joins the simulated hosts, waits until they are ready, and notes what the run is on.
func (s *nodeSet) addHosts(ctx context.Context) (*simulatedHosts, error) {
	s.say("joining %d simulated hosts", s.hostCount)
	token, err := s.api.CreateJoinToken(ctx, client.JoinTokenRequest{Role: "host"})
	if err != nil {
		return nil, err
	}
	hosts, err := joinHosts(ctx, s.hostCount, filepath.Join(s.dataDir, "hosts"), s.all[0].at.Cluster, token.Token)
	if err != nil {
		return nil, s.withLogs(err)
	}
	var listed []client.Host
	if err = s.awaitHosts(ctx); err == nil {
		listed, err = s.api.Hosts(ctx)
	}
	if err != nil {
		hosts.close()
		return nil, err
	}
	env := describe(listed[0], client.Template{})
	env.Arch, env.CPUCount, env.MemoryMB = runtime.GOARCH, runtime.NumCPU(), procField("meminfo", "MemTotal")>>10
	s.report.Environment = env
	return hosts, nil
}

// notePeakMemory adds each node's largest resident size so far to the series "peak_memory".
func (s *nodeSet) notePeakMemory() {
	for _, n := range s.all {
		s.report.add("peak_memory", unitMiB, float64(statusField(n.cmd.Process.Pid, "VmHWM"))/1024)
	}
}

// join adds an empty node, and returns the time until it has caught up and has a vote.
func (s *nodeSet) join(ctx context.Context) (time.Duration, error) {
	token, err := s.api.CreateJoinToken(ctx, client.JoinTokenRequest{Role: "node"})
	if err != nil {
		return 0, err
	}
	file := filepath.Join(s.dir, "node.token")
	if err := os.WriteFile(file, []byte(token.Token), 0o600); err != nil {
		return 0, err
	}
	began := time.Now()
	err = s.add(ctx, "--join", s.all[0].at.Cluster, "--join-token-file", file)
	return time.Since(began), err
}

// restartLeader kills the first node, and returns the time until it is ready again.
func (s *nodeSet) restartLeader(ctx context.Context) (time.Duration, error) {
	n := s.all[0]
	n.kill()
	began := time.Now()
	err := s.launch(ctx, n, "--cluster-listen", n.at.Cluster)
	return time.Since(began), err
}

func (s *nodeSet) awaitHosts(ctx context.Context) error {
	return s.await(ctx, "all hosts are ready", func() bool {
		time.Sleep(10 * nodePoll) // the listing is long
		hosts, _ := s.api.Hosts(ctx)
		return len(hosts) == s.hostCount && !slices.ContainsFunc(hosts, func(h client.Host) bool { return !h.Ready }) && s.api.Health(ctx) == nil
	})
}

func (s *nodeSet) await(ctx context.Context, what string, holds func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	for !holds() {
		for _, n := range s.all {
			select {
			case <-n.exited:
				return s.withLogs(errors.New("a node has exited"))
			default:
			}
		}
		if !await.Sleep(ctx, nodePoll) {
			return s.withLogs(fmt.Errorf("wait until %s: %w", what, ctx.Err()))
		}
	}
	return nil
}

// withLogs adds the end of each node's log to an error.
func (s *nodeSet) withLogs(err error) error {
	for i := 0; err != nil && i < len(s.all); i++ {
		log, _ := os.ReadFile(s.all[i].dir + ".log")
		err = fmt.Errorf("%w\nThe end of node %s's log:\n%s", err, filepath.Base(s.all[i].dir), log[max(0, len(log)-logTail):])
	}
	return err
}

// stop may be called twice.
func (s *nodeSet) stop() {
	if s.hosts != nil {
		s.hosts.close()
	}
	for _, n := range s.all {
		n.kill()
	}
	_ = os.RemoveAll(s.dir) // the run removes what is left
}
