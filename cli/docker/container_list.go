package docker

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/docker/go-units"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/warren-vm/warren/cli/docker/engine"
)

const (
	// lookTimeout keeps one guest that does not answer from holding up a listing.
	lookTimeout = 30 * time.Second
	// abandonedAfter is how long an ended container's own endpoint has to remove it, before a listing by any other does.
	abandonedAfter = time.Minute
)

// listed is a container in a listing.
type listed struct {
	*box
	observed
	// unanswered is set if its sandbox runs, but its guest did not say in what state it is.
	unanswered error
}

func (l listed) state() container.State {
	if l.unanswered != nil {
		return container.State{Status: container.StateRunning, Running: true}
	}
	return l.observed.state()
}

// observeAll finds the states of the containers of a listing, and leaves out those that are gone.
func (cs *containers) observeAll(ctx context.Context, all []*box) []listed {
	var mu sync.Mutex
	found := map[*box]listed{}
	_ = forEach(all, func(c *box) error { // only returns what it ignores
		o, known := observeSandbox(c.Sandbox)
		var err error
		if !known {
			o, err = cs.lookListed(ctx, c)
		}
		if mu.Lock(); !isGone(err) {
			found[c] = listed{c, o, err}
		}
		mu.Unlock()
		return nil
	})
	var present []listed
	for _, c := range all {
		if l, ok := found[c]; ok {
			present = append(present, l)
		}
	}
	return present
}

func (cs *containers) lookListed(ctx context.Context, c *box) (o observed, err error) {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	if c, err = cs.bySandbox(ctx, c.Sandbox.ID, c.ID); err != nil {
		return o, err
	}
	if o, err = cs.look(ctx, c); err == nil && c.Host.AutoRemove && c.Owner != cs.owner && o.stopped() && time.Since(o.FinishedAt) > abandonedAfter {
		if cs.remove(ctx, c) == nil {
			return o, noSuchContainer(c.ID)
		}
	}
	return o, err
}

// selectContainers applies the filters that need no call to a guest.
func (cs *containers) selectContainers(ctx context.Context, filters engine.Filters) ([]*box, error) {
	var names []*regexp.Regexp
	for _, text := range filters["name"] {
		pattern, err := regexp.Compile(text)
		if err != nil {
			return nil, engine.Invalid("invalid filter 'name=%.100s': %v", text, err)
		}
		names = append(names, pattern)
	}
	created := map[string]time.Time{}
	for _, ref := range slices.Concat(filters["before"], filters["since"]) {
		c, err := cs.find(ctx, ref)
		if err != nil {
			return nil, err
		}
		created[ref] = c.Sandbox.CreatedAt
	}
	imageIDs := map[string]string{}
	for _, ref := range filters["ancestor"] {
		img, err := cs.imageFor(ctx, ref)
		if err != nil && !isGone(err) {
			return nil, err
		}
		imageIDs[ref] = img.ID
	}
	all, err := cs.all(ctx)
	return slices.DeleteFunc(all, func(c *box) bool {
		named := len(names) == 0 || slices.ContainsFunc(names, func(p *regexp.Regexp) bool { return p.MatchString(c.Name) || p.MatchString("/"+c.Name) })
		selected := named && filters.MatchLabels(c.Config.Labels) &&
			filters.Any("id", func(prefix string) bool { return strings.HasPrefix(c.ID, prefix) }) &&
			filters.Any("ancestor", func(ref string) bool { return c.ImageID == imageIDs[ref] || c.Config.Image == ref }) &&
			filters.Any("before", func(ref string) bool { return c.Sandbox.CreatedAt.Before(created[ref]) }) &&
			filters.Any("since", func(ref string) bool { return c.Sandbox.CreatedAt.After(created[ref]) }) &&
			filters.Any("network", func(name string) bool { return name == c.network() })
		return !selected
	}), err
}

func (cs *containers) serveList(r *engine.Request) error {
	filters, err := r.Filters("id", "name", "label", "status", "exited", "ancestor", "before", "since", "network")
	if err != nil {
		return err
	}
	for _, name := range []string{"before", "since"} {
		if ref := r.Query.Get(name); ref != "" {
			filters[name] = []string{ref}
		}
	}
	for _, status := range filters["status"] {
		if err := container.ValidateContainerState(container.ContainerState(status)); err != nil {
			return engine.Invalid("invalid filter 'status=%.100s': %v", status, err)
		}
	}
	for _, code := range filters["exited"] {
		if _, err := strconv.Atoi(code); err != nil {
			return engine.Invalid("invalid filter 'exited=%.100s'", code)
		}
	}
	limit, err := strconv.Atoi(cmp.Or(r.Query.Get("limit"), "0"))
	if err != nil {
		return engine.Invalid("the limit %.100q is not a number", r.Query.Get("limit"))
	}
	selected, err := cs.selectContainers(r.Context(), filters)
	if err != nil {
		return err
	}
	all := r.Bool("all") || limit > 0 || len(filters["status"]) > 0
	summaries := []container.Summary{}
	for _, l := range cs.observeAll(r.Context(), selected) {
		s := l.state()
		if (all || s.Running) && (limit <= 0 || len(summaries) < limit) &&
			filters.Any("status", func(status string) bool { return status == string(s.Status) }) &&
			filters.Any("exited", func(code string) bool { return s.Status == container.StateExited && code == strconv.Itoa(s.ExitCode) }) {
			summaries = append(summaries, cs.summary(l))
		}
	}
	return r.JSON(http.StatusOK, summaries)
}

func (cs *containers) servePrune(r *engine.Request) error {
	filters, err := r.Filters("label", "label!")
	if err != nil {
		return err
	}
	selected, err := cs.selectContainers(r.Context(), filters)
	if err != nil {
		return err
	}
	var report container.PruneReport
	for _, l := range cs.observeAll(r.Context(), selected) {
		if l.state().Running {
			continue
		}
		if removed, err := cs.prune(r.Context(), l.box); removed {
			report.ContainersDeleted = append(report.ContainersDeleted, l.ID)
		} else if err != nil && !isGone(err) {
			return err
		}
	}
	return r.JSON(http.StatusOK, report)
}

// prune removes a container unless it has been started since the listing, which can be long ago.
func (cs *containers) prune(ctx context.Context, listed *box) (removed bool, _ error) {
	c, err := cs.bySandbox(ctx, listed.Sandbox.ID, listed.ID)
	if err != nil {
		return false, err
	}
	c.turn.Lock()
	defer c.turn.Unlock()
	if o, err := cs.look(ctx, c); err != nil || o.state().Running {
		return false, err
	}
	err = cs.remove(ctx, c)
	return err == nil, err
}

func (s *spec) argv() []string { return slices.Concat(s.Config.Entrypoint, s.Config.Cmd) }

// network returns the name that Docker has for the container's.
func (s *spec) network() string {
	if s.Host.NetworkMode.IsNone() || s.Config.NetworkDisabled {
		return "none"
	}
	return "bridge"
}

// networks has no addresses, since none reaches a guest from the client's machine.
func (s *spec) networks() map[string]*network.EndpointSettings {
	return map[string]*network.EndpointSettings{s.network(): {}}
}

func (cs *containers) summary(l listed) container.Summary {
	s := container.Summary{
		ID: l.ID, Names: []string{"/" + l.Name}, Image: l.Config.Image, ImageID: l.ImageID, Command: strings.Join(l.argv(), " "),
		Created: l.Sandbox.CreatedAt.Unix(), Labels: l.Config.Labels, State: l.state().Status, Status: l.describe(),
		Ports: []container.PortSummary{}, Mounts: []container.MountPoint{}, NetworkSettings: &container.NetworkSettingsSummary{Networks: l.networks()},
	}
	s.HostConfig.NetworkMode, s.HostConfig.Annotations = l.network(), l.Host.Annotations
	if !l.state().Running {
		return s
	}
	for port, bindings := range cs.ports.of(l.box) {
		if len(bindings) == 0 {
			s.Ports = append(s.Ports, container.PortSummary{PrivatePort: port.Num(), Type: string(port.Proto())})
		}
		for _, b := range bindings {
			public, _ := netip.ParseAddrPort("0.0.0.0:" + b.HostPort) // zero if there is none
			s.Ports = append(s.Ports, container.PortSummary{IP: b.HostIP, PrivatePort: port.Num(), PublicPort: public.Port(), Type: string(port.Proto())})
		}
	}
	return s
}

// describe returns the column STATUS.
func (l listed) describe() string {
	switch s := l.state(); {
	case l.unanswered != nil:
		return "Up (not answering)"
	case s.Dead:
		return "Dead"
	case s.Paused:
		return "Up (Paused)"
	case s.Running:
		return "Up " + units.HumanDuration(time.Since(l.StartedAt))
	case s.Status == container.StateExited:
		return fmt.Sprintf("Exited (%d) %s ago", s.ExitCode, units.HumanDuration(time.Since(l.FinishedAt)))
	}
	return "Created"
}

func (cs *containers) serveInspect(r *engine.Request, c *box) error {
	o, err := cs.look(r.Context(), c)
	if err != nil {
		return err
	}
	config, host, state, argv := c.Config, c.Host, o.state(), append(c.argv(), "")
	config.Hostname = cmp.Or(config.Hostname, defaultHostname)
	for _, name := range slices.Sorted(maps.Keys(ownEnv(o.Env))) {
		config.Env = append(config.Env, name+"="+o.Env[name])
	}
	host.NetworkMode = cmp.Or(host.NetworkMode, "bridge")
	host.RestartPolicy.Name = container.RestartPolicyDisabled
	// docker-py reads a container's output only if it has this driver.
	host.LogConfig = container.LogConfig{Type: cmp.Or(host.LogConfig.Type, "json-file"), Config: overlay(nil, host.LogConfig.Config)}
	ports := network.PortMap{}
	if state.Running {
		maps.Copy(ports, cs.ports.of(c))
	}
	return r.JSON(http.StatusOK, container.InspectResponse{
		ID: c.ID, Name: "/" + c.Name, Created: timestamp(c.Sandbox.CreatedAt), Path: argv[0], Args: argv[1:max(1, len(argv)-1)],
		State: &state, Image: c.ImageID, Driver: "warren", Platform: "linux", Config: &config, HostConfig: &host, Mounts: []container.MountPoint{},
		NetworkSettings: &container.NetworkSettings{SandboxID: c.Sandbox.ID, Ports: ports, Networks: c.networks()},
	})
}
