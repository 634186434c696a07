// Package treecopy moves trees between a user's machine and a guest, as tar streams.
//
// A guest is hostile. All that it sends is written through an [os.Root], so no name and no link
// leads outside the target, and a file is replaced instead of opened, so no hard link does either.
package treecopy

import (
	"archive/tar"
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/internal/counting"
)

const (
	// entryBytes is what each entry counts against MaxBytes, so that empty ones are bounded too.
	entryBytes = 4 << 10
	// maxDepth bounds the parts of an entry's name.
	maxDepth = 256
	// maxPaddingBytes is more than any tar adds after the last entry.
	maxPaddingBytes = 1 << 20
)

// ErrTooLarge says that more was sent than MaxBytes.
var ErrTooLarge = errors.New("the copy is larger than its limit")

// Tally counts one copy.
type Tally struct {
	// MaxBytes bounds what is written.
	MaxBytes int64
	// Bytes counts the contents of files. It can be read during the copy.
	Bytes atomic.Int64
	// Files counts regular files, and Skipped devices, pipes and sockets.
	Files, Skipped int64

	entries int64
}

// Count returns a reader that adds to Bytes.
func (t *Tally) Count(r io.Reader) io.Reader { return counting.Reader(r, &t.Bytes) }

func (t *Tally) room() int64 { return t.MaxBytes - t.Bytes.Load() - t.entries*entryBytes }

// Pack writes the contents of a directory, with links as links and without owners. Files get the names that
// staging gives them.
func (t *Tally) Pack(w io.Writer, root *os.Root, staging *Staging) error {
	buffered := bufio.NewWriterSize(w, 256<<10) // each write may be a request
	archive := tar.NewWriter(buffered)
	if err := t.packDir(archive, root, staging, &stagedDir{name: ".", mode: 0o700}); err != nil {
		return err
	}
	return errors.Join(archive.Close(), buffered.Flush())
}

// packDir does not use io/fs, which refuses names that are not UTF-8.
func (t *Tally) packDir(archive *tar.Writer, root *os.Root, staging *Staging, dir *stagedDir) error {
	staging.dirs = append(staging.dirs, dir)
	f, err := root.Open(dir.name)
	if err != nil {
		return err
	}
	names, err := f.Readdirnames(0)
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	for _, name := range names {
		if err := t.packEntry(archive, root, staging, dir, name); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tally) packEntry(archive *tar.Writer, root *os.Root, staging *Staging, dir *stagedDir, base string) error {
	name := path.Join(dir.name, base)
	info, err := root.Lstat(name)
	if err != nil {
		return err
	}
	h := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second), Format: tar.FormatGNU}
	switch info.Mode().Type() {
	case fs.ModeDir:
		h.Typeflag, h.Mode = tar.TypeDir, h.Mode|0o700
		if err := archive.WriteHeader(h); err != nil {
			return err
		}
		return t.packDir(archive, root, staging, &stagedDir{name: name, mode: info.Mode()})
	case fs.ModeSymlink:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = root.Readlink(name); err != nil {
			return err
		}
		return archive.WriteHeader(h)
	case 0:
		f, err := root.Open(name)
		if err != nil {
			return err
		}
		defer f.Close()
		h.Typeflag, h.Size, h.Name = tar.TypeReg, info.Size(), path.Join(dir.name, staging.hidden, base)
		dir.files = append(dir.files, h.Name)
		if err := archive.WriteHeader(h); err != nil {
			return err
		}
		t.Files++
		if _, err = io.CopyN(archive, t.Count(f), h.Size); errors.Is(err, io.EOF) {
			return fmt.Errorf("%s shrank while it was read", name)
		}
		return err
	}
	t.Skipped++
	return nil
}

// Unpack writes an archive's entries below root, and reads r to its end. Owners and set-ID bits are
// dropped, the umask applies, and directories stay open to their owner.
func (t *Tally) Unpack(root *os.Root, r io.Reader) error {
	archive := tar.NewReader(r)
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return fmt.Errorf("copy the tree: %w", err)
		}
		if t.entries++; t.room() < 0 {
			return ErrTooLarge
		}
		if err := t.unpackEntry(root, h, archive); err != nil {
			return fmt.Errorf("copy %.200q: %w", h.Name, err)
		}
	}
	if _, err := io.CopyN(io.Discard, r, maxPaddingBytes); err == nil {
		return errors.New("the archive goes on after its end")
	} else if !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func (t *Tally) unpackEntry(root *os.Root, h *tar.Header, content io.Reader) error {
	name, mode := path.Clean(h.Name), h.FileInfo().Mode().Perm()
	if strings.Count(name, "/") >= maxDepth {
		return fmt.Errorf("it is more than %d directories deep", maxDepth)
	}
	switch h.Typeflag {
	case tar.TypeDir:
		return root.MkdirAll(name, mode|0o700)
	case tar.TypeSymlink:
		return replace(root, name, func(temp string) error { return root.Symlink(h.Linkname, temp) })
	case tar.TypeLink:
		t.Files++
		return replace(root, name, func(temp string) error { return root.Link(path.Clean(h.Linkname), temp) })
	case tar.TypeReg, tar.TypeGNUSparse:
		if err := t.WriteFile(root, name, mode, content); err != nil {
			return err
		}
		return root.Chtimes(name, time.Time{}, h.ModTime)
	}
	t.Skipped++
	return nil
}

// WriteFile puts a file in place once all of it has come.
func (t *Tally) WriteFile(root *os.Root, name string, mode fs.FileMode, content io.Reader) error {
	t.Files++
	return replace(root, name, func(temp string) error {
		f, err := root.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode.Perm())
		if err != nil {
			return err
		}
		if _, err = io.Copy(f, t.Count(io.LimitReader(content, t.room()+1))); t.room() < 0 {
			err = ErrTooLarge
		}
		return errors.Join(err, f.Close())
	})
}

// replace has create make an entry under another name, and renames that.
func replace(root *os.Root, name string, create func(temp string) error) error {
	if info, err := root.Lstat(name); err == nil && info.IsDir() {
		return fmt.Errorf("%.200q is a directory here, and not in the sandbox", name)
	}
	temp := path.Join(path.Dir(name), ".warren-"+rand.Text())
	// A rename leaves both names if they are links to one file.
	defer func() { _ = root.Remove(temp) }()
	if err := create(temp); err != nil {
		return err
	}
	return root.Rename(temp, name)
}
