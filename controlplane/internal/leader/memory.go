package leader

import (
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// evict takes a locked sandbox off a host that is short of memory, if the host still asks for that.
// To its owner the sandbox goes on running, so it is resumed as soon as there is room.
func (l *Leader) evict(sb state.Sandbox) error {
	if !sb.HasVM() {
		return nil
	}
	release, routed := l.traffic.hold(sb.ID)
	defer release()
	status, err := l.inspect(sb)
	switch {
	case err != nil || status.Evict == "" || status.Evict == hostrpc.EvictIdle && routed:
		return err
	case sb.Phase == state.Warm:
		return l.retire(sb)
	}
	c, err := l.capture(sb, hostrpc.CaptureRequest{Pause: true, Resume: true})
	if err != nil {
		return err
	}
	return l.recordPause(sb, state.PauseSandbox{Capture: c, Dozing: true, Displaced: true, Idle: status.Evict == hostrpc.EvictIdle})
}
