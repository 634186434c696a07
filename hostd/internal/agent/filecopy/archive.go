package filecopy

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// This file copies trees by the rules of `docker cp`, which differ from those of a build's COPY.

// kernelDirs are left empty in an archive of a tree that holds them.
var kernelDirs = []string{"/dev", "/proc", "/sys"}

// LinkTarget returns the absolute path that a link leads to in the end, whether or not that exists.
func LinkTarget(link string) (string, error) { return followLinks("/", link) }

// Archive writes a tar of what is at source, under the given name. It follows no link but one
// before a slash at the end of source. It leaves out sockets, and files that vanish meanwhile.
func Archive(w io.Writer, source, name string) error {
	a := archiver{tar: tar.NewWriter(w), linked: map[[2]uint64]string{}, buf: make([]byte, 256<<10)}
	if err := a.add(source, name, true); err != nil {
		return err
	}
	return a.tar.Close()
}

type archiver struct {
	tar *tar.Writer
	// linked holds the first name of each file with several, by its device and inode.
	linked map[[2]uint64]string
	buf    []byte
}

func (a *archiver) add(source, name string, top bool) error {
	var st unix.Stat_t
	if err := unix.Lstat(source, &st); err != nil {
		return unlessGone(err)
	}
	tree := dirTree{device: st.Dev}
	e, err := tree.Stat(source)
	if err != nil {
		return unlessGone(err)
	}
	h := &e.Header
	h.Name, h.ModTime = name, h.ModTime.Truncate(time.Second)
	// A client fails on an attribute that its own file system cannot hold.
	maps.DeleteFunc(h.PAXRecords, func(key, _ string) bool { return key != attributePrefix+"security.capability" })
	inode := [2]uint64{st.Dev, e.Inode}
	if first, ok := a.linked[inode]; ok {
		h.Typeflag, h.Linkname = tar.TypeLink, first
	}
	if h.Typeflag == tar.TypeReg {
		if e.Inode != 0 {
			a.linked[inode] = name
		}
		return a.addFile(source, h)
	}
	if h.Size = 0; h.Typeflag != tar.TypeDir {
		return a.tar.WriteHeader(h)
	}
	h.Name += "/"
	if err := a.tar.WriteHeader(h); err != nil || !top && slices.Contains(kernelDirs, source) {
		return err
	}
	children, err := tree.List(source)
	if err != nil {
		return unlessGone(err)
	}
	for _, child := range children {
		if err := a.add(path.Join(source, child), h.Name+child, false); err != nil {
			return err
		}
	}
	return nil
}

func (a *archiver) addFile(source string, h *tar.Header) error {
	f, err := os.Open(source)
	if err != nil {
		return unlessGone(err)
	}
	defer f.Close()
	if err := a.tar.WriteHeader(h); err != nil {
		return err
	}
	n, err := io.CopyBuffer(a.tar, io.LimitReader(f, h.Size), a.buf)
	if err == nil && n < h.Size {
		err = fmt.Errorf("%.200q shrank while it was read", source)
	}
	return err
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// ErrBadArchive marks what is wrong with the archive that Extract was given.
var ErrBadArchive = errors.New("cannot unpack the archive")

// Extract unpacks a tar into a directory. Each entry replaces what has its name, except that
// directories are merged and take the entry's owner and mode. With keepKinds, only a directory may
// replace a directory, and a directory nothing else. A nil owner keeps the archive's.
func Extract(r io.Reader, dir string, owner *Owner, keepKinds bool) error {
	u := unpacker{Target: Target{Path: dir, Owner: owner}, dest: dir, buf: make([]byte, 256<<10)}
	var dirs []*tar.Header
	for entries := tar.NewReader(r); ; {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return fmt.Errorf("%w: %w", ErrBadArchive, err)
		}
		dest := u.within(h.Name)
		switch {
		case !filepath.IsLocal("./" + h.Name), h.Typeflag == tar.TypeLink && !filepath.IsLocal("./"+h.Linkname):
			return fmt.Errorf("%w: %.200q is outside of %.200q", ErrBadArchive, h.Name, dir)
		case h.Typeflag == tar.TypeXGlobalHeader, h.Typeflag == tar.TypeDir && dest == u.within("."):
			continue
		case dest == u.within("."):
			return fmt.Errorf("%w: the entry %.200q would replace the directory itself", ErrBadArchive, h.Name)
		case h.Typeflag == tar.TypeGNUSparse: // the reader fills the holes
			h.Typeflag = tar.TypeReg
		case h.Typeflag == tar.TypeDir:
			dirs = append(dirs, h)
		}
		if err := makeWay(dest, h.Typeflag == tar.TypeDir, keepKinds); err != nil {
			return err
		}
		delete(h.PAXRecords, roleRecord)
		if err := makeDirs(path.Dir(dest), usualDirMode, owner); err != nil {
			return fmt.Errorf("write %.200q: %w", dest, err)
		}
		if err := u.entry(dest, h, entries); errors.Is(err, io.ErrUnexpectedEOF) {
			return fmt.Errorf("%w: it ends inside %.200q", ErrBadArchive, h.Name)
		} else if err != nil {
			return fmt.Errorf("write %.200q: %w", dest, err)
		}
	}
	// This comes last, since making an entry changes its directory's time.
	for _, h := range dirs {
		if info, err := os.Lstat(u.within(h.Name)); err != nil || !info.IsDir() {
			continue // a later entry has replaced it
		}
		if err := u.describe(u.within(h.Name), h); err != nil {
			return fmt.Errorf("write %.200q: %w", u.within(h.Name), err)
		}
	}
	return nil
}

// makeWay removes what is at dest if just one of it and the new entry is a directory.
func makeWay(dest string, forDir, keepKinds bool) error {
	info, err := os.Lstat(dest)
	switch {
	case err != nil || info.IsDir() == forDir:
		return nil //nolint:nilerr // making the entry reports what is wrong with the path
	case keepKinds && forDir:
		return fmt.Errorf("%w: cannot overwrite non-directory %.200q with a directory", ErrBadArchive, dest)
	case keepKinds:
		return fmt.Errorf("%w: cannot overwrite directory %.200q with a non-directory", ErrBadArchive, dest)
	}
	return os.RemoveAll(dest)
}
