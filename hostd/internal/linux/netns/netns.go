// Package netns makes sockets in a network namespace other than the process's own.
package netns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/machine/nsexec"
)

// Current opens the calling thread's namespace.
func Current() (*os.File, error) { return os.Open("/proc/thread-self/ns/net") }

// Enter moves the calling thread into a namespace. Call it inside nsexec.Do.
func Enter(ns *os.File) error {
	raw, err := ns.SyscallConn()
	if err == nil {
		var failed error
		err = raw.Control(func(fd uintptr) { failed = unix.Setns(int(fd), unix.CLONE_NEWNET) })
		err = errors.Join(err, failed)
	}
	if err != nil {
		return fmt.Errorf("enter a network namespace: %w", err)
	}
	return nil
}

// Visit runs f in ns and returns the thread to home, the process's own namespace. That is cheaper than the
// new thread of nsexec.Do.
func Visit(ns, home *os.File, f func() error) error {
	visit := func() error {
		if err := Enter(ns); err != nil {
			return err
		}
		return f()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if unix.Gettid() == unix.Getpid() {
		return nsexec.Do(visit) // /proc/self must keep showing the host's namespace
	}
	err := visit()
	if back := Enter(home); back != nil {
		// The thread would go on to serve other callers from inside a sandbox's network.
		panic(back)
	}
	return err
}

// Dial makes a TCP connection from ns to an IPv4 address, without Nagle's delay. Its packets carry the mark.
func Dial(ctx context.Context, ns, home *os.File, to netip.AddrPort, mark int) (net.Conn, error) {
	// A socket stays in the namespace where it was made, so the thread need not wait there.
	var fd int
	err := Visit(ns, home, func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_TCP)
		return err
	})
	if err != nil {
		return nil, err
	}
	if mark != 0 {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, mark)
	}
	if err == nil {
		err = unix.Connect(fd, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())})
	}
	socket := os.NewFile(uintptr(fd), "socket")
	defer func() { _ = socket.Close() }()
	if errors.Is(err, unix.EINPROGRESS) {
		err = awaitConnect(ctx, socket)
	}
	if err != nil {
		return nil, err
	}
	return net.FileConn(socket) // sets TCP_NODELAY
}

func awaitConnect(ctx context.Context, socket *os.File) error {
	defer context.AfterFunc(ctx, func() { _ = socket.SetWriteDeadline(time.Unix(1, 0)) })()
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var failed error
	err = raw.Write(func(fd uintptr) bool {
		var code int
		if code, failed = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); code > 0 {
			failed = unix.Errno(code)
		}
		_, pending := unix.Getpeername(int(fd))
		return failed != nil || pending == nil
	})
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		return err
	}
	return failed
}
