package images

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/build"
	"github.com/moby/moby/api/types/jsonstream"
	"github.com/moby/moby/api/types/registry"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// UseClassicBuilder is the alternative to BuildKit.
const UseClassicBuilder = "Set DOCKER_BUILDKIT=0, which selects the classic build."

// buildMemoryMiB is what a build and its containers get without --memory. It is the default of an image by name.
const buildMemoryMiB = 4096

// refusedBuildOptions lists query parameters, with the values that ask for nothing.
var refusedBuildOptions = []struct {
	name              string
	harmless          []string
	what, alternative string
}{
	{"version", []string{string(build.BuilderV1)}, "BuildKit's protocol", UseClassicBuilder},
	{"remote", nil, "a context at a URL", "Download it, and build the directory."},
	{"networkmode", []string{"default", "bridge"}, "--network for a build", "Steps have the network that a sandbox has."},
	{"extrahosts", nil, "--add-host for a build", "Add the line to /etc/hosts in the RUN that needs it."},
	{"shmsize", []string{"0"}, "--shm-size for a build", "Raise --memory, half of which /dev/shm may take."},
	{"ulimits", []string{"null", "[]"}, "--ulimit for a build", "Call ulimit in the RUN that needs it."},
	{"cpusetcpus", nil, "--cpuset-cpus for a build", "Use --cpu-quota, which sets the number of CPUs."},
	{"cpusetmems", nil, "--cpuset-mems for a build", "A guest has one memory node."},
	{"cpushares", []string{"0"}, "--cpu-shares for a build", "Use --cpu-quota, which sets the number of CPUs."},
	{"securityopt", nil, "--security-opt for a build", "Leave it out: the build has a VM of its own."},
	{"isolation", []string{"default"}, "--isolation for a build", "Leave it out: the build has a VM of its own."},
	{"cgroupparent", nil, "--cgroup-parent for a build", "Size the build with --memory and --cpu-quota."},
	{"outputs", []string{"null", "[]"}, "--output", "Copy the files out of a container with docker cp."},
}

// buildOptions are those of a request.
type buildOptions struct {
	spec   client.TemplateSpec
	tags   []string
	labels map[string]string
	// logins are the client's, by the registry's address as its config file has it.
	logins                    map[string]registry.AuthConfig
	noCache, pullAgain, quiet bool
}

func readBuildOptions(r *engine.Request) (o buildOptions, err error) {
	for _, option := range refusedBuildOptions {
		if value := r.Query.Get(option.name); value != "" && !slices.Contains(option.harmless, value) {
			return o, engine.Unsupported(option.what, option.alternative)
		}
	}
	o = buildOptions{noCache: r.Bool("nocache"), pullAgain: r.Bool("pull"), quiet: r.Bool("q")}
	for _, name := range r.Query["t"] {
		if name == "" {
			continue
		}
		tag, err := parseTag(name, "")
		if err != nil {
			return o, err
		}
		o.tags = append(o.tags, tag)
	}
	var args map[string]*string
	var memory, quota, period int64
	for name, into := range map[string]any{"buildargs": &args, "labels": &o.labels, "memory": &memory, "cpuquota": &quota, "cpuperiod": &period} {
		if err := json.Unmarshal([]byte(cmp.Or(r.Query.Get(name), "null")), into); err != nil {
			return o, engine.Invalid("the parameter %s is malformed: %.200v", name, err)
		}
	}
	o.spec = client.TemplateSpec{Target: r.Query.Get("target"), BuildArgs: map[string]string{}, MemoryMB: cmp.Or(int(max(0, memory)+1<<20-1)>>20, buildMemoryMiB)}
	if period = cmp.Or(max(0, period), 100_000); quota > 0 {
		o.spec.CPUCount = int((quota + period - 1) / period)
	}
	for name, value := range args {
		if value != nil { // a null leaves the Dockerfile's default
			o.spec.BuildArgs[name] = *value
		}
	}
	if header := r.Header.Get("X-Registry-Config"); header != "" {
		if err := json.NewDecoder(base64.NewDecoder(base64.URLEncoding, strings.NewReader(header))).Decode(&o.logins); err != nil {
			return o, engine.Invalid("the header X-Registry-Config is malformed")
		}
	}
	return o, CheckPlatform(r.Query.Get("platform"))
}

func (o buildOptions) loginFor(ref imageref.Ref) registry.AuthConfig {
	for address, login := range o.logins {
		if host, _ := registryOf(address); host == ref.Registry {
			return login
		}
	}
	return registry.AuthConfig{}
}

func (s *Store) serveBuild(r *engine.Request) error {
	options, err := readBuildOptions(r)
	if err != nil {
		return err
	}
	archive, err := r.Archive()
	if err != nil {
		return err
	}
	files, err := readContext(archive, cmp.Or(r.Query.Get("dockerfile"), "Dockerfile"))
	if err != nil {
		return err
	}
	defer files.close()
	messages := r.Messages()
	b := builder{s, options, func(line string) {
		if !options.quiet {
			messages.Send(jsonstream.Message{Stream: line + "\n"})
		}
	}}
	id, err := b.build(r.Context(), files)
	if err != nil {
		return messages.End(err)
	}
	result, _ := json.Marshal(build.Result{ID: id}) // it is one string
	messages.Send(jsonstream.Message{Aux: (*json.RawMessage)(&result)})
	if options.quiet {
		messages.Send(jsonstream.Message{Stream: id + "\n"})
	}
	b.say(fmt.Sprintf("Successfully built %.12s", hexOf(id)))
	for _, tag := range options.tags {
		b.say("Successfully tagged " + familiar(tag))
	}
	return nil
}

// builder is one build.
type builder struct {
	*Store
	buildOptions
	say func(line string)
}

// build returns the image's ID. That is a hash of all that goes into the build, so the same build
// again finds its template ready.
func (b builder) build(ctx context.Context, files *buildContext) (string, error) {
	// This comes first, so that a key whose role is too low is refused before any pull.
	if err := files.upload(ctx, b.api); err != nil {
		return "", fmt.Errorf("send the build's context: %w", err)
	}
	text, result, err := prepareDockerfile(files.dockerfile, b.spec.Target, b.spec.BuildArgs, func(name string) (Image, error) { return b.base(ctx, name) })
	if err != nil {
		return "", err
	}
	maps.Copy(result.config.Labels, b.labels)
	spec := b.spec
	spec.Dockerfile, spec.Context = text, files.hash
	inputs, _ := json.Marshal([]any{spec, result.config}) // they are strings and numbers
	if b.noCache {
		inputs = append(inputs, rand.Text()...)
	}
	record := client.DockerImage{
		ID: fmt.Sprintf("sha256:%x", sha256.Sum256(inputs)), Config: result.encoded(), Author: result.author, Architecture: Architecture, SizeBytes: result.baseBytes,
	}
	spec.Name = sourceName(buildPrefix, record.ID)
	t, err := b.start(ctx, spec)
	if err != nil {
		return "", err
	}
	// A build that fails or is abandoned leaves an image without tags, as in Docker. That keeps its
	// steps cached until `docker image prune` deletes the template.
	record.Source, record.CreatedAt = spec.Name, t.CreatedAt
	if _, err := b.api.PutDockerImage(context.WithoutCancel(ctx), record); err != nil {
		return "", err
	}
	if t.Build.Status == client.BuildReady {
		b.say("Using cache")
	} else if err := b.follow(ctx, t); err != nil {
		return "", err
	}
	record.Tags = b.tags
	_, err = b.api.PutDockerImage(ctx, record)
	return record.ID, err
}

// base finds an image that the Dockerfile names, and pulls it if there is none.
func (b builder) base(ctx context.Context, name string) (Image, error) {
	img, err := b.Find(ctx, name)
	if missing := err != nil && engine.StatusOf(err) == http.StatusNotFound; !missing && (err != nil || !b.pullAgain || !img.isPulled()) {
		return img, err
	}
	ref, err := imageref.Parse(name)
	if err != nil {
		return img, engine.Invalid("invalid reference format: %v", err)
	}
	b.say("Pulling " + familiar(ref.String()))
	return b.pull(ctx, ref, b.loginFor(ref), b.say)
}

// start begins the template's build, unless it has one that is ready or under way.
func (b builder) start(ctx context.Context, spec client.TemplateSpec) (client.Template, error) {
	if b.noCache {
		return b.api.StartBuild(ctx, client.BuildRequest{Spec: spec, NoCache: true})
	}
	t, err := b.api.Template(ctx, spec.Name)
	if errors.Is(err, client.ErrNotFound) {
		if t, err = b.api.CreateTemplate(ctx, spec); errors.Is(err, client.ErrConflict) {
			return b.api.Template(ctx, spec.Name) // another client has just begun the same build
		}
		return t, err
	}
	if err == nil && t.Build.Status == client.BuildFailed {
		return b.api.UpdateTemplate(ctx, t.ID, spec)
	}
	return t, err
}

func (b builder) follow(ctx context.Context, t client.Template) error {
	done, err := b.api.FollowBuild(ctx, t.ID, t.Build.ID, b.say)
	if err != nil || done.Status == client.BuildReady {
		return err
	}
	if !b.quiet {
		done.Failure, _, _ = strings.Cut(done.Failure, "\n") // the rest is output, which the log has shown
	}
	return errors.New(done.Failure)
}
