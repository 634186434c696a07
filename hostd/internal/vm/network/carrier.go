package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// carrier knows whether the tap transmits.
//
// When a VMM opens the tap, the kernel activates it later, from a work queue. Until then it drops
// packets silently, whatever the qdisc, and a lost SYN costs a second. The kernel announces the
// link after activating it. Listening for that takes no lock, whereas asking would queue behind
// every change to any link on the machine.
type carrier struct {
	events *os.File
	tap    int

	mu sync.Mutex
	up chan struct{} // closed while the tap transmits
}

// openCarrier watches the tap of the calling thread's namespace, once run is called.
func openCarrier() (*carrier, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("watch the tap: %w", err)
	}
	c := &carrier{events: os.NewFile(uintptr(fd), "link events"), up: make(chan struct{})}
	var tap netlink.Link
	if err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK}); err == nil {
		tap, err = netlink.LinkByName(TapName)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("watch the tap: %w", err), c.events.Close())
	}
	c.tap = tap.Attrs().Index
	c.set(tap.Attrs().RawFlags)
	return c, nil
}

// run follows the tap until events is closed.
func (c *carrier) run() {
	buf := make([]byte, 4096)
	for {
		n, err := c.events.Read(buf)
		if errors.Is(err, unix.ENOBUFS) {
			c.set(transmitting) // events were lost, and a late SYN is better than none
			continue
		} else if err != nil {
			return
		}
		messages, _ := syscall.ParseNetlinkMessage(buf[:n])
		for _, m := range messages {
			if m.Header.Type == unix.RTM_NEWLINK && len(m.Data) >= unix.SizeofIfInfomsg {
				if link := nl.DeserializeIfInfomsg(m.Data); int(link.Index) == c.tap {
					c.set(link.Flags)
				}
			}
		}
	}
}

const transmitting = unix.IFF_RUNNING | unix.IFF_LOWER_UP

func (c *carrier) set(flags uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	up := flags&transmitting == transmitting
	select {
	case <-c.up:
		if !up {
			c.up = make(chan struct{})
		}
	default:
		if up {
			close(c.up)
		}
	}
}

// wait returns once the tap transmits, or when ctx or the namespace ends.
func (c *carrier) wait(ctx context.Context, closed <-chan struct{}) error {
	c.mu.Lock()
	up := c.up
	c.mu.Unlock()
	select {
	case <-up:
		return nil
	case <-closed:
		return net.ErrClosed
	case <-ctx.Done():
		return fmt.Errorf("no VMM has opened the tap: %w", ctx.Err())
	}
}
