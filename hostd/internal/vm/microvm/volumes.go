package microvm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelink"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// holdTimeout is how long a capture waits for a change to a persistent volume to finish.
const holdTimeout = 15 * time.Second

// Mounted is a persistent volume in a guest, and the port of its helper there.
type Mounted struct {
	hostrpc.Mount
	Port int `json:"port"`
}

// links are a VM's connections to its mounts.
type links struct {
	mu   sync.Mutex
	open map[Mounted]*volumelink.Link
}

// link makes these the only mounts that the host serves to the guest.
func (v *VM) link(id hostrpc.VM, mounts []Mounted) (all []*volumelink.Link) {
	v.links.mu.Lock()
	defer v.links.mu.Unlock()
	before := v.links.open
	v.links.open = make(map[Mounted]*volumelink.Link, len(mounts))
	for _, m := range mounts {
		l := before[m]
		if delete(before, m); l == nil {
			session := fmt.Sprintf("%s-%d-%d", id.Sandbox, id.Epoch, m.Port)
			l = volumelink.Open(v.life, volumelink.Config{
				Session: session,
				Dial:    func(ctx context.Context) (net.Conn, error) { return v.slot.Net.Dial(ctx, m.Port) },
				Call: func(ctx context.Context, req fileop.Request) fileop.Reply {
					return v.host.Volumes.Call(ctx, m.Volume, session, req)
				},
			})
		}
		v.links.open[m], all = l, append(all, l)
	}
	for _, l := range before {
		l.Close()
	}
	return all
}

// Relink serves an adopted VM's mounts again.
func (v *VM) Relink(id hostrpc.VM) { v.link(id, v.Meta.Mounts) }

// linkRestored serves the captured mounts that the guest is to keep. It comes before the greeting, since the agent itself
// can be blocked on one of them.
func (v *VM) linkRestored(g Guest) {
	v.link(g.VM, slices.DeleteFunc(slices.Clone(v.Meta.Mounts), func(m Mounted) bool { return !slices.Contains(g.Mounts, m.Mount) }))
}

// mountVolumes gives the guest exactly the mounts in g, whatever its capture had.
func (v *VM) mountVolumes(ctx context.Context, g Guest) error {
	if len(g.Mounts)+len(v.Meta.Mounts) == 0 {
		return nil
	}
	ports, err := agentapi.MountVolumes.Call(ctx, Control(v.transport), g.Mounts)
	if _, refused := errors.AsType[*rpc.Error](err); refused {
		return rpc.Errorf(rpc.Unmountable, "the guest cannot %v", err)
	} else if err != nil {
		return fmt.Errorf("mount the persistent volumes: %w", err)
	} else if len(ports) != len(g.Mounts) {
		return fmt.Errorf("the guest's agent gave %d ports for %d persistent volumes", len(ports), len(g.Mounts))
	}
	v.Meta.Mounts = nil
	for i, m := range g.Mounts {
		v.Meta.Mounts = append(v.Meta.Mounts, Mounted{m, ports[i]})
	}
	for _, l := range v.link(g.VM, v.Meta.Mounts) {
		select {
		case <-l.Ready():
		case <-ctx.Done():
			return fmt.Errorf("connect to the guest's mounts: %w", context.Cause(ctx))
		}
	}
	return nil
}

// holdVolumes keeps the guest from changing its persistent volumes until release is called.
func (v *VM) holdVolumes(ctx context.Context) (release func()) {
	ctx, cancel := context.WithTimeout(ctx, holdTimeout)
	defer cancel()
	var releases []func()
	v.links.mu.Lock()
	defer v.links.mu.Unlock()
	for _, l := range v.links.open {
		releases = append(releases, l.Hold(ctx))
	}
	return sync.OnceFunc(func() {
		for _, release := range releases {
			release()
		}
	})
}
