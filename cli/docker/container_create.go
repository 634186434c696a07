package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/cli/docker/images"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// defaultHostname is every guest's.
const defaultHostname = "sandbox"

// creation is a request to create a container, on its way to a request for a sandbox.
type creation struct {
	spec
	networks *network.NetworkingConfig
	sandbox  client.CreateSandboxRequest
	warnings []string
}

func (n *creation) warn(format string, args ...any) {
	n.warnings = append(n.warnings, fmt.Sprintf(format, args...))
}

// readCreation decodes a request's body, and refuses what cannot be honoured.
func readCreation(body json.RawMessage) (*creation, error) {
	var req container.CreateRequest
	if err := json.Unmarshal(body, &req); err != nil && len(body) > 0 {
		return nil, engine.Invalid("invalid JSON: %.300v", err)
	}
	if req.Config == nil || req.Image == "" {
		return nil, engine.Invalid("config cannot be empty in order to create a container: it names no image")
	}
	n := &creation{spec: spec{Config: *req.Config}, networks: req.NetworkingConfig, warnings: []string{}}
	if req.HostConfig != nil {
		n.Host = *req.HostConfig
	}
	if err := n.checkOptions(body); err != nil {
		return nil, err
	}
	if _, err := n.setup(); err != nil {
		return nil, err
	}
	return n, n.setSize()
}

func (cs *containers) serveCreate(r *engine.Request) error {
	name := strings.TrimPrefix(r.Query.Get("name"), "/")
	if r.Query.Get("name") != "" && !containerNamePattern.MatchString(name) {
		return engine.Invalid("Invalid container name (%.300s), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed", name)
	}
	var body json.RawMessage
	if err := r.Decode(&body); err != nil {
		return err
	}
	n, err := readCreation(body)
	if err != nil {
		return err
	}
	img, err := cs.imageFor(r.Context(), n.Config.Image)
	if err != nil {
		return err
	}
	if err := cmp.Or(images.CheckPlatform(r.Query.Get("platform")), n.mergeImage(img), cs.ports.check(&n.Config, &n.Host)); err != nil {
		return err
	}
	// The cluster finishes a create whose caller has left, so the endpoint does too.
	c, err := cs.create(cs.life, n, name)
	if err != nil {
		return err
	}
	return r.JSON(http.StatusCreated, container.CreateResponse{ID: c.ID, Warnings: n.warnings})
}

// mergeImage fills in what the request leaves to the image, by Docker's rules.
func (n *creation) mergeImage(img images.Image) error {
	c, from := &n.Config, img.Config
	n.ImageID, n.sandbox.Template = img.ID, img.Template
	if len(c.Entrypoint) == 0 && len(c.Cmd) == 0 {
		c.Cmd = from.Cmd
	}
	if c.Entrypoint == nil {
		c.Entrypoint = from.Entrypoint
	}
	if slices.Equal(c.Entrypoint, []string{""}) {
		c.Entrypoint = nil
	}
	if len(c.Entrypoint)+len(c.Cmd) == 0 {
		return engine.Invalid("no command specified")
	}
	if c.WorkingDir != "" && !path.IsAbs(c.WorkingDir) {
		return engine.Invalid("the working directory '%.300s' is invalid, it needs to be an absolute path", c.WorkingDir)
	}
	c.User, c.WorkingDir, c.StopSignal = cmp.Or(c.User, from.User), cmp.Or(c.WorkingDir, from.WorkingDir), cmp.Or(c.StopSignal, from.StopSignal)
	if _, err := parseSignal(c.StopSignal, envd.SIGTERM); err != nil {
		return err
	}
	c.Labels, c.Volumes = overlay(from.Labels, c.Labels), overlay(from.Volumes, c.Volumes)
	exposed := network.PortSet{}
	for text := range from.ExposedPorts {
		if ports, err := network.ParsePortRange(text); err == nil { // Docker passes over a malformed one too
			for port := range ports.All() {
				exposed[port] = struct{}{}
			}
		}
	}
	c.ExposedPorts = overlay(exposed, c.ExposedPorts)
	if c.Healthcheck == nil && hasHealthcheck(from.Healthcheck) {
		n.warn("The image's HEALTHCHECK does not run on Warren, so the container has no health status.")
	}
	return n.mergeEnv(img)
}

func overlay[K comparable, V any](under, over map[K]V) map[K]V {
	all := map[K]V{}
	maps.Copy(all, under)
	maps.Copy(all, over)
	return all
}

// mergeEnv moves the variables to the sandbox's own, which unlike its metadata no listing shows.
func (n *creation) mergeEnv(img images.Image) error {
	env, ofImage := map[string]string{"HOSTNAME": cmp.Or(n.Config.Hostname, defaultHostname)}, map[string]string{}
	for _, entry := range img.Config.Env {
		if name, value, ok := strings.Cut(entry, "="); ok && name != "" {
			ofImage[name] = value
		}
	}
	if _, chosen := ofImage["TERM"]; n.Config.Tty && !chosen {
		env["TERM"] = "xterm"
	}
	if img.SetEnv {
		maps.Copy(env, ofImage)
	}
	for _, entry := range n.Config.Env {
		name, value, hasValue := strings.Cut(entry, "=")
		switch _, inImage := ofImage[name]; {
		case name == "":
			return engine.Invalid("invalid environment variable: %.100s", entry)
		case hasValue:
			env[name] = value
		case inImage:
			return engine.Unsupported(fmt.Sprintf("unsetting the image's variable %.100s", name), "Give it a value, which may be empty.")
		default:
			delete(env, name)
		}
	}
	n.sandbox.Env, n.Config.Env = env, nil
	return nil
}

func (cs *containers) create(ctx context.Context, n *creation, name string) (*box, error) {
	req := n.sandbox
	var err error
	if req.Metadata, err = n.metadata(); err != nil {
		return nil, err
	}
	if req.Metadata[keyOwner] = cs.owner; name != "" {
		req.Metadata[keyName], req.UniqueMetadata = name, keyName
	}
	req.TimeoutSeconds, req.AutoPause, req.PrivateTraffic = int(lifetime.Seconds()), true, true
	req.Egress.NoInternet = n.Host.NetworkMode.IsNone() || n.Config.NetworkDisabled

	sb, err := cs.api.CreateSandbox(ctx, req)
	if errors.Is(err, client.ErrInvalid) && strings.Contains(err.Error(), "disk_mb is") && strings.Contains(err.Error(), "less than") {
		n.warn("The container's disk is larger than the size that was asked for: %v.", err)
		req.DiskMB = 0
		sb, err = cs.api.CreateSandbox(ctx, req)
	}
	if err != nil {
		return nil, cs.explainCreate(ctx, err, name, n.Config.Image)
	}
	c, ok := cs.newBox(sb)
	if !ok {
		return nil, fmt.Errorf("sandbox %s came back without its metadata", sb.ID)
	}
	if err := cs.prepare(ctx, c); err != nil {
		return nil, errors.Join(err, cs.remove(ctx, c))
	}
	if n.Host.MemoryReservation > int64(sb.MemoryMB)*mebibyte {
		n.warn("The container has %d MiB of memory, which is less than its reservation. Set its size with --memory.", sb.MemoryMB)
	}
	return cs.remember(c), nil
}

func (cs *containers) explainCreate(ctx context.Context, err error, name, image string) error {
	refusal, _ := errors.AsType[*client.Error](err)
	switch {
	case refusal == nil:
	case refusal.ErrorCode == client.CodeNotUnique:
		holder := "that has just been removed"
		if c, err := cs.find(ctx, name); err == nil {
			holder = fmt.Sprintf("%q", c.ID)
		}
		return engine.Errorf(http.StatusConflict, "Conflict. The container name \"/%s\" is already in use by container %s. "+
			"You have to remove that container to be able to reuse that name.", name, holder)
	case errors.Is(err, client.ErrNotFound):
		return engine.Errorf(http.StatusNotFound, "No such image: %s (%v)", image, err)
	case strings.HasPrefix(refusal.Message, "metadata takes"):
		return engine.Invalid("the container's command, labels and options are too long to store: %v. Copy a long script in with docker cp.", err)
	}
	return err
}

// prepare finishes a container whose sandbox has just started.
func (cs *containers) prepare(ctx context.Context, c *box) error {
	if c.Sandbox.Entrypoint {
		return engine.Unsupported("a container from a template that starts its own entrypoint", "Build the template without --entrypoint.")
	}
	// A volume that only this container has is a directory on its disk.
	for _, dir := range c.ownVolumes() {
		err := c.Agent.Call(ctx, envd.PathMakeDir, "0", envd.PathRequest{Path: path.Join("/", dir)}, &envd.Empty{})
		if err != nil && !errors.Is(err, envd.AlreadyExists) {
			return engine.Invalid("cannot make the volume %.300s: %v", dir, err)
		}
	}
	return nil
}
