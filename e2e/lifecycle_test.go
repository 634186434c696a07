package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
)

func TestDeadlineEndsASandboxUnlessItIsMoved(t *testing.T) {
	d := harness.Shared(t)
	setTimeout := func(sb *harness.Sandbox, timeout time.Duration) time.Time {
		now, err := d.Client.SetTimeout(harness.Context(t), sb.ID, client.TimeoutRequest{TimeoutSeconds: int(timeout.Seconds())})
		must(t, err)
		return now.Deadline
	}
	spared, doomed := createServed(t, d), createServed(t, d)
	running, err := doomed.Agent.Start(harness.Context(t), harness.Script("", "sleep 3600"))
	must(t, err)
	defer running.Close()

	// By the time that the second expires, the first's old deadline has passed too.
	timeout := harness.Scale(3 * time.Second)
	setTimeout(spared, timeout)
	setTimeout(spared, time.Hour)
	deadline := setTimeout(doomed, timeout)
	if _, err := running.Wait(nil, nil); !errors.Is(err, envd.Unavailable) {
		t.Errorf("the command in the expired sandbox: got %v, want Unavailable", err)
	}
	if early := time.Until(deadline); early > 0 {
		t.Errorf("the sandbox ended %s early", early)
	}
	if status, body := callAPI(t, d, http.MethodGet, "/sandboxes/"+doomed.ID, ""); status != http.StatusNotFound {
		t.Errorf("the expired sandbox: %d %s", status, body)
	}
	serverIdentity(t, spared)
	awaitRunningVMs(t, d, 1)
}

func TestKernelPanicEndsTheSandboxWithThatReason(t *testing.T) {
	d := harness.Shared(t)
	sb, bystander := createServed(t, d), createServed(t, d)
	_, err := sb.Agent.Run(harness.Context(t), harness.Script("root", "echo c > /proc/sysrq-trigger"), nil, nil)
	if !errors.Is(err, envd.Unavailable) {
		t.Errorf("the command: got %v, want Unavailable", err)
	}
	var end *client.SandboxEnd
	harness.Eventually(t, func() error {
		now, err := d.Client.Sandbox(harness.Context(t), sb.ID)
		if end = now.End; err == nil && now.State != client.SandboxEnded {
			return fmt.Errorf("the sandbox is %s", now.State)
		}
		return err
	})
	if end == nil || end.Cause != "workload" || !strings.Contains(end.Reason, "Kernel panic") || !strings.Contains(end.Reason, "sysrq") {
		t.Errorf("the sandbox ended with %+v", end)
	}
	status, body := harness.Request(t, http.MethodGet, sb.Agent.Base+envd.PathHealth, sb.Agent.Header, nil)
	if status != http.StatusBadGateway || !strings.Contains(body, "Kernel panic") {
		t.Errorf("a later call: got %d %s, want 502 with the reason", status, body)
	}
	if ids := listed(t, d); !slices.Equal(ids, []string{bystander.ID}) {
		t.Errorf("listed %v, want only %s", ids, bystander.ID)
	}
	serverIdentity(t, bystander)
}

func TestRestartKeepsTemplatesPoolsAndSandboxes(t *testing.T) {
	d := harness.Shared(t)
	pool := d.Pool(t, client.PoolSpec{Name: "kept", TemplateID: servedTemplate(t, d).ID, Warm: 1, MaxSandboxes: 5})
	sb := createServed(t, d)
	server := serverIdentity(t, sb)
	sb.Sh(t, "echo kept > /dev/shm/memory")
	before, err := d.Client.Templates(harness.Context(t))
	must(t, err)

	d.Restart(t)

	after, err := d.Client.Templates(harness.Context(t))
	if err != nil || !reflect.DeepEqual(after, before) {
		t.Errorf("the templates were %+v\nand are %+v (%v)", before, after, err)
	}
	now, err := d.Client.Pool(harness.Context(t), pool.ID)
	must(t, err)
	wantEqual(t, "the pool", fmt.Sprint(now.Spec), fmt.Sprint(pool.Spec))
	d.AwaitPool(t, pool.ID, client.PoolStatus{Ready: 1})
	wantEqual(t, "the server of a new sandbox", serverIdentity(t, createServed(t, d)), server)

	paused, err := d.Client.Sandbox(harness.Context(t), sb.ID)
	must(t, err)
	wantEqual(t, "the old sandbox", paused.State, client.SandboxPaused)
	_, err = d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
	must(t, err)
	wantEqual(t, "its memory", sb.Sh(t, "cat /dev/shm/memory"), "kept")
}
