package docker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/await"
)

// reservedFor is how long a port that was chosen at a create is kept free for the start.
const reservedFor = time.Minute

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// ports publishes containers' TCP ports on this machine's loopback. The numbers are chosen at the
// create and stored with the container, so they are the same after a restart of the endpoint.
type ports struct {
	*Server
	mu        sync.Mutex
	reserved  map[netip.AddrPort]*net.TCPListener
	published map[string]*publication // by the container's ID
}

// publication is one container's listeners.
type publication struct {
	container *box
	listeners map[netip.AddrPort]*net.TCPListener
	// cancel ends the connections.
	cancel context.CancelFunc
}

func newPorts(s *Server) *ports {
	return &ports{Server: s, reserved: map[netip.AddrPort]*net.TCPListener{}, published: map[string]*publication{}}
}

func listenAt(address netip.AddrPort) (*net.TCPListener, error) {
	return net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
}

// check refuses what cannot be published, and gives every binding of a new container its address and number.
func (p *ports) check(config *container.Config, host *container.HostConfig) error {
	if host.PublishAllPorts {
		if host.PortBindings == nil {
			host.PortBindings = network.PortMap{}
		}
		for port := range config.ExposedPorts {
			if len(host.PortBindings[port]) == 0 {
				host.PortBindings[port] = []network.PortBinding{{}}
			}
		}
	}
	for port, bindings := range host.PortBindings {
		if len(bindings) > 0 && port.Proto() != network.TCP {
			return engine.Unsupported("publishing the port "+port.String(), "Only TCP ports can be published, each with -p.")
		}
		for i := range bindings {
			if err := p.settle(&bindings[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *ports) settle(b *network.PortBinding) error {
	switch {
	case b.HostIP == netip.IPv6Unspecified():
		b.HostIP = netip.IPv6Loopback()
	case !b.HostIP.IsValid() || b.HostIP.IsUnspecified():
		b.HostIP = loopback
	case !b.HostIP.IsLoopback():
		return engine.Unsupported("publishing a port on "+b.HostIP.String(), "Ports appear on this machine's loopback, so leave the address out.")
	}
	if b.HostPort == "" {
		b.HostPort = "0"
	}
	choices, err := network.ParsePortRange(b.HostPort)
	if err != nil {
		return engine.Invalid("invalid host port: %v", err)
	}
	if choices.Start() != 0 && choices.Start() == choices.End() {
		b.HostPort = strconv.Itoa(int(choices.Start()))
		return nil // as in Docker, it has to be free only at the start
	}
	for choice := range choices.All() {
		var l *net.TCPListener
		if l, err = listenAt(netip.AddrPortFrom(b.HostIP, choice.Num())); err != nil {
			continue
		}
		number := l.Addr().(*net.TCPAddr).Port
		b.HostPort = strconv.Itoa(number)
		p.reserve(netip.AddrPortFrom(b.HostIP, uint16(number)), l)
		return nil
	}
	return fmt.Errorf("find a free port to publish: %w", err)
}

func (p *ports) reserve(address netip.AddrPort, l *net.TCPListener) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reserved[address] = l
	time.AfterFunc(reservedFor, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.reserved[address] == l {
			delete(p.reserved, address)
			_ = l.Close()
		}
	})
}

// of returns the container's ports. Those that are only exposed have no binding.
func (p *ports) of(c *box) network.PortMap {
	all := network.PortMap{}
	for port := range c.Config.ExposedPorts {
		all[port] = nil
	}
	for port, bindings := range c.Host.PortBindings {
		all[port] = bindings
	}
	return all
}

// targets gives the container's port for each address on this machine.
func targets(c *box) map[netip.AddrPort]uint16 {
	all := map[netip.AddrPort]uint16{}
	for port, bindings := range c.Host.PortBindings {
		for _, b := range bindings {
			// Any key of the team can write a sandbox's metadata, and so is not trusted with the address.
			if number, err := strconv.ParseUint(b.HostPort, 10, 16); err == nil && b.HostIP.IsLoopback() {
				all[netip.AddrPortFrom(b.HostIP, uint16(number))] = port.Num()
			}
		}
	}
	return all
}

// open publishes all of a container's ports or none. It does nothing if they are open.
func (p *ports) open(c *box) error {
	wanted := targets(c)
	for address := range wanted {
		p.releaseIfStale(address, c)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(wanted) == 0 || p.published[c.ID] != nil {
		return nil
	}
	ctx, cancel := context.WithCancel(p.life)
	pub := &publication{container: c, listeners: map[netip.AddrPort]*net.TCPListener{}, cancel: cancel}
	for address := range wanted {
		l, err := p.reserved[address], error(nil)
		if delete(p.reserved, address); l == nil {
			l, err = listenAt(address)
		}
		if errors.Is(err, syscall.EADDRINUSE) {
			err = engine.Errorf(http.StatusInternalServerError, "Bind for %s failed: port is already allocated", address)
		}
		if err != nil {
			pub.close()
			return err
		}
		pub.listeners[address] = l
	}
	p.published[c.ID] = pub
	for address, l := range pub.listeners {
		go accept(ctx, l, c, wanted[address])
	}
	return nil
}

// releaseIfStale closes the ports of another container that has the address, if it has stopped unnoticed.
func (p *ports) releaseIfStale(address netip.AddrPort, claimant *box) {
	var holder *box
	p.mu.Lock()
	for id, pub := range p.published {
		if id != claimant.ID && pub.listeners[address] != nil {
			holder = pub.container
		}
	}
	p.mu.Unlock()
	if holder == nil {
		return
	}
	state, err := p.containers.state(p.life, holder)
	if isGone(err) || err == nil && !state.Running && state.Status != container.StateCreated {
		p.close(holder.ID)
	}
}

// close frees a container's ports before it returns.
func (p *ports) close(id string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pub := p.published[id]; pub != nil {
		delete(p.published, id)
		pub.close()
	}
}

func (p *ports) closeAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pub := range p.published {
		pub.close()
	}
	for _, l := range p.reserved {
		_ = l.Close()
	}
	clear(p.published)
	clear(p.reserved)
}

func (pub *publication) close() {
	pub.cancel()
	for _, l := range pub.listeners {
		_ = l.Close()
	}
}

// accept serves a listener until it is closed.
func accept(ctx context.Context, l *net.TCPListener, c *box, port uint16) {
	for {
		conn, err := l.AcceptTCP()
		if err == nil {
			go forward(ctx, conn, c, port)
		} else if errors.Is(err, net.ErrClosed) || !await.Sleep(ctx, time.Second) { // a lack of descriptors passes
			return
		}
	}
}

// forward joins a connection to the container's port. It passes the end of either direction on, and
// turns a failure into a reset, so that the client does not take a cut stream for a whole one.
func forward(ctx context.Context, conn *net.TCPConn, c *box, port uint16) {
	defer conn.Close()
	guest, err := c.Agent.Dial(ctx, port)
	// A tunnel uses up a connection to the cluster. This opens another, so that the next waits for no handshake.
	go func() { _ = c.Agent.Health(ctx) }()
	if err != nil {
		_ = conn.SetLinger(0)
		return
	}
	defer guest.Close()
	reset := func() {
		_ = conn.SetLinger(0)
		_, _ = conn.Close(), guest.Close()
	}
	// When the container stops, what it has sent is still on its way.
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now().Add(10 * time.Second)) })()
	var up sync.WaitGroup
	up.Go(func() {
		if _, err := io.Copy(guest, conn); err != nil {
			reset()
		}
		_ = guest.CloseWrite()
	})
	if _, err := io.Copy(conn, guest); err != nil {
		reset()
	}
	_ = conn.CloseWrite()
	up.Wait()
}
