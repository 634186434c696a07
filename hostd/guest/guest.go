// Package guest is the program that runs as PID 1 in every sandbox.
package guest

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"runtime"

	"github.com/warren-vm/warren/hostd/internal/agent"
	"github.com/warren-vm/warren/hostd/internal/agent/boot"
	"github.com/warren-vm/warren/hostd/internal/agent/process"
	"github.com/warren-vm/warren/hostd/internal/agent/volumefs"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// Main boots the guest and serves its agent. It does not return. Anywhere but as the first process
// of an initramfs or as a mount's helper, it changes nothing and exits with status 2.
func Main() {
	volumefs.RunIfHelper()
	if !boot.IsInit() {
		fmt.Fprintln(os.Stderr, "warren-guest runs only as a sandbox's first process; warren-hostd starts it")
		os.Exit(2)
	}
	// The agent waits far more than it computes, and waking a second vCPU costs more than it gains.
	runtime.GOMAXPROCS(1)

	requested := boot.ShutdownRequests()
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

func run(log *slog.Logger) error {
	machine, err := boot.Run(log)
	if err != nil {
		return err
	}
	guestIP := netip.MustParseAddr(agentapi.GuestIP)
	server, err := agent.Listen(agent.Config{
		Address:   netip.AddrPortFrom(guestIP, agentapi.Port),
		Peer:      netip.MustParseAddr(agentapi.GatewayIP),
		DialHosts: []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback(), guestIP},
		Machine:   machine,
		Volumes:   &volumefs.Table{Address: guestIP, Peer: netip.MustParseAddr(agentapi.GatewayIP), MountPoint: boot.MakeMountPoint},
		EtcDir:    "/etc",
		RunDir:    boot.RunDir,
		EnvSocket: boot.RunDir + "/env",
		Processes: process.Config{Cgroup: boot.WorkloadCgroup, ReapOrphans: true},
		Logger:    log,
	})
	if err != nil {
		return err
	}
	fmt.Println(agentapi.ReadyLine)
	return fmt.Errorf("serve: %w", server.Serve())
}
