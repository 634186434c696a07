package network

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/await"
)

const (
	// repairDelay spaces repairs, so that a program that keeps undoing them cannot keep a core busy.
	repairDelay = 100 * time.Millisecond
	// failureDelay is the wait after a repair that failed.
	failureDelay = 500 * time.Millisecond
)

// Watch puts the owner's table back whenever another program changes any part of it, follows the host's
// devices and their forwarding, and keeps the host's addresses closed in every namespace. It returns when ctx ends, which must be before Teardown.
func (h *Host) Watch(ctx context.Context) {
	var wg sync.WaitGroup
	for _, round := range []func(context.Context) error{h.installAndAwaitChange, h.closeAddressesAndAwaitChange} {
		wg.Go(func() {
			for rest := time.Duration(0); await.Sleep(ctx, rest); {
				rest = repairDelay
				if err := round(ctx); err != nil && ctx.Err() == nil {
					h.cfg.Logger.Error("cannot keep the sandboxes' network rules in place", "error", err)
					rest = failureDelay
				}
			}
		})
	}
	wg.Wait()
}

// installAndAwaitChange subscribes before it installs, so that no change goes unseen.
func (h *Host) installAndAwaitChange(ctx context.Context) error {
	events, err := subscribe(unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	if err != nil {
		return err
	}
	defer events.Close()
	settings, err := subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_NETCONF)
	if err != nil {
		return err
	}
	defer settings.Close()
	// An event carries the port of the socket that caused it. No other socket has this one's while it is open.
	var ownPort uint32
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) (err error) {
		ownPort, err = portOf(c)
		return err
	}))
	if err != nil {
		return fmt.Errorf("connect to nftables: %w", err)
	}
	defer func() { _ = conn.CloseLasting() }()
	if err := h.installRules(conn); err != nil {
		return err
	}
	// Every event about a table, a chain, a rule, a set or an element names the table.
	table := []byte(h.table() + "\x00")
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ended := make(chan error, 2)
	wait := func(c *netlink.Conn, matches func(netlink.Message) bool) { ended <- awaitEvent(ctx, c, matches) }
	go wait(settings, func(m netlink.Message) bool { return concernsHostDevice(m.Data) })
	go wait(events, func(m netlink.Message) bool {
		changed := m.Header.PID != ownPort && bytes.Contains(m.Data, table)
		if changed {
			h.cfg.Logger.Warn("another program changed hostd's nftables table, which is being put back", "table", h.table())
		}
		return changed
	})
	err = <-ended
	cancel()
	<-ended
	return err
}

func (h *Host) closeAddressesAndAwaitChange(ctx context.Context) error {
	events, err := subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_IFADDR)
	if err != nil {
		return err
	}
	defer events.Close()
	if err := h.closeOwnAddresses(); err != nil {
		return err
	}
	// An event names the device. The addresses of sandboxes' veths are closed anyway.
	return awaitEvent(ctx, events, func(m netlink.Message) bool { return !bytes.Contains(m.Data, []byte(vethPrefix)) })
}

func subscribe(protocol int, group uint32) (*netlink.Conn, error) {
	conn, err := netlink.Dial(protocol, &netlink.Config{Groups: 1 << (group - 1)})
	if err != nil {
		return nil, fmt.Errorf("subscribe to the kernel's network events: %w", err)
	}
	return conn, nil
}

// awaitEvent returns nil once an event matches, or the kernel has dropped some that may have.
func awaitEvent(ctx context.Context, events *netlink.Conn, matches func(netlink.Message) bool) error {
	defer context.AfterFunc(ctx, func() { _ = events.SetReadDeadline(time.Unix(1, 0)) })()
	for {
		messages, err := events.Receive()
		if errors.Is(err, unix.ENOBUFS) || slices.ContainsFunc(messages, matches) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read the kernel's network events: %w", err)
		}
	}
}

func portOf(c *netlink.Conn) (uint32, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	var name unix.Sockaddr
	var failed error
	if err := raw.Control(func(fd uintptr) { name, failed = unix.Getsockname(int(fd)) }); err != nil || failed != nil {
		return 0, errors.Join(err, failed)
	}
	return name.(*unix.SockaddrNetlink).Pid, nil
}
