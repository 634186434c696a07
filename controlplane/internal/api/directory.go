package api

import (
	"context"
	"iter"

	"github.com/warren-vm/warren/controlplane/internal/gateway"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// NewDirectory returns what the gateway finds sandboxes with.
func NewDirectory(cfg Config) gateway.Directory { return directory{cfg} }

type directory struct {
	Config
}

func (d directory) Lookup(_ context.Context, id string) (gateway.Sandbox, error) {
	sb, ok := d.Store.View().SandboxByID(id)
	if !ok || sb.Phase == state.Warm {
		return gateway.Sandbox{}, &gateway.NotRunningError{}
	}
	return gateway.Sandbox{AccessToken: sb.AccessToken, TrafficToken: sb.TrafficToken, MaskHost: sb.MaskHost, HTTPSPorts: sb.HTTPSPorts}, nil
}

func (d directory) Route(ctx context.Context, id string, opts gateway.RouteOptions) (gateway.Route, error) {
	l, err := d.Leader(ctx)
	if err != nil {
		return gateway.Route{}, err
	}
	switch sb, err := l.Route(ctx, id, opts.Wake, opts.Refused); {
	case err != nil:
		return gateway.Route{}, err
	case sb.Phase == state.Running:
		// The transport knows the host's address, which can change under a request.
		return gateway.Route{Address: sb.Host, Transport: d.Fleet.Transport(sb.Host), Epoch: sb.Epoch}, nil
	case sb.Phase == state.Paused:
		return gateway.Route{}, &gateway.NotRunningError{Reason: "it is paused"}
	default:
		return gateway.Route{}, &gateway.NotRunningError{Reason: sb.End.Reason}
	}
}

func (d directory) AccessTokens() iter.Seq2[string, string] {
	view := d.Store.View()
	return func(yield func(id, token string) bool) {
		for _, phase := range []state.Phase{state.Running, state.Paused} {
			for sb := range view.SandboxesIn(phase) {
				if !yield(sb.ID, sb.AccessToken) {
					return
				}
			}
		}
	}
}
