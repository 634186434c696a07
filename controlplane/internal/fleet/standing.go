package fleet

import (
	"maps"
	"net"
	"slices"
	"time"
)

// Expect gives the fleet a host's stored standing, as at the start of a term. Reports have gone to
// another node meanwhile, so a silence counts from now.
func (f *Fleet) Expect(id string, cordoned bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	h := f.host(id)
	if h.cordoned = cordoned; !h.status().Up() {
		h.seenAt, h.since, h.severed = time.Time{}, time.Now(), false
	}
}

// SetCordoned keeps new VMs off the host, or lets them on again.
func (f *Fleet) SetCordoned(id string, cordoned bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.host(id).cordoned = cordoned
	f.notify()
}

// Silent returns the hosts that have not reported for that long.
func (f *Fleet) Silent(least time.Duration) (hosts []Status) {
	f.mu.Lock()
	defer f.mu.Unlock()
	at := time.Now()
	for _, h := range f.all {
		if at.Sub(h.since) >= least {
			hosts = append(hosts, h.statusAt(at))
		}
	}
	return hosts
}

// Sever fails every call and stream to a host that has been given up on, and makes it Gone until it
// reports again. TCP alone would keep a call to a vanished host, and the lock of the call's sandbox,
// for many minutes.
func (f *Fleet) Sever(id string) {
	f.mu.Lock()
	h := f.host(id)
	if h.severed {
		f.mu.Unlock()
		return
	}
	h.severed = true
	h.wake()
	f.notify()
	open := slices.Collect(maps.Keys(h.conns))
	f.mu.Unlock()
	for _, c := range open {
		_ = c.Close()
	}
}

// Remove takes a host out of placement for good, and severs it.
func (f *Fleet) Remove(id string) {
	f.Sever(id)
	f.mu.Lock()
	defer f.mu.Unlock()
	h := f.host(id)
	h.removed = true
	h.forget(len(h.recent))
	f.all = slices.DeleteFunc(f.all, func(other *host) bool { return other == h })
}

// conn is a connection that Sever can close.
type conn struct {
	net.Conn
	host *host
}

// dialed keeps a new connection for Sever, or notes that the host refuses connections.
func (h *host) dialed(raw net.Conn, err error) (net.Conn, error) {
	h.fleet.mu.Lock()
	defer h.fleet.mu.Unlock()
	if err != nil {
		h.refusing = true
		return nil, err
	}
	c := &conn{raw, h}
	h.conns[c] = true
	return c, nil
}

func (c *conn) Close() error {
	c.host.fleet.mu.Lock()
	delete(c.host.conns, c)
	c.host.fleet.mu.Unlock()
	return c.Conn.Close()
}
