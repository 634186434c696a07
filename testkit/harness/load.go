package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	loadWorkers = 2
	// keptPerWorker is how many sandboxes a worker keeps, so that each fault finds older ones, running
	// and paused.
	keptPerWorker = 2
	loadInterval  = 250 * time.Millisecond
	// stepTimeout only keeps a worker from waiting out a partition. A step that exceeds it has an
	// unknown outcome, which the checker allows for.
	stepTimeout = 20 * time.Second

	// tallyScript adds a line to a file in memory and to one on disk, and prints their lengths.
	tallyScript = "echo >> /dev/shm/tally; echo >> /home/user/tally; exec wc -l /dev/shm/tally /home/user/tally"
)

// Load is a steady stream of creates, commands, pauses, resumes and deletes, and the checker of what
// the cluster says to them. Calls may fail, as they will under a fault. What may not happen is that
//
//   - a sandbox whose create was acknowledged is missing or has ended, unless AllowLoss excuses it;
//   - a sandbox whose delete was acknowledged is listed, found or reached;
//   - a sandbox's tally is wrong. Each command adds one to it, through another node than the last. So
//     lost memory, a lost disk, an older capture and a second reachable copy all repeat a number.
type Load struct {
	t        testing.TB
	cluster  *Cluster
	nodes    []*Node
	template string
	stop     func()

	mu        sync.Mutex
	sandboxes []*tracked
	lostHosts map[string]bool
	// done counts the steps that succeeded, by kind.
	done   map[string]int
	failed int
	turn   int
}

// tracked is what the cluster has promised about one sandbox. One worker owns it.
type tracked struct {
	client.Sandbox
	// tally is the last number that a command printed. unanswered counts the commands that got no
	// reply, and so may or may not have run.
	tally, unanswered int
	// durable says that it is paused, and was reported as durable.
	durable bool
	// deleting is set before a delete is sent, and gone once it is deleted or excused.
	deleting, gone bool
}

// StartLoad runs a load on a template's sandboxes until Check. It returns once the load is under way.
func (c *Cluster) StartLoad(t testing.TB, template string) *Load {
	t.Helper()
	l := &Load{t: t, cluster: c, nodes: slices.Clone(c.Nodes), template: template, lostHosts: map[string]bool{}, done: map[string]int{}}
	stopping, stop := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	l.stop = func() { stop(); workers.Wait() }
	t.Cleanup(l.stop)
	for range loadWorkers {
		workers.Go(func() { l.work(stopping) })
	}
	l.AwaitProgress(t)
	return l
}

// AllowLoss excuses the end, as a platform's fault, of sandboxes that ran on the host, or were paused
// there and not reported as durable. Call it before the fault.
func (l *Load) AllowLoss(h *Host) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lostHosts[h.ID] = true
}

// AwaitProgress waits until each kind of step has succeeded once more.
func (l *Load) AwaitProgress(t testing.TB) {
	t.Helper()
	counts := func() map[string]int {
		l.mu.Lock()
		defer l.mu.Unlock()
		return maps.Clone(l.done)
	}
	before := counts()
	eventuallyWithin(t, 2*waitLimit(), func() error {
		now := counts()
		for _, kind := range []string{"create", "command", "pause", "resume", "delete"} {
			if now[kind] == before[kind] {
				return fmt.Errorf("no %s has succeeded", kind)
			}
		}
		return nil
	})
}

// step runs one call and counts it.
func (l *Load) step(kind string, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), stepTimeout)
	defer cancel()
	err := f(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil {
		l.done[kind]++
	} else {
		l.failed++
	}
	return err
}

func (l *Load) nextNode() *Node {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.turn++
	return l.nodes[l.turn%len(l.nodes)]
}

// work ends each round with a new sandbox paused, the one before it running, and the oldest deleted.
func (l *Load) work(stopping context.Context) {
	var kept []*tracked
	for round := 0; stopping.Err() == nil; round++ {
		for _, sb := range kept {
			if l.resume(sb) == nil {
				_ = l.command(sb, l.nextNode())
			}
		}
		kept = slices.DeleteFunc(kept, func(sb *tracked) bool { return sb.gone })
		if len(kept) >= keptPerWorker && l.delete(kept[0]) == nil {
			kept = kept[1:]
		}
		if len(kept) < keptPerWorker {
			if sb := l.create(); sb != nil {
				kept = append(kept, sb)
				_ = l.command(sb, l.nextNode())
				l.pause(sb, round%2 == 0)
			}
		}
		await.Sleep(stopping, loadInterval)
	}
}

func (l *Load) create() *tracked {
	sb := &tracked{}
	if l.step("create", func(ctx context.Context) (err error) {
		sb.Sandbox, err = l.cluster.Client.CreateSandbox(ctx, client.CreateSandboxRequest{
			Template: l.template, TimeoutSeconds: 3600, Metadata: map[string]string{"load": l.t.Name()},
		})
		return err
	}) != nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sandboxes = append(l.sandboxes, sb)
	return sb
}

func (l *Load) pause(sb *tracked, quick bool) {
	_ = l.step("pause", func(ctx context.Context) error {
		paused, err := l.cluster.Client.Pause(ctx, sb.ID, client.PauseRequest{Quick: quick})
		sb.durable = paused.Durable || err == nil && !quick
		return err
	})
}

// resume resumes a sandbox, after checking that it is not lost and that a durable pause has held.
func (l *Load) resume(sb *tracked) error {
	if sb.deleting {
		return errors.New("it is being deleted")
	}
	return l.step("resume", func(ctx context.Context) error {
		now, err := l.cluster.Client.Sandbox(ctx, sb.ID)
		if errors.Is(err, client.ErrNotFound) || now.State == client.SandboxEnded {
			l.lost(sb, now)
			return errors.New("it is lost")
		} else if err != nil {
			return err
		}
		if sb.durable && (now.State != client.SandboxPaused || !now.Durable) {
			l.t.Errorf("sandbox %s was paused and durable, and is now %+v", sb.ID, now)
		}
		sb.durable = false
		_, err = l.cluster.Client.Resume(ctx, sb.ID, client.ResumeRequest{TimeoutSeconds: 3600})
		return err
	})
}

func (l *Load) lost(sb *tracked, now client.Sandbox) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if sb.gone = true; now.End == nil || now.End.Cause != "platform" || sb.durable || !l.lostHosts[now.Host] {
		l.t.Errorf("sandbox %s (durable: %t) is lost: its host was %q, and its end is %+v", sb.ID, sb.durable, now.Host, now.End)
	}
	l.done["excused loss"]++
}

func agentVia(n *Node, sb client.Sandbox) envd.Client {
	base, header := n.Client.Gateway(sb, client.AgentPort)
	return envd.Client{Base: base, Header: header}
}

func (l *Load) command(sb *tracked, via *Node) error {
	return l.step("command", func(ctx context.Context) error {
		var out strings.Builder
		exit, err := agentVia(via, sb.Sandbox).Run(ctx, Script("", tallyScript), &out, &out)
		if err != nil {
			sb.unanswered++
			return err
		}
		var memory, disk int
		_, err = fmt.Sscanf(strings.Join(strings.Fields(out.String()), " "), "%d /dev/shm/tally %d", &memory, &disk)
		if err != nil || exit.Code != 0 || min(memory, disk) <= sb.tally || max(memory, disk) > sb.tally+1+sb.unanswered {
			l.t.Errorf("sandbox %s had the tally %d and %d unanswered commands, and through %s it printed %q", sb.ID, sb.tally, sb.unanswered, via.Name, &out)
		}
		// An unanswered command that the tally does not show yet may still run.
		sb.tally, sb.unanswered = min(memory, disk), max(0, sb.tally+1+sb.unanswered-min(memory, disk))
		return nil
	})
}

func (l *Load) delete(sb *tracked) error {
	err := l.step("delete", func(ctx context.Context) error {
		inDoubt := sb.deleting
		sb.deleting = true
		err := l.cluster.Client.DeleteSandbox(ctx, sb.ID)
		if !errors.Is(err, client.ErrNotFound) {
			return err
		} else if !inDoubt {
			l.lost(sb, client.Sandbox{})
		}
		return nil
	})
	if sb.gone = err == nil; sb.gone {
		_ = l.checkGone(sb, l.nextNode(), time.Second)
	}
	return err
}

// checkGone fails the test if the sandbox is back. Its error says that the node could not tell.
func (l *Load) checkGone(sb *tracked, via *Node, wait time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), wait)
	defer cancel()
	if agentVia(via, sb.Sandbox).Health(ctx) == nil {
		l.t.Errorf("sandbox %s is gone, and answers through %s", sb.ID, via.Name)
	}
	now, err := via.Client.Sandbox(ctx, sb.ID)
	if err == nil && (sb.deleting || now.State != client.SandboxEnded) {
		l.t.Errorf("sandbox %s is gone, and %s says that it is %s", sb.ID, via.Name, now.State)
	} else if !errors.Is(err, client.ErrNotFound) {
		return err
	}
	return nil
}

// Check ends the load, and checks each of its sandboxes through every node. It leaves none of
// the load's sandboxes. Every node must be up, and the cluster able to serve.
func (l *Load) Check(t testing.TB) {
	t.Helper()
	l.stop()
	t.Logf("the load made the steps %v, and %d failed", l.done, l.failed)
	for _, sb := range l.sandboxes {
		for _, n := range l.nodes {
			Eventually(t, func() error {
				switch {
				case sb.gone:
					return l.checkGone(sb, n, stepTimeout)
				case sb.deleting:
					return l.delete(sb)
				}
				if err := l.resume(sb); err != nil {
					return err
				}
				return l.command(sb, n)
			})
		}
	}
	// A create that failed may have made a sandbox all the same. No VM may be left over after that.
	Eventually(t, func() error {
		ctx := Context(t)
		page, err := l.cluster.Client.Sandboxes(ctx, client.SandboxFilter{})
		var wanted, vms int
		for _, listed := range page.Items {
			if slices.ContainsFunc(l.sandboxes, func(sb *tracked) bool { return sb.gone && sb.ID == listed.ID }) {
				t.Fatalf("sandbox %s is gone, and is listed as %s", listed.ID, listed.State)
			} else if listed.Metadata["load"] == l.t.Name() {
				err = cmp.Or(err, l.cluster.Client.DeleteSandbox(ctx, listed.ID))
			} else if listed.State == client.SandboxRunning {
				wanted++
			}
		}
		pools, noPools := l.cluster.Client.Pools(ctx)
		for _, p := range pools {
			wanted += p.Status.Ready
		}
		hosts, noHosts := l.cluster.Client.Hosts(ctx)
		for _, h := range hosts {
			if h.Ready {
				vms += h.Sandboxes
			}
		}
		if err = cmp.Or(err, noPools, noHosts); err == nil && vms != wanted {
			err = fmt.Errorf("the hosts run %d VMs for %d sandboxes", vms, wanted)
		}
		return err
	})
}

// LogRecovery waits until the cluster serves again, and logs how long after a fault it first
// acknowledged a change, and first ran a command in a new sandbox. It calls the given nodes, or all.
func (c *Cluster) LogRecovery(t testing.TB, fault time.Time, via ...*Node) {
	t.Helper()
	if len(via) == 0 {
		via = c.Nodes
	}
	var turn int
	attempt := func(f func(context.Context, *Node) error) time.Duration {
		Eventually(t, func() error {
			turn++
			return f(Context(t), via[turn%len(via)])
		})
		return time.Since(fault).Round(10 * time.Millisecond)
	}
	changed := attempt(func(ctx context.Context, n *Node) error {
		_, err := n.Client.CreateJoinToken(ctx, client.JoinTokenRequest{Role: "host", TTLSeconds: 1})
		return err
	})
	var sb client.Sandbox
	attempt(func(ctx context.Context, n *Node) (err error) {
		sb, err = n.Client.CreateSandbox(ctx, client.CreateSandboxRequest{Metadata: map[string]string{"recovery": t.Name()}})
		return err
	})
	ran := attempt(func(ctx context.Context, n *Node) error {
		_, err := agentVia(n, sb).Run(ctx, Script("", ":"), nil, nil)
		return err
	})
	attempt(func(ctx context.Context, n *Node) error {
		if err := n.Client.DeleteSandbox(ctx, sb.ID); !errors.Is(err, client.ErrNotFound) {
			return err
		}
		return nil
	})
	t.Logf("recovery: a change was acknowledged after %v, and a new sandbox ran a command after %v", changed, ran)
}
