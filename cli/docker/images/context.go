package images

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/buildcontext"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// maxTextBytes bounds a Dockerfile and a .dockerignore, which are held in memory.
const maxTextBytes = 1 << 20

// buildContext is a client's tar, kept in a file since the Dockerfile may be its last entry.
type buildContext struct {
	file       *os.File
	dockerfile string
	// hash covers all but the files' times and owners, which a build does not depend on.
	hash string
	// leftOut holds the files that the client sent only because the build has to read them.
	leftOut map[string]bool
}

func entryName(name string) string { return path.Join("/", name)[1:] }

// readContext reads a plain tar to its end. The result needs close.
func readContext(archive io.Reader, dockerfileName string) (_ *buildContext, err error) {
	c := &buildContext{leftOut: map[string]bool{}}
	if c.file, err = os.CreateTemp("", "warren-context-"); err != nil {
		return nil, fmt.Errorf("keep the build's context: %w", err)
	}
	_ = os.Remove(c.file.Name()) // so that a killed endpoint leaves nothing
	if err := c.read(io.TeeReader(io.LimitReader(archive, hostrpc.MaxUploadBytes), c.file), entryName(dockerfileName)); err != nil {
		c.close()
		return nil, err
	}
	// Once its reply has begun, the server no longer lets a handler read the request.
	_, _ = io.Copy(io.Discard, archive)
	return c, nil
}

func (c *buildContext) close() { _ = c.file.Close() }

func (c *buildContext) read(archive io.Reader, dockerfileName string) error {
	texts, links, sums := map[string][]byte{}, map[string]string{}, sha256.New()
	var ignorable [][2]string
	for entries := tar.NewReader(bufio.NewReader(archive)); ; {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return engine.Invalid("cannot read the build's context, which must be a tar of at most %d GiB: %v", hostrpc.MaxUploadBytes>>30, err)
		}
		name, sum := entryName(h.Name), sha256.New()
		_, _ = fmt.Fprintf(sum, "%q %c %o %q %d\n", name, h.Typeflag, h.Mode, h.Linkname, h.Size)
		var text bytes.Buffer
		content, isText := io.Reader(entries), name == dockerfileName || name == buildcontext.IgnoreName
		if isText && h.Size > maxTextBytes {
			return engine.Invalid("%s is larger than %d bytes", name, maxTextBytes)
		} else if isText {
			content = io.TeeReader(entries, &text)
		}
		if _, err := io.Copy(sum, content); err != nil {
			return engine.Invalid("cannot read %.200q of the build's context: %v", name, err)
		}
		if !isText {
			sums.Write(sum.Sum(nil))
			continue
		}
		texts[name], links[name], ignorable = text.Bytes(), h.Linkname, append(ignorable, [2]string{name, string(sum.Sum(nil))})
	}
	text, found := texts[dockerfileName]
	if !found {
		return engine.Invalid("Cannot locate specified Dockerfile: %.200s", dockerfileName)
	} else if target := links[dockerfileName]; target != "" {
		return engine.Unsupported("a Dockerfile that is a link", fmt.Sprintf("Name %.200q with --file.", target))
	}
	patterns, err := ignorefile.ReadAll(bytes.NewReader(texts[buildcontext.IgnoreName]))
	if err != nil {
		return engine.Invalid("%s: %v", buildcontext.IgnoreName, err)
	}
	for _, file := range ignorable {
		if c.leftOut[file[0]], err = patternmatcher.MatchesOrParentMatches(file[0], patterns); err != nil {
			return engine.Invalid("%s: %v", buildcontext.IgnoreName, err)
		} else if !c.leftOut[file[0]] {
			sums.Write([]byte(file[1]))
		}
	}
	c.dockerfile, c.hash = string(text), hex.EncodeToString(sums.Sum(nil))
	return nil
}

// upload sends the context to the cluster under its hash, unless that has it.
func (c *buildContext) upload(ctx context.Context, api *client.Client) error {
	if has, err := api.HasUpload(ctx, c.hash); has || err != nil {
		return err
	}
	pr, pw := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		pw.CloseWithError(c.write(pw))
	}()
	err := api.Upload(ctx, c.hash, pr)
	_ = pr.Close()
	<-written
	return err
}

// write gives every file to root, as COPY does.
func (c *buildContext) write(w io.Writer) error {
	entries, out := tar.NewReader(bufio.NewReader(io.NewSectionReader(c.file, 0, hostrpc.MaxUploadBytes))), tar.NewWriter(w)
	for {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return out.Close()
		} else if err != nil {
			return err
		}
		if c.leftOut[entryName(h.Name)] || h.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		h.Uid, h.Gid, h.Uname, h.Gname, h.Format = 0, 0, "", "", tar.FormatPAX
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		if _, err := io.Copy(out, entries); err != nil {
			return err
		}
	}
}
