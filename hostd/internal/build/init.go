package build

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// buildGuest is the identity of a build's guest.
var buildGuest = microvm.Guest{VM: hostrpc.VM{Sandbox: "build"}}

// startInit runs the template's init, if it has one, and notes it for later boots of the disk. An empty choice keeps the
// init of the capture that the build began with.
func (r runner) startInit(ctx context.Context, choice string) error {
	const title = "starting systemd"
	choice, r.vm.Meta.Init = cmp.Or(choice, r.vm.Meta.Init, hostrpc.InitNone), ""
	if choice == hostrpc.InitNone {
		return nil
	}
	obstacle, err := r.vm.HandOver(ctx, buildGuest)
	if err == nil && obstacle != "" && choice == hostrpc.InitAuto {
		r.log("The template runs without systemd: " + obstacle + ".")
		return nil
	}
	r.announce(title)
	if obstacle != "" {
		return &stepError{title: title, outcome: "failed: " + obstacle}
	}
	finished := false
	if err == nil {
		finished, err = r.vm.StartSystemd(ctx, readyTimeout)
	}
	if err != nil {
		return blame(ctx, r.vm, hostrpc.Step{Title: title}, err)
	} else if !finished {
		return &stepError{title: title, outcome: fmt.Sprintf("did not finish within %s", readyTimeout), output: r.systemctl(ctx, "list-jobs")}
	}
	// systemd also reports that it is ready when it has given up, as in emergency mode.
	if r.systemctl(ctx, "is-active", "default.target") == "" {
		// A device that never came is no failed unit, and the journal may not have started.
		causes := r.systemctl(ctx, "--failed", "--plain") +
			r.listing(ctx, "journalctl", "--identifier=systemd", "--priority=warning", "--output=cat", "--no-pager")
		return &stepError{title: title, outcome: "failed: it did not reach default.target", output: causes}
	}
	for line := range strings.Lines(r.systemctl(ctx, "--failed", "--plain")) {
		unit, _, _ := strings.Cut(line, " ")
		r.log(fmt.Sprintf("The unit %s has failed. `journalctl -u %[1]s` in a sandbox says why.", unit))
	}
	r.vm.Meta.Init, r.vm.Meta.FreshFrom = hostrpc.InitSystemd, ""
	return nil
}

func (r runner) systemctl(ctx context.Context, args ...string) string {
	return r.listing(ctx, "systemctl", append(args, "--no-legend", "--no-pager")...)
}

// listing returns the end of the output of one of systemd's programs, or nothing if that fails.
func (r runner) listing(ctx context.Context, program string, args ...string) string {
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	cmd := envd.Command{
		Cmd: program, Args: args, User: "root", Timeout: time.Minute,
		Env: map[string]string{"PATH": "/usr/bin:/bin"},
	}
	out := &output{}
	if exit, err := r.vm.Envd().Run(ctx, cmd, out, out); err != nil || exit.Code != 0 {
		return ""
	}
	return out.finish()
}
