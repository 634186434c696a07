// Package guest is the program that boots every sandbox, and then serves as its agent.
package guest

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"runtime"

	"github.com/warren-vm/warren/hostd/internal/agent"
	"github.com/warren-vm/warren/hostd/internal/agent/boot"
	"github.com/warren-vm/warren/hostd/internal/agent/process"
	"github.com/warren-vm/warren/hostd/internal/agent/systemd"
	"github.com/warren-vm/warren/hostd/internal/agent/volumefs"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// Main boots the guest and serves its agent. It does not return. Anywhere but as the first process
// of an initramfs or as one of its helpers, it changes nothing and exits with status 2.
func Main() {
	boot.RunIfModprobe()
	volumefs.RunIfHelper()
	systemd.RunIfHook()
	successor := systemd.IsSuccessor()
	if !successor && !boot.IsInit() {
		fmt.Fprintln(os.Stderr, "warren-guest runs only as a sandbox's first process; warren-hostd starts it")
		os.Exit(2)
	}
	// The agent waits far more than it computes, and waking a second vCPU costs more than it gains.
	runtime.GOMAXPROCS(1)

	requested := boot.ShutdownRequests()
	run := runAsInit
	if successor {
		run, requested = runBesideSystemd, nil // systemd handles shutdowns
	}
	failed := make(chan error, 1)
	go func() { failed <- run(slog.New(slog.NewTextHandler(os.Stderr, nil))) }() // ends with the VM
	select {
	case <-requested:
		fmt.Println(agentapi.ShutdownLine)
	case err := <-failed:
		fmt.Println(agentapi.FatalPrefix + err.Error())
	}
	boot.Shutdown()
}

func runAsInit(log *slog.Logger) error {
	machine, err := boot.Run(log)
	if err != nil {
		return err
	}
	server, err := listen(machine, log)
	if err != nil {
		return err
	}
	handedOver := server.OfferHandOver(systemd.Obstacle)
	fmt.Println(agentapi.ReadyLine)
	if err := server.Serve(); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve: %w", err)
	}
	<-handedOver
	if err := server.Close(); err != nil {
		return fmt.Errorf("make way for systemd: %w", err)
	}
	return systemd.Become()
}

func runBesideSystemd(log *slog.Logger) error {
	start := systemd.Starter()
	machine, err := boot.Resume(log)
	if err != nil {
		return err
	}
	server, err := listen(machine, log)
	if err != nil {
		return err
	}
	server.OfferSystemd(start)
	fmt.Println(agentapi.HandedOverLine)
	return fmt.Errorf("serve: %w", server.Serve())
}

func listen(machine *boot.Machine, log *slog.Logger) (*agent.Server, error) {
	guestIP := netip.MustParseAddr(agentapi.GuestIP)
	return agent.Listen(agent.Config{
		Address:   netip.AddrPortFrom(guestIP, agentapi.Port),
		Peer:      netip.MustParseAddr(agentapi.GatewayIP),
		DialHosts: []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback(), guestIP},
		Machine:   machine,
		Volumes:   &volumefs.Table{Address: guestIP, Peer: netip.MustParseAddr(agentapi.GatewayIP), MountPoint: boot.MakeMountPoint},
		EtcDir:    "/etc",
		RunDir:    boot.RunDir,
		EnvSocket: boot.RunDir + "/env",
		Processes: process.Config{Cgroup: boot.WorkloadCgroup, ReapOrphans: true, UnderSystemd: systemd.IsSuccessor()},
		Logger:    log,
	})
}
