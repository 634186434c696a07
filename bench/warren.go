package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http/httptest"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/imagetest"
)

// firstCommand goes through a login shell, as every command of E2B's SDKs does.
const firstCommand = "echo ready"

func (r *run) create(ctx context.Context) (client.Sandbox, error) {
	return r.api.CreateSandbox(ctx, client.CreateSandboxRequest{Template: r.template.ID, TimeoutSeconds: lifetimeSeconds})
}

// withSandbox gives f a new sandbox that has run script, and deletes it afterwards.
func (r *run) withSandbox(ctx context.Context, script string, f func(client.Sandbox) error) error {
	sb, err := r.create(ctx)
	if err != nil {
		return err
	}
	if _, err = r.command(ctx, sb, script); err == nil {
		err = f(sb)
	}
	return errors.Join(err, r.api.DeleteSandbox(ctx, sb.ID))
}

func (r *run) agent(sb client.Sandbox) envd.Client {
	base, header := r.api.Gateway(sb, client.AgentPort)
	return envd.Client{HTTP: r.cluster.HTTP, Base: base, Header: header}
}

// execute runs a script to its end, and fails unless its exit code is zero.
func (r *run) execute(ctx context.Context, sb client.Sandbox, script string, stdout io.Writer) error {
	var stderr tail
	exit, err := r.agent(sb).Run(ctx, envd.Shell(script), stdout, &stderr)
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("%s: %s", exit.Status, stderr.String())
	}
	if err != nil {
		return fmt.Errorf("run %.80q: %w", script, err)
	}
	return nil
}

// command runs a script to its end, and returns the time at which its first output arrived.
func (r *run) command(ctx context.Context, sb client.Sandbox, script string) (time.Time, error) {
	var stdout arrivals
	if err := r.execute(ctx, sb, script, &stdout); err != nil {
		return time.Time{}, err
	}
	if len(stdout.times) == 0 {
		return time.Time{}, fmt.Errorf("run %q: no output", script)
	}
	return stdout.times[0], nil
}

// output runs a script to its end, and returns what it printed.
func (r *run) output(ctx context.Context, sb client.Sandbox, script string) (string, error) {
	var stdout strings.Builder
	err := r.execute(ctx, sb, script, &stdout)
	return stdout.String(), err
}

// until polls done until it is true or fails. It is for use between timed steps.
func until(ctx context.Context, what string, done func() (bool, error)) error {
	for {
		began := time.Now()
		if ok, err := done(); ok || err != nil {
			return err
		}
		if !await.Sleep(ctx, await.PollInterval(time.Since(began))) {
			return fmt.Errorf("wait for %s: %w", what, ctx.Err())
		}
	}
}

// arrivals notes when output comes.
type arrivals struct {
	mu    sync.Mutex
	times []time.Time
}

func (a *arrivals) Write(p []byte) (int, error) {
	now := time.Now()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.times = append(a.times, now)
	return len(p), nil
}

// since says whether any output came after t.
func (a *arrivals) since(t time.Time) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.times) > 0 && a.times[len(a.times)-1].After(t)
}

// longestGap returns the longest silence that overlaps the time from one instant to another.
func (a *arrivals) longestGap(from, to time.Time) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	var longest time.Duration
	for i := 1; i < len(a.times); i++ {
		if a.times[i].After(from) && a.times[i-1].Before(to) {
			longest = max(longest, a.times[i].Sub(a.times[i-1]))
		}
	}
	return longest
}

// tail keeps the end of what is written to it.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, p...)
	t.text = t.text[max(0, len(t.text)-4096):]
	return len(p), nil
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.TrimSpace(string(t.text))
}

// build makes a template, and says how long that took.
func (r *run) build(ctx context.Context, spec client.TemplateSpec) (client.Template, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	began := time.Now()
	template, err := r.api.CreateTemplate(ctx, spec)
	if err != nil {
		return template, 0, err
	}
	build, err := r.api.WaitBuild(ctx, template.ID, template.Build.ID)
	if err == nil && build.Status != client.BuildReady {
		err = errors.New(build.Failure)
	}
	return template, time.Since(began), err
}

// buildImage is build from an image of the layers, in a registry that lasts as long as the call.
func (r *run) buildImage(ctx context.Context, spec client.TemplateSpec, layers []imagetest.Layer) (client.Template, time.Duration, error) {
	registry := new(imagetest.Memory)
	registry.Put(spec.Name+":1", imagetest.Image{Layers: layers}.Manifest())
	server := httptest.NewServer(registry)
	defer server.Close()
	spec.Image = server.Listener.Addr().String() + "/" + spec.Name + ":1"
	return r.build(ctx, spec)
}
