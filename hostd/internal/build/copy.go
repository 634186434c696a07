package build

import (
	"archive/tar"
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/url"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	bufferBytes = 256 << 10
	// sourceMemoryMiB is the size of the guest that reads another stage's disk.
	sourceMemoryMiB = 256
	// maxNoteBytes bounds what an agent can add to the log of a copy.
	maxNoteBytes = 4 << 10
)

// copy streams files to the guest's agent, which writes them.
func (b *Builder) copy(ctx context.Context, step runner, c hostrpc.Copy) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(step.vm.Life(), cancel)()
	r, w := io.Pipe()
	sent := make(chan error, 1)
	go func() {
		err := b.send(ctx, w, c)
		sent <- err
		w.CloseWithError(err)
	}()
	dest := agentapi.Destination{Path: c.Dest, Owner: c.Owner, Mode: c.Mode, ModeChange: c.ModeChange, Rules: string(c.Rules)}
	reply, err := post(ctx, step.vm, agentapi.UnpackPath, dest, r)
	if err == nil {
		_, _ = io.Copy(&output{step: step.step, emit: step.emit}, io.LimitReader(reply, maxNoteBytes)) // the files are written
		_ = reply.Close()
	}
	_ = r.Close()
	// A failure to read the source also breaks the request, so report the source's error as the cause.
	if sendErr := <-sent; sendErr != nil && !errors.Is(sendErr, io.ErrClosedPipe) {
		return sendErr
	}
	return err
}

func post(ctx context.Context, vm *microvm.VM, path string, argument any, body io.Reader) (io.ReadCloser, error) {
	text, err := json.Marshal(argument)
	if err != nil {
		return nil, err
	}
	return microvm.Control(vm.Transport()).Post(ctx, path+"?"+url.Values{agentapi.ArgumentParameter: {string(text)}}.Encode(), body)
}

func (b *Builder) send(ctx context.Context, w io.Writer, c hostrpc.Copy) error {
	if c.Disk != "" {
		return b.sendFromDisk(ctx, w, c)
	}
	options := filecopy.Select(c.Selection)
	if c.Extract {
		options.Archive = openArchive
	}
	var files *index
	if c.Text != nil {
		files = newIndex(strings.NewReader(*c.Text))
		if err := files.add(&tar.Header{Typeflag: tar.TypeReg, Name: c.Sources[0], Size: int64(len(*c.Text)), Mode: 0o644, ModTime: time.Now()}, 0); err != nil {
			return err
		}
		options.Literal = true
	} else {
		var closeUpload func()
		var err error
		if files, closeUpload, err = b.openUpload(ctx, c.Upload); err != nil {
			return hostError{err}
		}
		defer closeUpload()
	}
	buffered := bufio.NewWriterSize(w, bufferBytes)
	entries := tar.NewWriter(buffered)
	if err := filecopy.Pack(entries, files, options); err != nil {
		return err
	}
	return errors.Join(entries.Close(), buffered.Flush())
}

// sendFromDisk copies from another stage's disk. It boots that disk in a VM, since the host never mounts what a guest
// wrote.
func (b *Builder) sendFromDisk(ctx context.Context, w io.Writer, c hostrpc.Copy) error {
	source, err := microvm.Describe(ctx, b.host.Storage, c.Disk)
	if err != nil {
		return hostError{err}
	}
	source.Meta.Machine.CPUs, source.Meta.Machine.MemoryMiB = 1, sourceMemoryMiB
	vm, err := b.host.Start(ctx, microvm.Spec{Source: source, Boot: true, Guest: microvm.Guest{VM: hostrpc.VM{Sandbox: "build"}}})
	if err != nil {
		return hostError{err}
	}
	defer vm.Destroy()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(vm.Life(), cancel)()
	files, err := post(ctx, vm, agentapi.PackPath, c.Selection, nil)
	if err != nil {
		return vm.Explain(err)
	}
	defer files.Close()
	_, err = io.Copy(w, files)
	return vm.Explain(err)
}
