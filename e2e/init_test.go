package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
)

// enableProbeUnit is a build's step. Its unit notes the limits of a service, and what it finds on a volume.
const enableProbeUnit = `echo kept >/tmp/from-step
cat >/etc/systemd/system/probe.service <<END
[Service]
Type=oneshot
ExecStart=/bin/sh -c 'ulimit -n >/run/probe-limit; cat /data/note >/run/probe-note || true'
[Install]
WantedBy=multi-user.target
END
systemctl enable probe`

func checkCommandsUnderSystemd(t *testing.T, sb *harness.Sandbox) {
	for script, want := range map[string]string{
		"cat /proc/1/comm": "systemd",
		"systemctl is-system-running || systemctl --failed":                                                        "running",
		"systemctl list-timers --no-legend":                                                                        "",
		"cat /run/probe-limit; su user -c 'sudo prlimit -n -o SOFT --noheadings'":                                  "65536\n65536",
		"cat /etc/resolv.conf /data/note":                                                                          "nameserver 169.254.77.1\non the volume",
		"cat /proc/self/oom_score_adj /proc/$PPID/oom_score_adj":                                                   "0\n-1000",
		"systemctl daemon-reexec; systemctl restart probe; test $(systemctl show -P MainPID warren-guest) = $PPID": "",
		// The orphan leaves no zombie.
		`pid=$(sh -c 'true & echo $!'); while test -e /proc/$pid; do sleep 0.1; done`: "",
	} {
		wantEqual(t, script, sb.Sudo(t, script), want)
	}

	exit, err := sb.Agent.Run(harness.Context(t), harness.Script("root", "tail /dev/zero"), io.Discard, io.Discard)
	if err != nil || !strings.Contains(exit.Error, "ran out of memory") {
		t.Errorf("a command that takes too much memory: got %+v, %v", exit, err)
	}
}

// checkLoginSessions covers the processes that pam_systemd has logind move out of a command's cgroup.
func checkLoginSessions(t *testing.T, sb *harness.Sandbox) {
	const awaitEnd = "while pgrep -fx 'sleep 4321'; do sleep 0.1; done"
	if cgroup := sb.Sudo(t, "su user -c 'setsid sleep 1234 >/dev/null 2>&1 & cat /proc/self/cgroup'"); !strings.Contains(cgroup, "/session-") {
		t.Fatalf("su opened no login session, and ran in %s", cgroup)
	}

	daemons := harness.Script("root", `setsid sleep 4321 &
su user -c 'setsid sleep 4321 &'
runuser -l user -c 'setsid sleep 4321 &'
sudo -iu user setsid -f sleep 4321
setsid -f systemd-run --scope sleep 4321
su user -c 'echo all started; sleep 4321'`)
	var out strings.Builder
	for daemons.Timeout = 5 * time.Second; !strings.Contains(out.String(), "all started"); daemons.Timeout *= 2 {
		if _, err := sb.Agent.Run(harness.Context(t), daemons, &out, io.Discard); !errors.Is(err, envd.DeadlineExceeded) {
			t.Fatalf("a command that outlasts its timeout: got %v", err)
		}
	}
	sb.Sh(t, awaitEnd)

	stream, err := sb.Agent.Start(harness.Context(t), harness.Script("root", "su user -c 'sleep 4321'"))
	must(t, err)
	defer stream.Close()
	sb.Sh(t, "until pgrep -fx 'sleep 4321'; do sleep 0.1; done")
	must(t, sb.Agent.Signal(harness.Context(t), stream.PID, envd.SIGKILL))
	sb.Sh(t, awaitEnd)
	wantEqual(t, "the daemons of an earlier command", sb.Sh(t, "pgrep -cfx 'sleep 1234'"), "1")

	for script, want := range map[string]string{
		"su user -c 'tail /dev/zero'": "ran out of memory",
		`su user -c 'sudo systemctl set-property --runtime user.slice TasksMax=1; /bin/sh -c "true & wait"'`: "ran out of PIDs",
	} {
		exit, err := sb.Agent.Run(harness.Context(t), harness.Script("root", script), io.Discard, io.Discard)
		if err != nil || !strings.Contains(exit.Error, want) {
			t.Errorf("%s: got %+v, %v", script, exit, err)
		}
		sb.Sudo(t, "systemctl set-property --runtime user.slice TasksMax=20%")
	}
}

// checkFailedBootFailsTheBuild uses a unit that sysinit.target cannot do without.
func checkFailedBootFailsTheBuild(t *testing.T, d *harness.Dev, image string) {
	template, err := d.Client.CreateTemplate(harness.Context(t), client.TemplateSpec{
		Name: "failed-boot", Image: image, Init: "systemd", CPUCount: 1, MemoryMB: 768, Run: []string{`cat >/etc/systemd/system/broken.service <<END
[Unit]
DefaultDependencies=no
Before=sysinit.target
[Service]
Type=oneshot
ExecStart=/bin/false
[Install]
RequiredBy=sysinit.target
END
systemctl enable broken`},
	})
	must(t, err)
	defer func() { must(t, d.Client.DeleteTemplate(harness.Context(t), template.ID)) }()
	ctx, cancel := context.WithTimeout(t.Context(), harness.Scale(10*time.Minute))
	defer cancel()
	build, err := d.Client.WaitBuild(ctx, template.ID, template.Build.ID)
	if err != nil || !strings.Contains(build.Failure, "did not reach default.target") {
		t.Errorf("got %+v, %v", build, err)
	}
}

func checkEndsUnderSystemd(t *testing.T, d *harness.Dev, parent *harness.Sandbox) {
	for script, want := range map[string]string{
		"systemctl poweroff":          "shut down",
		"kill -9 $PPID":               "agent failed: it was killed",
		"echo c >/proc/sysrq-trigger": "Kernel panic",
	} {
		sb := forkOne(t, d, parent)
		_, _ = sb.Agent.Run(harness.Context(t), harness.Script("root", script), io.Discard, io.Discard) // the sandbox ends under it
		var end *client.SandboxEnd
		harness.Eventually(t, func() error {
			now, err := d.Client.Sandbox(harness.Context(t), sb.ID)
			if end = now.End; err == nil && end == nil {
				return fmt.Errorf("after %s, the sandbox is %s", script, now.State)
			}
			return err
		})
		if end.Cause != "workload" || !strings.Contains(end.Reason, want) {
			t.Errorf("after %s, the sandbox ended with %+v", script, end)
		}
	}
}

func TestAnImageWithoutSystemdCannotRunIt(t *testing.T) {
	d := harness.Shared(t)
	template, err := d.Client.CreateTemplate(harness.Context(t), client.TemplateSpec{Name: "no-systemd", Init: "systemd"})
	must(t, err)
	defer func() { must(t, d.Client.DeleteTemplate(harness.Context(t), template.ID)) }()
	build, err := d.Client.WaitBuild(harness.Context(t), template.ID, template.Build.ID)
	if err != nil || !strings.Contains(build.Failure, "the image has no /usr/lib/systemd/systemd") {
		t.Errorf("got %+v, %v", build, err)
	}
}
