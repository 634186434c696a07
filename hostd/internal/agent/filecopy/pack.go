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

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// roleRecord is the PAX record that says what an entry is to the copy. A file or a directory below a source has none.
const roleRecord = "WARREN.role"

const (
	// sourceRole marks a source itself. The destination may name its copy.
	sourceRole = "source"
	// parentRole marks a directory that is copied only because something in it is.
	parentRole = "parent"
	// archiveRole marks the destination of an archive, whose entries follow with extractedRole.
	archiveRole   = "archive"
	extractedRole = "extracted"
)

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

// Options says what to pack. See hostrpc.Selection.
type Options struct {
	Sources                 []string
	Literal, Exact, Parents bool
	Exclude                 []string
	// Archive, if set, is offered each source that is a regular file. If it returns a reader, that
	// tar's entries take the file's place.
	Archive func(io.Reader) (*tar.Reader, error)
}

// Select returns the options for a selection.
func Select(s hostrpc.Selection) Options {
	return Options{Sources: s.Sources, Literal: s.Literal, Exact: s.Exact, Parents: s.Parents, Exclude: s.Exclude}
}

type packer struct {
	Options
	tree Tree
	w    Writer
	seen map[uint64]string
	// waiting holds the directories above the present file that are written only if something in them is.
	waiting []waitingDir
}

type waitingDir struct {
	as    string
	entry Entry
}

// match is a file or a directory that a source names.
type match struct {
	name   string
	filter filter
}

// Pack writes the selected files. A source that is missing is an error before anything is written.
// A wildcard may match nothing, as in Docker.
func Pack(w Writer, tree Tree, o Options) error {
	p := packer{Options: o, tree: tree, w: w, seen: map[uint64]string{}}
	var all []match
	for _, source := range o.Sources {
		found, err := p.find(source)
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("the source %.200q was not found", source)
		} else if err != nil {
			return fmt.Errorf("the source %.200q: %w", source, err)
		}
		all = append(all, found...)
	}
	for _, m := range all {
		if err := p.source(m); err != nil {
			return fmt.Errorf("%.200q: %w", m.name, err)
		}
	}
	return nil
}

func hasWildcard(name string) bool { return strings.ContainsAny(name, "*?[") }

// find returns what one source names.
func (p *packer) find(source string) (found []match, err error) {
	var pattern string
	if p.Parents {
		source, pattern = splitParents(source)
	}
	f, err := newFilter(pattern, p.Exclude)
	if err != nil {
		return nil, err
	}
	name := path.Join("/", source)
	if !p.Literal && !p.Exact && hasWildcard(name) {
		names, err := p.glob(name)
		for _, name := range names {
			found = append(found, match{name, f})
		}
		return found, err
	}
	resolved, _, err := p.resolve(name, !p.Literal)
	if err == nil && pattern != "" && !hasWildcard(pattern) {
		wanted := path.Join(resolved, pattern)
		if resolved, _, err = p.resolve(wanted, false); err == nil && resolved != wanted {
			err = errors.New("--parents cannot keep a directory that is a symbolic link")
		}
	}
	return []match{{name, f}}, err
}

func (p *packer) source(m match) error {
	clear(p.seen) // this source can replace an earlier one's file, which is then no target for a link
	name, e, err := p.resolve(m.name, !p.Literal)
	if errors.Is(err, fs.ErrNotExist) { // a wildcard has matched a link to nothing
		name, e, err = p.resolve(m.name, false)
	}
	if err != nil {
		return err
	}
	if e.Header.Typeflag == tar.TypeDir {
		if err := p.write(name, ".", withRole(e, sourceRole)); err != nil {
			return err
		}
		return p.contents(name, ".", m.filter, matches{})
	}
	if p.Archive != nil && e.Header.Typeflag == tar.TypeReg {
		if extracted, err := p.extract(name); extracted || err != nil {
			return err
		}
	}
	return p.write(name, path.Base(m.name), withRole(e, sourceRole))
}

func withRole(e Entry, role string) Entry {
	records := map[string]string{}
	maps.Copy(records, e.Header.PAXRecords)
	records[roleRecord], e.Header.PAXRecords = role, records
	return e
}

// Role returns what an entry that Pack has written is to the copy, which decides how Unpack treats it.
func Role(h *tar.Header) string { return h.PAXRecords[roleRecord] }

func (p *packer) contents(dir, as string, f filter, parent matches) error {
	names, err := p.tree.List(dir)
	if err != nil {
		return err
	}
	for _, base := range names {
		if err := p.child(path.Join(dir, base), path.Join(as, base), f, parent); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) child(name, as string, f filter, parent matches) error {
	take, descend, own, err := f.match(as, parent)
	if err != nil || !take && !descend {
		return err
	}
	e, err := p.tree.Stat(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	isDir := e.Header.Typeflag == tar.TypeDir
	if take {
		for _, dir := range p.waiting {
			if err := p.write("", dir.as, withRole(dir.entry, parentRole)); err != nil {
				return err
			}
		}
		p.waiting = nil
		if err := p.write(name, as, e); err != nil {
			return err
		}
	} else if isDir {
		p.waiting = append(p.waiting, waitingDir{as, e})
		defer func() { p.waiting = p.waiting[:max(len(p.waiting)-1, 0)] }()
	}
	if !isDir {
		return nil
	}
	return p.contents(name, as, f, own)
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

func (p *packer) extract(name string) (extracted bool, _ error) {
	f, err := p.tree.Open(name)
	if err != nil {
		return false, err
	}
	defer f.Close()
	entries, err := p.Archive(f)
	if entries == nil || err != nil {
		return false, err
	}
	h, err := entries.Next()
	if err != nil {
		return false, nil // not a tar
	}
	if err := p.write("", ".", withRole(Entry{Header: tar.Header{Typeflag: tar.TypeDir}}, archiveRole)); err != nil {
		return true, err
	}
	for ; err == nil; h, err = entries.Next() {
		if h.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		if h.Format = tar.FormatPAX; h.Typeflag == tar.TypeGNUSparse {
			h.Typeflag = tar.TypeReg
		}
		if err := p.w.WriteHeader(new(withRole(Entry{Header: *h}, extractedRole).Header)); err != nil {
			return true, err
		}
		if _, err := io.Copy(p.w, entries); err != nil { //nolint:gosec // the guest's disk is the bound
			return true, err
		}
	}
	if errors.Is(err, io.EOF) {
		return true, nil
	}
	return true, err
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
			return "", e, errLinkLoop
		}
		if rest = append(strings.Split(e.Header.Linkname, "/"), rest...); path.IsAbs(e.Header.Linkname) {
			at = "/"
		}
	}
	e, err := p.tree.Stat(at)
	return at, e, err
}

// glob follows links up to the first wildcard, and none after it.
func (p *packer) glob(pattern string) ([]string, error) {
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, err
	}
	found, follow := []string{"/"}, true
	for part := range strings.SplitSeq(pattern[1:], "/") {
		var deeper []string
		for _, dir := range found {
			resolved, e, err := p.resolve(dir, follow)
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
		found, follow = deeper, follow && !hasWildcard(part)
	}
	return found, nil
}
