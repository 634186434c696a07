// Package filecopy implements a build's COPY. Pack selects files from a tree and writes a tar whose names are relative to
// the destination, and Unpack applies that tar inside a guest.
package filecopy

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"strings"
)

// soleRecord is the PAX record that marks a tar of a single file. The destination may then name the file itself.
const soleRecord = "WARREN.sole"

const maxLinks = 40

// Tree is where files are copied from. Its names are clean and absolute, and pass through no link.
type Tree interface {
	// Stat does not follow a link. It returns fs.ErrNotExist for what cannot be copied.
	Stat(name string) (Entry, error)
	// List returns the sorted names in a directory.
	List(name string) ([]string, error)
	Open(name string) (io.ReadCloser, error)
}

// Entry describes a file. The header's name is not used.
type Entry struct {
	Header tar.Header
	// Inode, unless it is 0, is the same for all names of one regular file.
	Inode uint64
}

// Writer is what Pack needs of a tar.Writer.
type Writer interface {
	io.Writer
	WriteHeader(*tar.Header) error
}

// Options says what to pack.
type Options struct {
	Sources []string
	// Literal turns off wildcards, and copies a source that is a symbolic link as a link.
	Literal bool
	// Archive, if set, is offered each source that is a regular file. If it returns a reader, that
	// tar's entries take the file's place.
	Archive func(io.Reader) (*tar.Reader, error)
}

type packer struct {
	tree Tree
	w    Writer
	seen map[uint64]string
}

// Pack writes the selected files. A source that is missing is an error before anything is written.
// A wildcard may match nothing, as in Docker.
func Pack(w Writer, tree Tree, o Options) error {
	p := packer{tree: tree, w: w, seen: map[uint64]string{}}
	var matches []string
	for _, source := range o.Sources {
		name := path.Join("/", source)
		if !o.Literal && strings.ContainsAny(name, "*?[") {
			found, err := p.glob(name)
			if err != nil {
				return fmt.Errorf("the source %.200q: %w", source, err)
			}
			matches = append(matches, found...)
			continue
		}
		if _, _, err := p.resolve(name, !o.Literal); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("the source %.200q was not found", source)
		}
		matches = append(matches, name)
	}
	for _, match := range matches {
		if err := p.source(match, len(matches) == 1, o); err != nil {
			return fmt.Errorf("%.200q: %w", match, err)
		}
	}
	return nil
}

func (p *packer) source(match string, sole bool, o Options) error {
	clear(p.seen) // this source can replace an earlier one's file, which is then no target for a link
	name, e, err := p.resolve(match, !o.Literal)
	if errors.Is(err, fs.ErrNotExist) { // a wildcard has matched a link to nothing
		name, e, err = p.resolve(match, false)
	}
	if err != nil {
		return err
	}
	if e.Header.Typeflag == tar.TypeDir {
		if err := p.write(name, ".", e); err != nil {
			return err
		}
		return p.contents(name, ".")
	}
	if o.Archive != nil && e.Header.Typeflag == tar.TypeReg {
		if extracted, err := p.extract(name, o.Archive); extracted || err != nil {
			return err
		}
	}
	if sole {
		records := map[string]string{soleRecord: "1"}
		maps.Copy(records, e.Header.PAXRecords)
		e.Header.PAXRecords = records
	}
	return p.write(name, path.Base(match), e)
}

func (p *packer) contents(dir, as string) error {
	names, err := p.tree.List(dir)
	if err != nil {
		return err
	}
	for _, base := range names {
		name, as := path.Join(dir, base), path.Join(as, base)
		e, err := p.tree.Stat(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err == nil {
			err = p.write(name, as, e)
		}
		if err == nil && e.Header.Typeflag == tar.TypeDir {
			err = p.contents(name, as)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) write(name, as string, e Entry) error {
	h := e.Header
	h.Name, h.Format = as, tar.FormatPAX
	if first, ok := p.seen[e.Inode]; ok {
		h.Typeflag, h.Linkname = tar.TypeLink, first
	} else if e.Inode != 0 {
		p.seen[e.Inode] = as
	}
	if h.Typeflag != tar.TypeReg {
		h.Size = 0
		return p.w.WriteHeader(&h)
	}
	f, err := p.tree.Open(name)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := p.w.WriteHeader(&h); err != nil {
		return err
	}
	_, err = io.CopyN(p.w, f, h.Size)
	return err
}

func (p *packer) extract(name string, archive func(io.Reader) (*tar.Reader, error)) (extracted bool, _ error) {
	f, err := p.tree.Open(name)
	if err != nil {
		return false, err
	}
	defer f.Close()
	entries, err := archive(f)
	if entries == nil || err != nil {
		return false, err
	}
	for {
		h, err := entries.Next()
		switch {
		case err != nil && !extracted:
			return false, nil // not a tar
		case errors.Is(err, io.EOF):
			return true, nil
		case err != nil:
			return true, err
		}
		if extracted = true; h.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		if h.Format = tar.FormatPAX; h.Typeflag == tar.TypeGNUSparse {
			h.Typeflag = tar.TypeReg
		}
		delete(h.PAXRecords, soleRecord)
		if err := p.w.WriteHeader(h); err != nil {
			return true, err
		}
		if _, err := io.Copy(p.w, entries); err != nil { //nolint:gosec // the guest's disk is the bound
			return true, err
		}
	}
}

// resolve follows links as if the tree were the root. It follows the last one only if asked.
func (p *packer) resolve(name string, follow bool) (string, Entry, error) {
	at, rest := "/", strings.Split(name, "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(at, rest[0])
		rest = rest[1:]
		e, err := p.tree.Stat(next)
		if err != nil {
			return "", e, err
		}
		if e.Header.Typeflag != tar.TypeSymlink || len(rest) == 0 && !follow {
			at = next
			continue
		}
		if links++; links > maxLinks {
			return "", e, errors.New("too many levels of symbolic links")
		}
		if rest = append(strings.Split(e.Header.Linkname, "/"), rest...); path.IsAbs(e.Header.Linkname) {
			at = "/"
		}
	}
	e, err := p.tree.Stat(at)
	return at, e, err
}

func (p *packer) glob(pattern string) ([]string, error) {
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, err
	}
	found := []string{"/"}
	for part := range strings.SplitSeq(pattern[1:], "/") {
		var deeper []string
		for _, dir := range found {
			resolved, e, err := p.resolve(dir, true)
			if err != nil || e.Header.Typeflag != tar.TypeDir {
				continue
			}
			names, err := p.tree.List(resolved)
			if err != nil {
				return nil, err
			}
			for _, name := range names {
				if ok, _ := path.Match(part, name); !ok { // the pattern was checked
					continue
				}
				if _, err := p.tree.Stat(path.Join(resolved, name)); err == nil {
					deeper = append(deeper, path.Join(dir, name))
				}
			}
		}
		found = deeper
	}
	return found, nil
}
