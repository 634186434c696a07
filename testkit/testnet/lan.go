package testnet

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
)

// LAN is a switch between namespaces. It leads nowhere else.
type LAN struct {
	ns    *Namespace
	ports int
}

const switchDevice = "switch"

// NewLAN makes a switch with no ports.
func NewLAN() (*LAN, error) {
	ns, err := NewNamespace()
	if err != nil {
		return nil, err
	}
	return &LAN{ns: ns}, ns.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = switchDevice
		if err := netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs}); err != nil {
			return fmt.Errorf("make a bridge: %w", err)
		}
		return Configure(switchDevice, "")
	})
}

// Close removes the switch, and with it the devices that Attach made.
func (l *LAN) Close() error { return l.ns.Close() }

// Port is where one namespace is plugged into a LAN.
type Port struct {
	lan  *LAN
	name string
}

// Attach gives a namespace a device on the LAN, with an address in CIDR form. A nil namespace is
// the tests' own.
func (l *LAN) Attach(ns *Namespace, device, address string) (*Port, error) {
	l.ports++
	p := &Port{lan: l, name: fmt.Sprint("port", l.ports)}
	plug := func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = device
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerNamespace = p.name, netlink.NsFd(l.ns.file.Fd())
		if err := netlink.LinkAdd(veth); err != nil {
			return fmt.Errorf("make %s: %w", device, err)
		}
		return Configure(device, "", address)
	}
	var err error
	if ns == nil {
		err = plug()
	} else {
		err = ns.Do(plug)
	}
	if err != nil {
		return nil, err
	}
	return p, errors.Join(p.Mend(), l.ns.Do(func() error { return Configure(p.name, "") }))
}

// Cut makes the switch drop the port's packets. The link stays up, so nobody is told.
func (p *Port) Cut() error { return p.change(netlink.LinkSetNoMaster) }

// Mend undoes Cut.
func (p *Port) Mend() error {
	return p.change(func(port netlink.Link) error {
		bridge, err := netlink.LinkByName(switchDevice)
		if err != nil {
			return err
		}
		return netlink.LinkSetMaster(port, bridge)
	})
}

func (p *Port) change(f func(netlink.Link) error) error {
	return p.lan.ns.Do(func() error {
		port, err := netlink.LinkByName(p.name)
		if err == nil {
			err = f(port)
		}
		if err != nil {
			return fmt.Errorf("change %s of the switch: %w", p.name, err)
		}
		return nil
	})
}
