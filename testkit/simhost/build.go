package simhost

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// builder is the part of a host that builds templates.
type builder struct {
	// FailOptionalSteps makes builds report that their optional steps failed.
	FailOptionalSteps atomic.Bool

	host   *Host
	builds []hostrpc.BuildRequest // guarded by host.mu
}

// handleBuilds serves builds. An upload is any text, which is also the digest of all its selections.
func (b *builder) handleBuilds(mux *http.ServeMux) {
	hostrpc.Build.Handle(mux, func(_ context.Context, req hostrpc.BuildRequest, emit func(hostrpc.BuildOutput)) (hostrpc.BuildResult, error) {
		b.host.mu.Lock()
		defer b.host.mu.Unlock()
		return b.build(req, emit)
	})
	locked(b.host, mux, hostrpc.ReadDefaults, func(ref hostrpc.CaptureRef) (hostrpc.Defaults, error) {
		_, err := b.host.open(ref.Capture)
		return hostrpc.Defaults{User: "user"}, err
	})
	locked(b.host, mux, hostrpc.DigestFiles, func(req hostrpc.DigestRequest) (digests []hostrpc.FilesDigest, _ error) {
		upload, err := b.host.open(req.Upload)
		for range req.Selections {
			digests = append(digests, hostrpc.FilesDigest{Digest: upload.disk})
		}
		return digests, err
	})
	mux.HandleFunc("POST "+hostrpc.UploadPath+"{capture}", func(w http.ResponseWriter, r *http.Request) {
		text, err := io.ReadAll(r.Body)
		if err != nil {
			rpc.WriteError(w, err)
			return
		}
		b.host.mu.Lock()
		defer b.host.mu.Unlock()
		b.host.publish(r.PathValue("capture"), image{disk: string(text)})
	})
}

// Builds returns every build that the host ran.
func (b *builder) Builds() []hostrpc.BuildRequest {
	b.host.mu.Lock()
	defer b.host.mu.Unlock()
	return slices.Clone(b.builds)
}

// build appends each command, and in brackets each copy's source, to the disk. It fails at a command
// that begins with "fail". After the command "old-release" it answers as the first release did. The start
// command becomes the memory. The ready command "needs N MiB" fails in a guest with less.
func (b *builder) build(req hostrpc.BuildRequest, emit func(hostrpc.BuildOutput)) (result hostrpc.BuildResult, err error) {
	b.builds, result.StepVersion = append(b.builds, req), hostrpc.StepVersion
	img := image{disk: "base"}
	if req.From != "" {
		if img, err = b.host.open(req.From); err != nil {
			return result, err
		}
	}
	for i, step := range req.Steps {
		emit(hostrpc.BuildOutput{Step: i, Title: true, Lines: []string{step.Title}})
		if step.Run != nil && !step.Run.Optional {
			command := step.Run.Argv[len(step.Run.Argv)-1]
			if emit(hostrpc.BuildOutput{Step: i, Lines: []string{command}}); strings.HasPrefix(command, "fail") {
				result.Failure = "a step failed: " + command
				return result, nil
			}
			if img.disk += " " + command; command == "old-release" {
				result.StepVersion = 0
			}
		} else if step.Run != nil && b.FailOptionalSteps.Load() {
			result.Incomplete = append(result.Incomplete, i)
		} else if step.Fetch != nil {
			img.disk = step.Fetch.URL
		} else if step.Copy != nil && step.Copy.Text == nil {
			source, err := b.host.open(step.Copy.Upload + step.Copy.Disk)
			if err != nil {
				return result, err
			}
			img.disk += " [" + source.disk + "]"
		}
		if result.Done++; step.Capture != "" {
			b.host.publish(step.Capture, image{disk: img.disk})
		}
	}
	var needs int
	if _, err := fmt.Sscanf(req.ReadyCommand, "needs %d MiB", &needs); err == nil && req.Machine.MemoryMiB < needs {
		result.Failure = "the ready command failed: out of memory"
		return result, nil
	}
	if req.Init == hostrpc.InitSystemd {
		result.Init = req.Init
	}
	if req.Capture != "" {
		b.host.publish(req.Capture, image{class: b.host.class(), disk: img.disk, memory: req.StartCommand})
	}
	return result, nil
}
