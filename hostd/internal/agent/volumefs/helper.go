// Package volumefs mounts persistent volumes in a guest, as FUSE file systems that hostd serves.
//
// Each mount is served by a helper process, which is the agent's program started again. The agent cannot serve a mount
// itself: it is blocked while a new command enters its directory and loads its program, and both may be on a volume.
package volumefs

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

const helperName = "warren-volume"

// RunIfHelper does a helper's work and exits, if this process was started as one.
//
// A helper prints one line, its port or what went wrong, and then runs until its input ends.
func RunIfHelper() {
	if len(os.Args) != 4 || os.Args[0] != helperName {
		return
	}
	// When memory runs out, the kernel should kill commands and not the helper. This is best effort.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0o644)
	if err := serve(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(0)
}

func serve(dir, address, peerAddress string) error {
	peer, err := netip.ParseAddr(peerAddress)
	if err != nil {
		return err
	}
	config := net.ListenConfig{KeepAlive: -1} // probes would wake an idle guest
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp4", net.JoinHostPort(address, "0"))
	if err != nil {
		return err
	}
	fs := newFileSystem()
	server, err := fuse.NewServer(fs, dir, &fuse.MountOptions{
		FsName: helperName, Name: "warren", AllowOther: true, Options: []string{"default_permissions"},
		DirectMountStrict: true, DirectMountFlags: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME,
		MaxWrite: fileop.MaxData, DisableReadDirPlus: true, DisableSplice: true, EnableLocks: true,
	})
	if err != nil {
		return fmt.Errorf("mount it with FUSE: %w", err)
	}
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)

	// These end with the process.
	ended := make(chan error, 3)
	go func() { server.Serve(); ended <- nil }()
	go func() { ended <- fs.client.accept(listener, peer) }()
	go func() { _, err := io.Copy(io.Discard, os.Stdin); ended <- err }()
	return <-ended
}
