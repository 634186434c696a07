package builds

import (
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/plan"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file gives steps what a plan cannot hold: the captures that they read files from, and the values of secrets.

// fetchMemoryMiB is the size of the guest whose network a download goes through.
const fetchMemoryMiB = 256

// input is one copy of a step.
type input struct {
	step   plan.Step
	source plan.Source
	copy   *hostrpc.Copy
	// content stands for the copied files in the step's key.
	content *string
}

func stepFailed(step plan.Step, cause string) error {
	return &plan.Error{Step: step.ID, Err: fmt.Errorf("%s failed: %s", step.Title, cause)}
}

// resolve gives each copy its source's capture, and returns what stands for the files that each step copies. It leaves
// a download with a checksum to prepare, since the checksum stands for the file.
func (r *buildRun) resolve(s *plan.Stage) (actions []hostrpc.Action, contents [][]string, err error) {
	actions, contents = make([]hostrpc.Action, len(s.Steps)), make([][]string, len(s.Steps))
	var downloads []input
	var captures []string
	readers := map[string][]input{}
	for i, step := range s.Steps {
		actions[i], contents[i] = step.Clone(), make([]string, len(step.Sources))
		if step.Run != nil && len(step.Proxies) > 0 {
			actions[i].Defaults.Env = maps.Clone(step.Defaults.Env)
			maps.Copy(actions[i].Defaults.Env, step.Proxies)
		}
		for n, c := range actions[i].Copies() {
			switch in := (input{step, step.Sources[n], c, &contents[i][n]}); {
			case in.source.Stage != nil:
				c.Disk, err = r.disk(in.source.Stage)
				*in.content = c.Disk
			case in.source.Fetch != nil && in.source.Fetch.Checksum != "":
				*in.content = in.source.Fetch.Checksum
			case in.source.Fetch != nil:
				downloads = append(downloads, in)
			case in.source.Upload != "":
				if c.Upload, err = r.holdUpload(in, captures); readers[c.Upload] == nil {
					captures = append(captures, c.Upload)
				}
				readers[c.Upload] = append(readers[c.Upload], in)
			}
			if err != nil {
				return nil, nil, err
			}
		}
	}
	if err := r.download(s, downloads); err != nil {
		return nil, nil, err
	}
	for _, in := range downloads {
		captures, readers[in.copy.Upload] = append(captures, in.copy.Upload), []input{in}
	}
	for _, capture := range captures {
		if err := r.digest(capture, readers[capture]); err != nil {
			return nil, nil, err
		}
	}
	return actions, contents, nil
}

// holdUpload returns the capture of an input's upload, and holds it unless it is among those held.
func (r *buildRun) holdUpload(in input, held []string) (string, error) {
	upload, ok := r.term.View().Templates().Cached(r.template.Team, state.UploadKey(in.source.Upload))
	if !ok {
		return "", stepFailed(in.step, "its files were not uploaded, or have expired")
	}
	if slices.Contains(held, upload.Capture) {
		return upload.Capture, nil
	}
	upload.ExpiresAt = term.Now().Add(state.UploadKeptFor)
	return upload.Capture, r.hold(state.HoldForBuild{Cached: []state.Cached{upload}})
}

// digest sets the content of each input to the digest of what it copies from the upload.
func (r *buildRun) digest(upload string, inputs []input) error {
	host, err := r.host("")
	if err != nil {
		return err
	}
	req := hostrpc.DigestRequest{Upload: upload}
	for _, in := range inputs {
		req.Selections = append(req.Selections, in.copy.Selection)
	}
	digests, err := fleet.Call(r.try, r.term.Fleet, host.ID, hostrpc.DigestFiles, req)
	if err == nil && len(digests) != len(inputs) {
		err = rpc.Errorf(rpc.Internal, "it gave %d digests for %d copies", len(digests), len(inputs))
	}
	if err != nil {
		return hostwork.BuildError(host.ID, err)
	}
	for i, in := range inputs {
		if *in.content = digests[i].Digest; digests[i].Failure != "" {
			return stepFailed(in.step, digests[i].Failure)
		}
	}
	return nil
}

// download gives each input a new upload that holds its URL's file. The files come through one small guest on the stage's
// base, under the egress rules of the build's steps.
func (r *buildRun) download(s *plan.Stage, inputs []input) (err error) {
	if len(inputs) == 0 {
		return nil
	}
	req := hostrpc.BuildRequest{
		From: s.Base.Capture.ID, Machine: hostrpc.Machine{CPUs: 1, MemoryMiB: fetchMemoryMiB, DiskMiB: s.Base.Traits.Machine.DiskMiB},
	}
	var made state.HoldForBuild
	for _, in := range inputs {
		fetch := *in.source.Fetch
		if fetch.Authorization, err = r.authorization(in.step, fetch.URL); err != nil {
			return err
		}
		in.copy.Upload = ids.New(ids.Built)
		action := hostrpc.Action{Defaults: hostrpc.Defaults{Env: in.step.Proxies}, Fetch: &fetch}
		req.Steps = append(req.Steps, hostrpc.Step{Title: "the download for " + in.step.Title, Capture: in.copy.Upload, Action: action})
		made.Hold = append(made.Hold, in.copy.Upload)
		made.New = append(made.New, state.Capture{ID: in.copy.Upload, Team: r.template.Team, DiskOnly: true, CreatedAt: term.Now()})
	}
	stepID := func(i int) string { return inputs[min(max(i, 0), len(inputs)-1)].step.ID }
	onOutput := func(o hostrpc.BuildOutput) { r.lines.add(stepID(o.Step), o.Title, o.Lines...) }
	return r.runOnHost(s, req, onOutput, func(_ fleet.Status, _ state.Capture, result hostrpc.BuildResult) error {
		if result.Failure != "" {
			return &plan.Error{Step: stepID(result.Done), Err: errors.New(result.Failure)}
		}
		return r.hold(made)
	})
}

// authorization returns the header for a download, from the secrets that BuildKit takes it from.
func (r *buildRun) authorization(step plan.Step, address string) (string, error) {
	u, err := url.Parse(address)
	if err != nil {
		return "", err
	}
	for _, kind := range []struct{ id, scheme string }{{"HTTP_AUTH_TOKEN_", "Bearer "}, {"HTTP_AUTH_HEADER_", ""}} {
		if id := kind.id + u.Hostname(); slices.Contains(r.template.Attempt.Recipe.Secrets, id) {
			value, err := r.secret(step, id)
			return kind.scheme + strings.TrimSpace(string(value)), err
		}
	}
	return "", nil
}

// secret returns the value of a secret that the build was given.
func (r *buildRun) secret(step plan.Step, id string) ([]byte, error) {
	value, ok := r.logins.secret(r.template.Attempt.ID, id)
	if !ok {
		return nil, stepFailed(step, fmt.Sprintf("the secret %q is never stored, and was lost when the control plane restarted or changed its leader; build again", id))
	}
	return value, nil
}

// prepare gives the steps that have to run what cached ones do not need. They are the stage's last, and follow the
// capture from.
func (r *buildRun) prepare(s *plan.Stage, from string, rest []layer) (err error) {
	var downloads []input
	for i, step := range s.Steps[len(s.Steps)-len(rest):] {
		if c := rest[i].Copy; c != nil && step.Sources[0].Fetch != nil && c.Upload == "" {
			downloads = append(downloads, input{step: step, source: step.Sources[0], copy: c})
		}
		for n, m := range rest[i].Mounts() {
			if m.Kind != hostrpc.SecretMount || m.ID == "" {
				continue
			}
			if rest[i].Run.Mounts[n].Secret, err = r.secret(step, m.ID); err != nil {
				return err
			}
		}
	}
	if err := r.download(s, downloads); err != nil {
		return err
	}
	return r.prepareCacheMounts(s, from, rest)
}

// checkStepVersion refuses the result of a host to which a Dockerfile's steps mean something else. Such a host ignores the
// fields that it does not know.
func (r *buildRun) checkStepVersion(host string, result hostrpc.BuildResult) error {
	if r.template.Attempt.Recipe.Dockerfile == "" || result.StepVersion == hostrpc.StepVersion {
		return nil
	}
	return fmt.Errorf("host %s runs another release, which reads Dockerfiles differently; finish the upgrade, and build again", host)
}
