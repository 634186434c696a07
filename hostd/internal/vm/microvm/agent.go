package microvm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// agentTimeout bounds a call to the agent of a guest that is already running.
	agentTimeout  = 2 * time.Minute
	maxAgentReply = 64 << 10
	// hangUpTime lets a guest close its side of a connection.
	hangUpTime = 100 * time.Millisecond
	// clockTolerance is how late the time may reach a guest before it is sent again.
	clockTolerance = 300 * time.Millisecond
)

// URL returns the base URL of a guest's port, for use with Transport.
func URL(port int) string { return "http://" + net.JoinHostPort(agentapi.GuestIP, strconv.Itoa(port)) }

// Transport reaches the guest. Its connections are this VM's alone, and end with it.
func (v *VM) Transport() http.RoundTripper { return v.transport }

// Envd returns a client of the guest's agent.
func (v *VM) Envd() envd.Client {
	return envd.Client{HTTP: newHTTPClient(v.transport), Base: URL(agentapi.Port)}
}

// Control returns a client for agentapi's methods, given a transport that reaches a guest.
func Control(transport http.RoundTripper) rpc.Client {
	return rpc.Client{HTTP: newHTTPClient(control{transport}), Base: URL(agentapi.Port), MaxReplyBytes: maxAgentReply}
}

func newHTTPClient(transport http.RoundTripper) *http.Client {
	return &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// control marks requests as hostd's own.
type control struct{ http.RoundTripper }

func (c control) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set(agentapi.ControlHeader, "1")
	return c.RoundTripper.RoundTrip(r)
}

// callAgent calls the guest's agent. It drops the error's code, so that a guest cannot pass its refusal off as the host's.
func callAgent[Req, Resp any](ctx context.Context, v *VM, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	resp, err := m.Call(ctx, Control(v.transport), req)
	if err != nil {
		err = errors.New("the guest's agent: " + err.Error())
	}
	return resp, err
}

func (v *VM) defaults(env map[string]string) agentapi.Defaults {
	d := v.Meta.Defaults
	d.Env = map[string]string{}
	maps.Copy(d.Env, v.Meta.Defaults.Env)
	maps.Copy(d.Env, env)
	v.addTrustVariables(d.Env)
	return d
}

func (v *VM) identify(ctx context.Context, g Guest) error {
	version, err := v.transport.Greet(ctx, agentapi.Identity{Defaults: v.defaults(g.Env), SandboxID: g.Sandbox, Epoch: g.Epoch})
	if err != nil {
		return fmt.Errorf("give the guest's agent its identity: %w", err)
	}
	v.Meta.Agent = min(version, agentapi.Version)
	return nil
}

// setClock sends the time in a greeting, whose code the guest has already paged in. It tries twice, because the idle
// connection that the first try reuses may have broken, as during a long freeze.
func (v *VM) setClock(ctx context.Context) error {
	if _, err := v.transport.greet(ctx, agentapi.Identity{}); err == nil {
		return nil
	}
	_, err := v.transport.greet(ctx, agentapi.Identity{})
	return err
}

// tellTime sends a guest the host's time. If the guest was slow to answer, as when its memory comes from the store, the
// time that it set was already old, so it is sent again.
func tellTime(send func(now time.Time) error) error {
	for range 3 {
		sent := time.Now()
		if err := send(sent); err != nil || time.Since(sent) <= clockTolerance {
			return err
		}
	}
	return nil
}

// Configure replaces what Guest.Env added, and applies any change to Meta.Defaults.
func (v *VM) Configure(ctx context.Context, env map[string]string) error {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	return v.during(ctx, func(ctx context.Context) error {
		_, err := callAgent(ctx, v, agentapi.SetDefaults, v.defaults(env))
		return err
	})
}

// Sync writes the guest's dirty file data to its drives, and takes its deleted files out of them.
func (v *VM) Sync(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	return v.during(ctx, func(ctx context.Context) error {
		if _, err := callAgent(ctx, v, agentapi.Sync, rpc.Empty{}); err != nil {
			return fmt.Errorf("flush the file systems: %w", err)
		}
		v.DiscardFreeBlocks(ctx)
		return nil
	})
}

// hangUp closes the connections to the agent, which every restored guest would otherwise have to
// reset before its first command. A failure costs only that.
func (v *VM) hangUp(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	v.transport.CloseIdleConnections()
	// Make one last call: by its reply, the agent has seen the other connections close.
	last := v.Envd()
	last.Header = http.Header{"Connection": {"close"}}
	_ = last.Health(ctx)
	await.Sleep(ctx, hangUpTime)
}
