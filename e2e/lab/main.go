//go:build linux

// Lab runs Warren's tests on real Firecracker, on a host that has no KVM. It boots an emulated
// machine whose processor has AMD's virtualization extensions, and runs the tests in there. On a
// host with usable KVM it runs them directly.
//
//	go run ./e2e/lab [flags] [packages]
//
// The program has three roles: the command above; PID 1 of the machine, or of new namespaces
// (init.go); and that process's child, which runs the tests (runner.go).
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/internal/machine/kvm"
)

var defaultPackages = []string{"./hostd/internal/vm/vmm/...", "./hostd/internal/vm/cgroup", "./hostd/internal/vm/network", "./e2e"}

// labFailure is the exit status when the lab fails, as opposed to what ran in it.
const labFailure = 125

type options struct {
	packages        []string
	run, skip       string
	count           int
	verbose         bool
	timeout         time.Duration
	shell           string
	with            []string
	where           string
	cpus, memoryMiB int
	console         bool
	systemd         bool
	assetsDir       string
}

func main() {
	var err error
	status := 0
	switch os.Args[0] {
	case machineInit, namespaceInit:
		err = runInit()
	case runnerName:
		err = runRunner(os.Args[1])
	default:
		status, err = runLab(parseFlags())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		status = labFailure
	}
	os.Exit(status)
}

func parseFlags() options {
	o := options{assetsDir: cmp.Or(os.Getenv("WARREN_ASSETS_DIR"), assetdir.Default)}
	flag.StringVar(&o.run, "run", "", "run only the tests that match this `regexp`")
	flag.StringVar(&o.skip, "skip", "", "skip the tests that match this `regexp`")
	flag.IntVar(&o.count, "count", 1, "run each test this many times")
	flag.BoolVar(&o.verbose, "v", false, "print each test's name and log")
	flag.DurationVar(&o.timeout, "timeout", 2*time.Hour, "limit for each package, or for the command")
	flag.StringVar(&o.shell, "sh", "", "run this bash `command` instead; the tests of packages that are named are in $LAB_TESTS")
	flag.Func("with", "also copy this `path` into the lab, to the same place (repeatable)", func(path string) error {
		o.with = append(o.with, path)
		return nil
	})
	flag.StringVar(&o.where, "where", "auto", "vm, host, or auto: the host if its KVM is usable")
	flag.IntVar(&o.cpus, "cpus", 1, "the lab's processors")
	flag.IntVar(&o.memoryMiB, "memory", 6144, "the lab's memory in `MiB`")
	flag.BoolVar(&o.console, "console", false, "show all of the lab kernel's messages")
	flag.BoolVar(&o.systemd, "systemd", false, "make systemd the machine's init; implies -where=vm")
	flag.Usage = func() {
		fmt.Fprintf(os.Stderr, "usage: go run ./e2e/lab [flags] [packages]\n\nThe default packages are %v.\n\n", defaultPackages)
		flag.PrintDefaults()
	}
	flag.Parse()
	if o.packages = flag.Args(); len(o.packages) == 0 && o.shell == "" {
		o.packages = defaultPackages
	}
	return o
}

func (o options) check() error {
	switch {
	case !slices.Contains([]string{"auto", "vm", "host"}, o.where):
		return fmt.Errorf("-where is %q, want vm, host or auto", o.where)
	case o.systemd && o.where == "host":
		return errors.New("-systemd needs the machine, not -where=host")
	case o.count < 1 || o.cpus < 1 || o.timeout <= 0:
		return errors.New("-count, -cpus and -timeout must be positive")
	case o.memoryMiB < 512:
		return errors.New("-memory must be at least 512")
	case slices.ContainsFunc(o.packages, func(p string) bool { return p == "" || p[0] == '-' }):
		return errors.New("flags go before the packages")
	case os.Geteuid() != 0:
		return errors.New("needs root, for its namespaces: use `sudo make test-lab`")
	}
	if err := assetdir.DebianIn(o.assetsDir).Check(); err != nil {
		return fmt.Errorf("%w: run `sudo warren setup`", err)
	}
	if _, err := os.Stat(assetdir.DebianIn(o.assetsDir).Layer(systemdPackages)); o.systemd && err != nil {
		return fmt.Errorf("%w: run `sudo scripts/deps.sh examples`", err)
	}
	if _, _, err := assetdir.FindFirecracker(o.assetsDir); err != nil {
		return fmt.Errorf("firecracker and jailer are not on PATH, so nothing was tested: install both from Firecracker's release %s",
			assetdir.FirecrackerVersion)
	}
	return nil
}

// runLab returns the exit status of the tests.
func runLab(o options) (int, error) {
	if err := o.check(); err != nil {
		return 0, err
	}
	// With SIGPIPE caught, a closed output is an error to return, and the directory is removed.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()
	// The disks can grow to gigabytes, and /tmp is often in memory.
	dir, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "warren-lab-")
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(dir) }()

	prepare := prepareMachine
	if o.where == "host" || (o.where == "auto" && !o.systemd && kvm.Probe().Kind == kvm.Usable) {
		prepare = prepareNamespaces
	}
	cmd, p, err := prepare(ctx, o, dir)
	if err != nil {
		return 0, err
	}
	w := watcher{output: os.Stdout, silence: 3 * time.Minute}
	if o.console {
		w.console = os.Stderr
	}
	ctx, cancel := context.WithTimeoutCause(ctx, p.limit()+w.silence, errors.New("it outlived its time limit"))
	defer cancel()
	return w.watch(ctx, cmd)
}
