// Package hostwork knows the work that hosts were given and that Raft does not show yet: builds,
// conversions and uploads. It runs builds on hosts, keeps the work's captures from being taken for
// garbage, and decides which registry logins a host may read.
package hostwork

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

const (
	// BuildTimeout bounds one try of a build.
	BuildTimeout = 2 * time.Hour
	// HostTimeout is how long a build or a pull waits for a host. The base template's waits for ever.
	HostTimeout = 10 * time.Minute
	// lookAgainAfter is how often a build that waits for a permit looks for hosts that have gained room.
	lookAgainAfter = 5 * time.Second
)

// Owner is safe for concurrent use.
type Owner struct {
	term *term.Term
	*shared
}

type shared struct {
	builds term.Permits
	logins loginGrants

	mu sync.Mutex
	// building holds the captures that are being made, with their hosts.
	building map[string]string
}

// New returns an owner that needs Bind.
func New() Owner {
	return Owner{shared: &shared{builds: term.Permits{Limit: hostrpc.ParallelBuilds}, building: map[string]string{}}}
}

// Bind sets the term that this copy of the owner works in.
func (o *Owner) Bind(t *term.Term) { o.term = t }

// Expect keeps the host from being told to forget captures that it is about to make, until release.
func (o *Owner) Expect(host string, captures ...string) (release func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, id := range captures {
		o.building[id] = host
	}
	return func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		for _, id := range captures {
			delete(o.building, id)
		}
	}
}

// Expects reports whether a host is making the capture.
func (o *Owner) Expects(capture string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	_, ok := o.building[capture]
	return ok
}

// Busy reports whether the host is making any capture.
func (o *Owner) Busy(host string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Contains(slices.Collect(maps.Values(o.building)), host)
}

// ForTemplate makes the request one for a template's capture.
func ForTemplate(req hostrpc.BuildRequest, traits state.Traits) hostrpc.BuildRequest {
	req.Capture, req.Machine, req.Init = ids.New(ids.Built), traits.Machine, traits.Init
	req.StartCommand, req.ReadyCommand, req.StartEnv = traits.StartCommand, traits.ReadyCommand, traits.BuildEnv
	return req
}

// Build runs a build on the least busy of the hosts that suit it. The host is not told to forget its
// captures until record has returned. suits is called under the fleet's mutex.
func (o *Owner) Build(ctx context.Context, suits func(fleet.Status) bool, party term.Party, req hostrpc.BuildRequest, onOutput func(hostrpc.BuildOutput),
	record func(fleet.Status, state.Capture, hostrpc.BuildResult) error,
) error {
	team, ticket := party.Team, o.builds.NewTicket(party)
	defer ticket.Release()
	host, err := o.awaitPermit(ctx, ticket, suits)
	if err != nil {
		return err
	}
	captures := []string{req.Capture}
	for _, step := range req.Steps {
		captures = append(captures, step.Capture)
	}
	defer o.Expect(host.ID, slices.DeleteFunc(captures, func(id string) bool { return id == "" })...)()
	links, reads := linksOfBuild(o.term.View(), req)
	defer o.GrantLogins(host.ID, team, reads)()

	if onOutput == nil {
		onOutput = func(hostrpc.BuildOutput) {}
	}
	limited, cancel := context.WithTimeout(ctx, BuildTimeout)
	defer cancel()
	result, err := hostrpc.Build.Call(limited, o.term.Fleet.Client(host.ID), req, onOutput)
	if err != nil {
		return BuildError(host.ID, err)
	}
	if result.Failure == "" && req.Init == hostrpc.InitSystemd && result.Init != req.Init {
		return rpc.Errorf(rpc.Invalid, "host %s cannot run systemd in a template; upgrade it", host.ID)
	}
	if result.Failure == "" && req.Capture != "" {
		crashpoint.Reach("build-captured")
		o.term.Fleet.Remember(host.ID, req.Capture)
	}
	return record(host, state.Capture{ID: req.Capture, Team: team, Class: host.Class, Machine: req.Machine, Parent: req.From, Links: links, CreatedAt: term.Now()}, result)
}

// awaitPermit returns the first suitable host to give the ticket a permit. So a build does not stay
// behind one host's long builds while another host comes free, or joins.
func (o *Owner) awaitPermit(ctx context.Context, ticket *term.Ticket, suits func(fleet.Status) bool) (fleet.Status, error) {
	need := fleet.Need{CaptureFor: func(h fleet.Status) (string, bool) { return "", suits(h) }}
	for {
		changed := o.term.Fleet.Changed()
		hosts, err := o.term.Fleet.Fittest(ctx, need)
		if err != nil {
			return fleet.Status{}, Transient{Err: rpc.Errorf(rpc.Unavailable, "no host can run the build now: %v", err)}
		}
		if host, ok := ticket.Ask(hosts...); ok {
			return host, nil
		}
		select {
		case <-ticket.Granted:
		case <-changed:
		case <-time.After(lookAgainAfter):
		case <-ctx.Done():
			return fleet.Status{}, ctx.Err()
		case <-o.term.Ctx.Done():
			return fleet.Status{}, term.ErrSteppedDown
		}
	}
}

// Transient is an error of a build that another try may not meet. All others are final.
type Transient struct{ Err error }

func (t Transient) Error() string { return t.Err.Error() }

// Unwrap returns the cause.
func (t Transient) Unwrap() error { return t.Err }

// BuildError words a host's error, and makes it Transient if the host was down or full.
func BuildError(host string, err error) error {
	if fleet.Broken(err) || errors.Is(err, rpc.Busy) || errors.Is(err, rpc.Unavailable) {
		return Transient{Err: term.HostError("build", host, err)}
	}
	return term.HostError("build", host, err)
}
