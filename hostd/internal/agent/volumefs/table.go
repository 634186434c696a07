package volumefs

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Table holds a guest's mounts. Something else must reap the helpers.
type Table struct {
	// Helpers listen on Address, for Peer alone.
	Address, Peer netip.Addr
	// MountPoint makes the directory for a path, and returns where it really is.
	MountPoint func(path string) (string, error)

	mu      sync.Mutex
	helpers map[hostrpc.Mount]*helper
}

type helper struct {
	dir  string
	port int
	// socket is the agent's end of the helper's standard input and output.
	socket *os.File
}

// Set implements agentapi.MountVolumes.
func (t *Table) Set(mounts []hostrpc.Mount) (ports []int, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for m, h := range t.helpers {
		if !slices.Contains(mounts, m) || !h.alive() {
			h.stop()
			delete(t.helpers, m)
		}
	}
	if t.helpers == nil {
		t.helpers = map[hostrpc.Mount]*helper{}
	}
	for _, m := range mounts {
		if t.helpers[m] == nil {
			h, err := t.start(m.Path)
			if err != nil {
				return nil, fmt.Errorf("mount a volume at %q: %w", m.Path, err)
			}
			t.helpers[m] = h
		}
		ports = append(ports, t.helpers[m].port)
	}
	return ports, nil
}

func (t *Table) start(path string) (*helper, error) {
	dir, err := t.MountPoint(path)
	if err != nil {
		return nil, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	h := &helper{dir: dir, socket: os.NewFile(uintptr(pair[0]), helperName)}
	_, err = syscall.ForkExec("/proc/self/exe", []string{helperName, dir, t.Address.String(), t.Peer.String()}, &syscall.ProcAttr{
		Dir: "/", Env: []string{"GOMAXPROCS=1"}, Files: []uintptr{uintptr(pair[1]), uintptr(pair[1]), os.Stderr.Fd()},
		Sys: &syscall.SysProcAttr{Setsid: true},
	})
	_ = unix.Close(pair[1])
	if err == nil {
		line, _ := bufio.NewReader(h.socket).ReadString('\n') // if it died, the line is empty
		if h.port, err = strconv.Atoi(strings.TrimSpace(line)); err != nil {
			err = errors.New(cmp.Or(strings.TrimSpace(line), "its helper died"))
		}
	}
	if err != nil {
		h.socket.Close()
		return nil, err
	}
	return h, nil
}

func (h *helper) alive() bool {
	fds := []unix.PollFd{{Fd: int32(h.socket.Fd())}}
	_, _ = unix.Poll(fds, 0) // if it fails, there are no events
	return fds[0].Revents&unix.POLLHUP == 0
}

// stop ends the helper and then unmounts. Waiting requests fail, as do later ones on files that are still open.
func (h *helper) stop() {
	_ = unix.Shutdown(int(h.socket.Fd()), unix.SHUT_WR) // these three fail only if it has ended already
	_, _ = io.Copy(io.Discard, h.socket)
	_ = unix.Unmount(h.dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	h.socket.Close()
}
