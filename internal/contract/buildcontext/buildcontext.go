// Package buildcontext reads a Dockerfile and its context on the user's machine, and uploads the context.
package buildcontext

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
)

// IgnoreName is the file in a context that lists what to leave out.
const IgnoreName = ".dockerignore"

const maxTextBytes = 1 << 20

// ReadText reads a Dockerfile or a list of patterns, and refuses one that is not UTF-8.
func ReadText(name string, r io.Reader) (string, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxTextBytes+1))
	switch {
	case err != nil:
		return "", fmt.Errorf("read %s: %w", name, err)
	case len(data) > maxTextBytes:
		return "", fmt.Errorf("%s is larger than %d MiB", name, maxTextBytes>>20)
	case !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0:
		return "", fmt.Errorf("%s is not UTF-8 text; save it as UTF-8", name)
	}
	return string(data), nil
}

// Context is a directory, less what is ignored and Terraform's state.
type Context struct {
	dir    string
	ignore *patternmatcher.PatternMatcher
}

// Open reads the first of ignoreFiles that exists, or else the directory's own .dockerignore.
func Open(dir string, ignoreFiles ...string) (*Context, error) {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return nil, fmt.Errorf("open the context: %w", err)
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return nil, fmt.Errorf("the context %s is not a directory", dir)
	}
	for _, name := range append(ignoreFiles, filepath.Join(dir, IgnoreName)) {
		if ignore, err := readPatterns(name); !errors.Is(err, fs.ErrNotExist) {
			return &Context{dir, ignore}, err
		}
	}
	none, err := patternmatcher.New(nil)
	return &Context{dir, none}, err
}

// OpenFor is Open for a Dockerfile that is known only by its text. If a file at the top of the
// directory has that text, its own NAME.dockerignore comes first, as it does in Docker.
func OpenFor(dir, dockerfile string) (*Context, error) {
	entries, _ := os.ReadDir(dir) // Open or Hash says what is wrong with the directory
	var ignoreFiles []string
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), IgnoreName); ok {
			if text, err := os.ReadFile(filepath.Join(dir, name)); err == nil && string(text) == dockerfile {
				ignoreFiles = append(ignoreFiles, filepath.Join(dir, entry.Name()))
			}
		}
	}
	return Open(dir, ignoreFiles...)
}

func readPatterns(name string) (*patternmatcher.PatternMatcher, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := ReadText(name, f)
	if err != nil {
		return nil, err
	}
	patterns, err := ignorefile.ReadAll(strings.NewReader(strings.ReplaceAll(text, "\r", "\n")))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	ignore, err := patternmatcher.New(patterns)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	return ignore, nil
}

// Hash returns a digest of the names, modes and contents of the files. Their times are no part of it.
func (c *Context) Hash(ctx context.Context) (string, error) { return c.write(ctx, io.Discard) }

// Uploader is the part of the API's client that Upload needs.
type Uploader interface {
	HasUpload(ctx context.Context, hash string) (bool, error)
	Upload(ctx context.Context, hash string, content io.Reader) error
}

// Upload sends the context under its hash, unless the cluster has it. It fails if the files no longer
// have that hash.
func (c *Context) Upload(ctx context.Context, api Uploader, hash string) error {
	if present, err := api.HasUpload(ctx, hash); present || err != nil {
		return err
	}
	r, w := io.Pipe()
	written := make(chan error, 1)
	go func() {
		zipped, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // the level is valid
		actual, err := c.write(ctx, zipped)
		if err == nil && actual != hash {
			err = fmt.Errorf("the files in %s have changed since they were hashed", c.dir)
		} else if err == nil {
			err = zipped.Close()
		}
		written <- err
		w.CloseWithError(err)
	}()
	err := api.Upload(ctx, hash, r)
	_ = r.Close()
	if local := <-written; local != nil && !errors.Is(local, io.ErrClosedPipe) {
		return local
	}
	if err != nil {
		return fmt.Errorf("upload the context: %w", err)
	}
	return nil
}

// write writes the context as a tar, and returns its hash.
func (c *Context) write(ctx context.Context, w io.Writer) (string, error) {
	archive, digest := tar.NewWriter(w), sha256.New()
	err := filepath.WalkDir(c.dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || ctx.Err() != nil || path == c.dir {
			return errors.Join(err, ctx.Err())
		}
		name, err := filepath.Rel(c.dir, path)
		if err != nil {
			return err
		}
		if IsTerraformState(entry.Name()) {
			return skip(entry)
		}
		ignored, err := c.ignore.MatchesOrParentMatches(name)
		switch {
		case err != nil:
			return fmt.Errorf("%s: %w", IgnoreName, err)
		case ignored && entry.IsDir() && !c.mayKeepUnder(name):
			return filepath.SkipDir
		case ignored:
			return nil
		}
		h, err := header(path, entry)
		if h == nil || err != nil {
			return err
		}
		h.Name = filepath.ToSlash(name)
		fmt.Fprintf(digest, "%q %c %o %d %q\n", h.Name, h.Typeflag, h.Mode, h.Size, h.Linkname)
		if err := archive.WriteHeader(h); err != nil || h.Typeflag != tar.TypeReg {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		if _, err = io.CopyN(io.MultiWriter(digest, archive), f, h.Size); errors.Is(err, io.EOF) {
			return fmt.Errorf("%s shrank while it was read", path)
		}
		return err
	})
	if err != nil {
		return "", fmt.Errorf("read the context: %w", err)
	}
	return hex.EncodeToString(digest.Sum(nil)), archive.Close()
}

// skip makes a walk pass over an entry, and all that is in it.
func skip(entry fs.DirEntry) error {
	if entry.IsDir() {
		return filepath.SkipDir
	}
	return nil
}

// mayKeepUnder reports whether an exception could name something in an ignored directory.
func (c *Context) mayKeepUnder(dir string) bool {
	dir += string(filepath.Separator)
	return slices.ContainsFunc(c.ignore.Patterns(), func(p *patternmatcher.Pattern) bool {
		fixed := p.String()
		if i := strings.IndexAny(fixed, "*?["); i >= 0 {
			fixed = fixed[:i]
		}
		return p.Exclusion() && (strings.HasPrefix(fixed, dir) || strings.HasPrefix(dir, fixed))
	})
}

// header returns nil for sockets, pipes and devices.
func header(path string, entry fs.DirEntry) (*tar.Header, error) {
	info, err := entry.Info()
	if err != nil {
		return nil, err
	}
	var link string
	if entry.Type() == fs.ModeSymlink {
		if link, err = os.Readlink(path); err != nil {
			return nil, err
		}
	} else if !entry.IsDir() && !entry.Type().IsRegular() {
		return nil, nil
	}
	full, err := tar.FileInfoHeader(info, filepath.ToSlash(link))
	if err != nil {
		return nil, err
	}
	h := &tar.Header{Typeflag: full.Typeflag, Mode: full.Mode & 0o7777, Size: full.Size, Linkname: full.Linkname, ModTime: full.ModTime}
	if runtime.GOOS == "windows" { // which has no mode to tell a script by
		h.Mode = 0o755
	}
	return h, nil
}

// terraformName matches .terraform, and state files with their backups, locks and workspaces, such as
// prod.tfstate, terraform.tfstate.backup and terraform.tfstate.d.
var terraformName = regexp.MustCompile(`(?i)^\.terraform$|\.tfstate([^a-z]|$)`)

// IsTerraformState reports whether a path with slashes is or lies in Terraform's state or its working
// directory. Those hold keys and passwords, so no context has them, whatever its patterns say.
func IsTerraformState(path string) bool {
	return slices.ContainsFunc(strings.Split(path, "/"), terraformName.MatchString)
}
