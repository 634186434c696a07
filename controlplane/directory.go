package controlplane

import (
	"context"
	"iter"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/gateway"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// notifyLeaderWait is how long a request that needs no leader waits to tell the leader of itself.
	notifyLeaderWait = 250 * time.Millisecond
	// confirmWait is how long it waits for the leader if its host doubts that the sandbox still exists.
	confirmWait = 2 * time.Second
	// catchUpWait bounds the wait of a signed URL that no sandbox of the replica has signed.
	catchUpWait = time.Second
)

// Methods that the leader serves to other nodes' gateways.
const (
	findSandbox rpc.Method[findRequest, whereabouts] = "/node/v1/find-sandbox"
	readApplied rpc.Method[rpc.Empty, uint64]        = "/node/v1/applied"
)

type findRequest struct {
	ID string `json:"id"`
	// Route says that a request is about to go to the sandbox. The other fields qualify it, as in
	// gateway.RouteOptions.
	Route   bool   `json:"route,omitempty"`
	Wake    bool   `json:"wake,omitempty"`
	Refused uint64 `json:"refused,omitempty"`
}

// whereabouts is what a gateway needs of a sandbox. It is zero for one that users cannot know.
type whereabouts struct {
	Phase  state.Phase     `json:"phase,omitempty"`
	Host   string          `json:"host,omitempty"`
	Epoch  uint64          `json:"epoch,omitempty"`
	Since  time.Time       `json:"since,omitzero"`
	Reason string          `json:"reason,omitempty"`
	Access gateway.Sandbox `json:"access"`
}

func whereaboutsOf(sb state.Sandbox) whereabouts {
	if sb.Phase == state.Warm {
		return whereabouts{}
	}
	return whereabouts{sb.Phase, sb.Host, sb.Epoch, sb.RunningSince, sb.End.Reason, gateway.Sandbox{
		AccessToken: sb.AccessToken, TrafficToken: sb.TrafficToken, MaskHost: sb.MaskHost, HTTPSPorts: sb.HTTPSPorts,
	}}
}

func (n *node) findSandbox(ctx context.Context, l *leader.Leader, req findRequest) (whereabouts, error) {
	if !req.Route {
		sb, _ := n.store.View().SandboxByID(req.ID)
		return whereaboutsOf(sb), nil
	}
	sb, err := l.Sandboxes.Route(ctx, req.ID, req.Wake, req.Refused)
	return whereaboutsOf(sb), err
}

func (n *node) readApplied(context.Context, *leader.Leader, rpc.Empty) (uint64, error) {
	return n.raft.Applied(), nil
}

// catchUp returns once the replica holds every change that was acknowledged before the call.
func (n *node) catchUp(ctx context.Context) error {
	index, err := askLeader(ctx, n, readApplied, n.readApplied, rpc.Empty{})
	if err != nil {
		return err
	}
	return n.raft.AwaitApplied(ctx, index)
}

// directory finds sandboxes for the gateway. It believes the local replica where being behind does
// no harm: tokens never change, an end is final, and a host refuses an epoch that is over. For all
// else it asks the leader, which is quicker than waiting for the log.
type directory struct{ *node }

func (d directory) Lookup(ctx context.Context, id string) (_ gateway.Sandbox, err error) {
	sb, _ := d.store.View().SandboxByID(id)
	at := whereaboutsOf(sb)
	if at.Phase == "" {
		if at, err = askLeader(ctx, d.node, findSandbox, d.findSandbox, findRequest{ID: id}); err == nil && at.Phase == "" {
			err = &gateway.NotRunningError{}
		}
	}
	return at.Access, err
}

func (d directory) Route(ctx context.Context, id string, opts gateway.RouteOptions) (gateway.Route, error) {
	switch at, unconfirmed, err := d.locate(ctx, findRequest{ID: id, Route: true, Wake: opts.Wake, Refused: opts.Refused}, opts.Confirm); {
	case err != nil:
		return gateway.Route{}, err
	case at.Phase == state.Running:
		// The transport knows the host's address, which can change under a request.
		run := toRun{d.hosts, at.Host, hostrpc.VM{Sandbox: id, Epoch: at.Epoch}}
		// The first release's hostd tells of no activity, and any later one does within seconds.
		host, _ := d.store.View().Hosts().Get(at.Host)
		return gateway.Route{
			Address: at.Host, Transport: run, Epoch: at.Epoch, Since: at.Since, Unconfirmed: unconfirmed, AskFirst: !host.ToldUntil.IsZero(), Over: run.over,
		}, nil
	case at.Phase == state.Paused:
		return gateway.Route{}, &gateway.NotRunningError{Reason: "it is paused"}
	default:
		return gateway.Route{}, &gateway.NotRunningError{Reason: at.Reason}
	}
}

func (d directory) locate(ctx context.Context, req findRequest, confirm bool) (at whereabouts, unconfirmed bool, err error) {
	view := d.store.View()
	sb, _ := view.SandboxByID(req.ID)
	if sb.Phase == state.Ended {
		return whereaboutsOf(sb), false, nil
	}
	// After a refusal the replica may be behind by any number of epochs.
	if sb.Phase != state.Running || req.Refused != 0 {
		at, err = askLeader(ctx, d.node, findSandbox, d.findSandbox, req)
		return at, false, err
	}
	// The leader holds back a pause for idleness while a request that it knows of is on its way.
	l, _ := d.leading()
	follows := l == nil && d.raft.Leader().ID != ""
	if l != nil {
		if at, err := d.findSandbox(ctx, l, req); err == nil {
			return at, false, nil
		}
	} else if follows && (confirm || view.Pools().PolicyOf(sb.Team, sb.TemplateID).PauseAfterIdle.Value() > 0) {
		wait := notifyLeaderWait
		if confirm {
			wait = confirmWait
		}
		brief, cancel := context.WithTimeout(ctx, wait)
		defer cancel()
		if at, err := askLeader(brief, d.node, findSandbox, d.findSandbox, req); err == nil {
			return at, false, nil
		}
	}
	return whereaboutsOf(sb), follows && !confirm, nil
}

// AccessTokens yields those of the replica, and then those that catching up has brought.
func (d directory) AccessTokens() iter.Seq2[string, string] {
	return func(yield func(id, token string) bool) {
		applied, before := d.raft.Applied(), d.store.View()
		for id, token := range before.AccessTokens() {
			if !yield(id, token) {
				return
			}
		}
		ctx, cancel := context.WithTimeout(context.Background(), catchUpWait)
		defer cancel()
		if d.catchUp(ctx) == nil && d.raft.Applied() > applied {
			for _, sb := range d.store.View().SandboxesChangedSince(before) {
				if (sb.Phase == state.Running || sb.Phase == state.Paused) && !yield(sb.ID, sb.AccessToken) {
					return
				}
			}
		}
	}
}
