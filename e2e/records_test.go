package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

// cpuClock reads a process's CPU clock, which is not where hostd gets its figures from.
func cpuClock(pid int) time.Duration {
	const scheduled = 2 // the kind of clock, in the lowest bits of its ID
	var now unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|scheduled), &now) // 0 for a process that has gone
	return time.Duration(now.Nano())
}

// keepBusy keeps the sandbox's CPU busy until one of the host's VMMs has used that much more time, and returns that VMM.
func keepBusy(t *testing.T, h *harness.Host, sb *harness.Sandbox, cpu time.Duration) (pid int) {
	before := map[int]time.Duration{}
	for _, p := range h.Processes() {
		if len(p.Cgroups) > 0 {
			before[p.PID] = cpuClock(p.PID)
		}
	}
	for {
		sb.Sh(t, "timeout 2 sh -c 'while :; do :; done'; true")
		for pid, was := range before {
			if cpuClock(pid)-was >= cpu {
				return pid
			}
		}
	}
}

func usageOf(t *testing.T, c *harness.Cluster, job string, window ...string) (u client.UsageItem) {
	t.Helper()
	harness.Eventually(t, func() error {
		var report client.UsageReport
		result := c.Warren(t, append([]string{"usage", "--by", "metadata.job", "--output", "json"}, window...)...)
		if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil || len(report.Missing) > 0 {
			return fmt.Errorf("warren usage says: %s", result.Stderr)
		}
		for _, item := range report.Items {
			if item.Key == job {
				u = item
			}
		}
		return nil
	})
	return u
}

func wantWithin5Percent(t *testing.T, what string, got, least, most float64) {
	t.Helper()
	if t.Logf("%s: %.2f, and the test measured %.2f to %.2f", what, got, least, most); got < 0.95*least || got > 1.05*most {
		t.Errorf("%s is off by more than 5%%", what)
	}
}

func TestRecordsAndUsageOfRealSandboxes(t *testing.T) {
	c := startCluster(t, harness.ClusterOptions{Hosts: 1})
	host := c.Hosts[0]
	create := func(job string) *harness.Sandbox {
		return c.Create(t, client.CreateSandboxRequest{Metadata: map[string]string{"job": job}, TimeoutSeconds: 3600})
	}

	// A harness sees its command fail, and at once deletes the sandbox.
	victim := create("rollout")
	victim.Sh(t, "echo before")
	exit, err := victim.Agent.Run(harness.Context(t), harness.Script("", "exec tail /dev/zero"), io.Discard, io.Discard)
	if must(t, err); exit.Code == 0 {
		t.Fatal("the command was not killed")
	}
	victim.Delete(t)
	wantKill := func() {
		t.Helper()
		log := c.Warren(t, "logs", "--metadata", "job=rollout", "--cause", "oom").OK(t)
		_, kill, _ := strings.Cut(log, "Process killed for lack of memory")
		if kill, _, _ = strings.Cut(kill, "\n"); !strings.Contains(kill, "tail /dev/zero") || strings.Count(log, "echo before") != 1 || !strings.Contains(log, "cause=deleted") || strings.Contains(log, "incomplete") {
			t.Errorf("the log is:\n%s", log)
		}
		r, err := c.Client.Record(harness.Context(t), victim.ID)
		if must(t, err); r.Commands != 2 || r.OOMKills < 1 || r.PeakMemoryMB < r.MemoryMB/2 || r.CPUSeconds == 0 {
			t.Errorf("the record is %+v", r)
		}
	}
	wantKill()

	// One job runs a command, and is paused at once.
	beforeCreate := time.Now()
	sleeper := create("sleeper")
	afterCreate := time.Now()
	sleeper.Sh(t, "head -c 8M /dev/urandom >~/data; sync; sleep 3")
	beforePause := time.Now()
	_, err = c.Client.Pause(harness.Context(t), sleeper.ID, client.PauseRequest{})
	must(t, err)
	afterPause := time.Now()

	// Another works before the window and inside it, through a crash of hostd and one of the leader.
	worker := create("worker")
	vmm := keepBusy(t, host, worker, 3*time.Second)
	since, cpuBefore := time.Now(), cpuClock(vmm)
	keepBusy(t, host, worker, 3*time.Second)
	host.KillHostd(t)
	host.StartHostd(t)
	leader := c.Leader(t)
	leader.Kill(t)
	leader.Start(t)
	c.AwaitWhole(t)
	keepBusy(t, host, worker, 3*time.Second)
	until, cpu := time.Now(), (cpuClock(vmm) - cpuBefore).Seconds()
	ran, window := until.Sub(since).Seconds(), []string{"--since", since.Format(time.RFC3339Nano), "--until", until.Format(time.RFC3339Nano)}
	wantUsage := func(when string) {
		t.Helper()
		u := usageOf(t, c, "worker", window...)
		wantWithin5Percent(t, when+", the worker's CPU seconds", u.CPUSeconds, cpu, cpu)
		wantWithin5Percent(t, when+", its sandbox-seconds", u.SandboxSeconds, ran, ran)
		wantWithin5Percent(t, when+", its MB-seconds", u.MemoryMBSeconds, ran*float64(worker.MemoryMB), ran*float64(worker.MemoryMB))
		u = usageOf(t, c, "sleeper")
		wantWithin5Percent(t, when+", the sleeper's sandbox-seconds", u.SandboxSeconds, beforePause.Sub(afterCreate).Seconds(), afterPause.Sub(beforeCreate).Seconds())
		// Its file is on its disk and in its page cache, and it has changed some more of its memory.
		if mib := math.Round(float64(u.StoredBytes) / (1 << 20)); mib < 16 || mib > float64(sleeper.MemoryMB)/2 {
			t.Errorf("the sleeper stores %v MiB", mib)
		}
	}
	wantUsage("while it runs")
	worker.Delete(t)

	for _, n := range c.Nodes {
		n.Kill(t)
	}
	for _, n := range c.Nodes {
		n.Start(t)
	}
	c.AwaitWhole(t)
	wantKill()
	wantUsage("after every node's restart")
	sleeper.Delete(t)
	if log := c.Warren(t, "logs", sleeper.ID).OK(t); strings.Count(log, "sleep 3") != 1 || !strings.Contains(log, "exitCode=0") || strings.Contains(log, "incomplete") {
		t.Errorf("the log of a sandbox that was paused and then deleted is:\n%s", log)
	}
}

func TestASandboxOfTheFirstReleaseGetsARecord(t *testing.T) {
	testsize.OnlyFull(t, "it builds the first release, and boots its guest")
	d := harness.Start(t, harness.Options{Bin: harness.ReleaseBin(t, harness.FirstRelease)})
	sb := d.Create(t, client.CreateSandboxRequest{TimeoutSeconds: 3600})
	_, err := d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{})
	must(t, err)
	d.Stop(t)
	d.Options.Bin = ""
	d.Resume(t)
	_, err = d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
	must(t, err)

	// Its agent is still the first release's.
	port := serveOnTheInternet(t, testnet.WebIP, func(http.ResponseWriter, *http.Request) {})
	sb.Sh(t, fmt.Sprintf("bash -c 'exec 3<>/dev/tcp/%s/%d'", testnet.WebIP, port))
	_, err = sb.Agent.Run(harness.Context(t), harness.Script("", "exec tail /dev/zero"), io.Discard, io.Discard)
	must(t, err)
	sb.Delete(t)
	log := d.Warren(t, "logs", sb.ID).OK(t)
	for _, want := range []string{"Sandbox resumed", "exitCode=0", "Process killed for lack of memory", fmt.Sprintf("Egress allowed tcp %s:%d", testnet.WebIP, port)} {
		if !strings.Contains(log, want) {
			t.Errorf("the log lacks %q:\n%s", want, log)
		}
	}
	if listing := d.Warren(t, "ls", "--all").OK(t); !strings.Contains(listing, "tail /dev/zero") {
		t.Errorf("the listing does not name the command that was killed:\n%s", listing)
	}
}
