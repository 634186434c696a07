package bench

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"time"

	"github.com/moby/moby/api/pkg/stdcopy"
	"github.com/moby/moby/api/types/common"
	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// dockerBench times the same start through a Docker endpoint and through Warren's API. Both sides
// restore one template, start its CMD, and run a first command.
type dockerBench struct {
	*run
	template string
	endpoint *http.Client
}

func measureDocker(ctx context.Context, r *run) (err error) {
	b := dockerBench{run: r, template: "docker"}
	if _, _, err := r.build(ctx, client.TemplateSpec{Name: b.template, Dockerfile: "FROM template:base\nCMD [\"sleep\", \"3600\"]"}); err != nil {
		return err
	}
	if _, err := r.api.PutDockerImage(ctx, client.DockerImage{
		ID: fmt.Sprintf("sha256:%x", sha256.Sum256(nil)), Tags: []string{b.template}, Source: b.template, Config: json.RawMessage(`{"User":"user","Cmd":["sleep","3600"]}`),
	}); err != nil {
		return err
	}
	server, err := docker.New(docker.Config{
		Cluster: client.Config{Endpoint: r.cluster.Access.Endpoints, APIKey: r.cluster.Access.APIKey},
		Owner:   "bench", Logger: slog.New(slog.NewTextHandler(r.Progress, nil)),
	})
	if err != nil {
		return err
	}
	defer server.Close()
	socket := filepath.Join(r.dataDir, "docker.sock")
	l, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	serving, stop := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() { served <- server.Serve(serving, l) }()
	defer func() { stop(); err = errors.Join(err, <-served) }()
	b.endpoint = &http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}}}

	if err := r.alternate(ctx, "start", b.timeDocker, b.timeWarren); err != nil {
		return err
	}
	r.report.compare("overhead_ms", medianDifference, "docker", "warren")
	return nil
}

func (b dockerBench) timeWarren(ctx context.Context, keep record) error {
	b.settle(ctx)
	began := time.Now()
	sb, err := b.api.CreateSandbox(ctx, client.CreateSandboxRequest{Template: b.template, TimeoutSeconds: lifetimeSeconds, Entrypoint: true})
	if err != nil {
		return err
	}
	keep("warren_create", time.Since(began))
	answered, err := b.command(ctx, sb, firstCommand)
	keep("warren", answered.Sub(began))
	return errors.Join(err, b.api.DeleteSandbox(ctx, sb.ID))
}

func (b dockerBench) timeDocker(ctx context.Context, keep record) (err error) {
	b.settle(ctx)
	began := time.Now()
	var made, exec common.IDResponse
	if err := b.call(ctx, http.MethodPost, "/containers/create", container.Config{Image: b.template}, decodeInto(&made)); err != nil {
		return err
	}
	path := "/containers/" + made.ID
	defer func() { err = errors.Join(err, b.call(ctx, http.MethodDelete, path+"?force=1", nil, nil)) }()
	keep("docker_create", time.Since(began))
	if err := b.call(ctx, http.MethodPost, path+"/start", nil, nil); err != nil {
		return err
	}
	keep("docker_started", time.Since(began))

	shell := envd.Shell(firstCommand)
	request := container.ExecCreateRequest{Cmd: append([]string{shell.Cmd}, shell.Args...), AttachStdout: true, AttachStderr: true}
	if err := b.call(ctx, http.MethodPost, path+"/exec", request, decodeInto(&exec)); err != nil {
		return err
	}
	var stdout arrivals
	var stderr tail
	if err := b.call(ctx, http.MethodPost, "/exec/"+exec.ID+"/start", container.ExecStartRequest{}, func(body io.Reader) error {
		_, err := stdcopy.StdCopy(&stdout, &stderr, body)
		return err
	}); err != nil {
		return err
	}
	var result container.ExecInspectResponse
	if err := b.call(ctx, http.MethodGet, "/exec/"+exec.ID+"/json", nil, decodeInto(&result)); err != nil {
		return err
	}
	if len(stdout.times) == 0 || result.ExitCode == nil || *result.ExitCode != 0 {
		return fmt.Errorf("the exec of %q failed: %s", firstCommand, stderr.String())
	}
	keep("docker", stdout.times[0].Sub(began))
	return nil
}

func decodeInto(v any) func(io.Reader) error {
	return func(body io.Reader) error { return json.NewDecoder(body).Decode(v) }
}

// call makes a request of the endpoint, and gives a successful reply's body to read unless that is nil.
func (b dockerBench) call(ctx context.Context, method, path string, request any, read func(io.Reader) error) error {
	var body []byte
	if request != nil {
		body, _ = json.Marshal(request) // Docker's types always encode
	}
	req, err := http.NewRequestWithContext(ctx, method, "http://docker"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	res, err := b.endpoint.Do(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	if res.StatusCode/100 != 2 {
		reply, _ := io.ReadAll(res.Body) // the status is enough to go on
		return fmt.Errorf("%s %s: %s: %s", method, path, res.Status, reply)
	}
	if read == nil {
		return nil
	}
	return read(res.Body)
}
