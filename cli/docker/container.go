package docker

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// A container is a sandbox. What it was created with is in the sandbox's metadata, apart from its variables, which are the
// sandbox's own. Whether it runs, how it ended and what it wrote are kept by the guest's agent, as its entrypoint.

// The keys of a container's metadata.
const (
	keyContainer   = "docker.container" // always "1"
	keyName        = "docker.name"
	keyOwner       = "docker.owner"
	keyConfig      = "docker.config"
	keyLabelPrefix = "docker.label."
)

var (
	containerNamePattern = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9_.-]+$`)
	sandboxIDPattern     = regexp.MustCompile(`^i[a-z0-9]{19}$`)
	idPrefixPattern      = regexp.MustCompile(`^[0-9a-f]{1,63}$`)
)

// box is a container. Its exported fields never change.
type box struct {
	// ID has 64 hexadecimal digits. Name has no slash, and is the sandbox's ID unless one was given.
	ID, Name, Owner string
	// Sandbox is as it was first seen. It has no tokens if the box came from a listing.
	Sandbox client.Sandbox
	Agent   envd.Client
	spec

	// turn is held while the container is started, and while what its end sets off is decided.
	turn    sync.Mutex
	watched bool // guarded by turn
	// startFailed says that the last start failed, perhaps without reaching the guest. It is guarded by turn.
	startFailed bool

	mu sync.Mutex
	// seenRunning is zero unless the last look found the container running.
	seenRunning time.Time
	// readers counts the calls that still need its output or its exit code.
	readers int
	// attaches counts the attaches that still copy its output, and lost is why the last one that failed did.
	attaches int
	lost     error
	// changed is closed and replaced when a reader leaves, and when this endpoint resumes or removes the container.
	changed chan struct{}
}

// spec is what a container was created with. Config is merged with the image's, and has no Env.
type spec struct {
	Config  container.Config
	Host    container.HostConfig
	ImageID string
}

// containers serves the routes of containers.
type containers struct {
	*Server

	mu sync.Mutex
	// known saves asking the cluster again for what never changes. Its boxes have their tokens.
	known map[string]*box
}

func newContainers(s *Server) *containers { return &containers{Server: s, known: map[string]*box{}} }

func (s *Server) containerRoutes() []engine.Route {
	cs := s.containers
	one := func(method, action string, serve func(*engine.Request, *box) error) engine.Route {
		return engine.Route{Method: method, Path: "/containers/{name:.+}" + action, Serve: func(r *engine.Request) error {
			c, err := cs.find(r.Context(), r.Param("name"))
			if err != nil {
				return err
			}
			return serve(r, c)
		}}
	}
	return []engine.Route{
		{Method: http.MethodPost, Path: "/containers/create", Serve: cs.serveCreate},
		{Method: http.MethodGet, Path: "/containers/json", Serve: cs.serveList},
		{Method: http.MethodPost, Path: "/containers/prune", Serve: cs.servePrune},
		one(http.MethodGet, "/json", cs.serveInspect),
		one(http.MethodGet, "/logs", cs.serveLogs),
		one(http.MethodPost, "/start", cs.serveStart),
		one(http.MethodPost, "/stop", cs.serveStop),
		one(http.MethodPost, "/restart", cs.serveRestart),
		one(http.MethodPost, "/kill", cs.serveKill),
		one(http.MethodPost, "/pause", cs.servePause),
		one(http.MethodPost, "/unpause", cs.serveUnpause),
		one(http.MethodPost, "/resize", cs.serveResize),
		one(http.MethodPost, "/attach", cs.serveAttach),
		one(http.MethodPost, "/wait", cs.serveWait),
		one(http.MethodDelete, "", cs.serveRemove),
	}
}

// containerID ends with the sandbox's ID, so that it leads to the sandbox with no search. It begins with a hash, since
// users abbreviate it.
func containerID(sandboxID string) string {
	sum := sha256.Sum256([]byte(sandboxID))
	return hex.EncodeToString(append(sum[:12], sandboxID...))
}

// sandboxIDOf reverses containerID.
func sandboxIDOf(id string) (string, bool) {
	raw, err := hex.DecodeString(id)
	if err != nil || len(raw) != sha256.Size {
		return "", false
	}
	sandboxID := string(raw[12:])
	return sandboxID, containerID(sandboxID) == id
}

func noSuchContainer(ref string) error {
	return engine.Errorf(http.StatusNotFound, "No such container: %.300s", ref)
}

func isGone(err error) bool { return err != nil && engine.StatusOf(err) == http.StatusNotFound }

// metadata returns what a sandbox stores of the spec.
func (s spec) metadata() (map[string]string, error) {
	metadata := map[string]string{keyContainer: "1"}
	for key, value := range s.Config.Labels {
		metadata[keyLabelPrefix+key] = value
	}
	s.Config.Labels = nil
	config, badConfig := givenFields(s.Config)
	host, badHost := givenFields(s.Host)
	if err := errors.Join(badConfig, badHost); err != nil {
		return nil, err
	}
	if t := s.Config.StopTimeout; t != nil && *t == 0 {
		config["StopTimeout"] = json.RawMessage("0") // the one zero that differs from none
	}
	text, err := json.Marshal(map[string]any{"Config": config, "Host": host, "ImageID": s.ImageID})
	metadata[keyConfig] = string(text)
	return metadata, err
}

// givenFields returns the fields of a value's JSON that are not zero or empty.
func givenFields(v any) (fields map[string]json.RawMessage, err error) {
	text, err := json.Marshal(v)
	if err == nil {
		err = json.Unmarshal(text, &fields)
	}
	for name, value := range fields {
		if slices.Contains([]string{"null", "false", "0", `""`, "[]", "{}"}, string(value)) {
			delete(fields, name)
		}
	}
	return fields, err
}

// newBox returns false if the sandbox is not a container.
func (cs *containers) newBox(sb client.Sandbox) (*box, bool) {
	c := &box{
		ID: containerID(sb.ID), Name: cmp.Or(sb.Metadata[keyName], sb.ID), Owner: sb.Metadata[keyOwner],
		Sandbox: sb, changed: make(chan struct{}),
	}
	if sb.Metadata[keyContainer] != "1" || json.Unmarshal([]byte(sb.Metadata[keyConfig]), &c.spec) != nil {
		return nil, false
	}
	c.Config.Labels = map[string]string{}
	for key, value := range sb.Metadata {
		if label, ok := strings.CutPrefix(key, keyLabelPrefix); ok {
			c.Config.Labels[label] = value
		}
	}
	_, header := cs.api.Gateway(sb, client.AgentPort)
	c.Agent = envd.Client{HTTP: &http.Client{Transport: toGateway{cs.Server}}, Base: "http://gateway", Header: header}
	return c, true
}

// toGateway sends each request to the node that last answered the API, since a box outlives the failure of a node.
type toGateway struct{ *Server }

func (g toGateway) RoundTrip(r *http.Request) (_ *http.Response, err error) {
	base, _ := g.api.Gateway(client.Sandbox{}, client.AgentPort)
	r = r.Clone(r.Context())
	if r.URL, err = url.Parse(base + r.URL.RequestURI()); err != nil {
		return nil, err
	}
	r.Host = r.URL.Host
	return g.http.Transport.RoundTrip(r)
}

// remember returns the one box that stands for the container from now on.
func (cs *containers) remember(c *box) *box {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.known[c.ID] == nil {
		cs.known[c.ID] = c
	}
	return cs.known[c.ID]
}

// forget lets go of a container that is gone.
func (cs *containers) forget(c *box) {
	cs.mu.Lock()
	delete(cs.known, c.ID)
	cs.mu.Unlock()
	cs.ports.close(c.ID)
	c.update(func() { c.seenRunning = time.Time{} })
}

// update changes what c.mu guards, and wakes those who wait for that.
func (c *box) update(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
	close(c.changed)
	c.changed = make(chan struct{})
}

// find takes an ID, a name or the beginning of an ID, in that order.
func (cs *containers) find(ctx context.Context, ref string) (*box, error) {
	if sandboxID, ok := sandboxIDOf(ref); ok {
		return cs.bySandbox(ctx, sandboxID, ref)
	}
	name := strings.TrimPrefix(ref, "/")
	if containerNamePattern.MatchString(name) {
		named, err := cs.list(ctx, map[string]string{keyName: name})
		if err != nil {
			return nil, err
		}
		// Forks share a name, and a sandbox that has ended gives it up. So it goes to the oldest that lives.
		for _, c := range slices.Backward(named) {
			if c.Sandbox.State != client.SandboxEnded || c == named[0] {
				return cs.bySandbox(ctx, c.Sandbox.ID, ref)
			}
		}
	}
	if sandboxIDPattern.MatchString(name) {
		return cs.bySandbox(ctx, name, ref)
	}
	if !idPrefixPattern.MatchString(ref) {
		return nil, noSuchContainer(ref)
	}
	all, err := cs.all(ctx)
	switch all = slices.DeleteFunc(all, func(c *box) bool { return !strings.HasPrefix(c.ID, ref) }); {
	case err != nil:
		return nil, err
	case len(all) == 0:
		return nil, noSuchContainer(ref)
	case len(all) > 1:
		return nil, engine.Invalid("multiple IDs found with provided prefix: %s", ref)
	}
	return cs.bySandbox(ctx, all[0].Sandbox.ID, ref)
}

// bySandbox returns a container with its tokens. Errors call it ref.
func (cs *containers) bySandbox(ctx context.Context, sandboxID, ref string) (*box, error) {
	cs.mu.Lock()
	c := cs.known[containerID(sandboxID)]
	cs.mu.Unlock()
	if c != nil {
		return c, nil
	}
	sb, err := cs.api.Sandbox(ctx, sandboxID)
	if err != nil && !errors.Is(err, client.ErrNotFound) {
		return nil, err
	}
	c, ok := cs.newBox(sb)
	if !ok {
		return nil, noSuchContainer(ref)
	}
	return cs.remember(c), nil
}

// all returns the team's containers, newest first and without their tokens.
func (cs *containers) all(ctx context.Context) ([]*box, error) {
	return cs.list(ctx, map[string]string{keyContainer: "1"})
}

func (cs *containers) list(ctx context.Context, metadata map[string]string) (found []*box, _ error) {
	filter := client.SandboxFilter{States: []client.SandboxState{client.SandboxRunning, client.SandboxPaused, client.SandboxEnded}, Metadata: metadata}
	for {
		page, err := cs.api.Sandboxes(ctx, filter)
		if err != nil {
			return nil, fmt.Errorf("list the containers: %w", err)
		}
		for _, sb := range page.Items {
			if c, ok := cs.newBox(sb); ok {
				found = append(found, c)
			}
		}
		if filter.NextToken = page.NextToken; page.NextToken == "" {
			return found, nil
		}
	}
}
