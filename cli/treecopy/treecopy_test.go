package treecopy_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/cli/treecopy"
	"github.com/warren-vm/warren/testkit/ensure"
)

func file(name string) tar.Header {
	return tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o6755, Size: 5000}
}

func archive(t *testing.T, headers ...tar.Header) []byte {
	t.Helper()
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, h := range headers {
		ensure.NoError(t, w.WriteHeader(&h))
		_, err := w.Write(make([]byte, h.Size))
		ensure.NoError(t, err)
	}
	ensure.NoError(t, w.Close())
	return b.Bytes()
}

func unpack(t *testing.T, dir string, data []byte) error {
	t.Helper()
	root, err := os.OpenRoot(dir)
	ensure.NoError(t, err)
	defer root.Close()
	return (&treecopy.Tally{MaxBytes: 100_000}).Unpack(root, bytes.NewReader(data))
}

func TestNothingIsWrittenOutsideTheTarget(t *testing.T) {
	top := t.TempDir()
	outside := filepath.Join(top, "outside")
	kept := filepath.Join(outside, "kept")
	ensure.NoError(t, os.Mkdir(outside, 0o700), os.WriteFile(kept, []byte("mine"), 0o600))
	before, err := os.Stat(kept)
	ensure.NoError(t, err)
	link := func(kind byte, name, to string) tar.Header {
		return tar.Header{Typeflag: kind, Name: name, Linkname: to}
	}
	for name, tc := range map[string]struct {
		entries []tar.Header
		refused bool
	}{
		"a parent":                    {[]tar.Header{file("../outside/kept")}, true},
		"an absolute name":            {[]tar.Header{file(kept)}, true},
		"a directory":                 {[]tar.Header{{Typeflag: tar.TypeDir, Name: "../outside/new"}}, true},
		"through an absolute link":    {[]tar.Header{link(tar.TypeSymlink, "l", outside), file("l/kept")}, true},
		"through a chain of links":    {[]tar.Header{link(tar.TypeSymlink, "a", "."), link(tar.TypeSymlink, "b", "a/.."), file("b/outside/new")}, true},
		"a hard link":                 {[]tar.Header{link(tar.TypeLink, "l", "../outside/kept"), file("l")}, true},
		"the target itself":           {[]tar.Header{link(tar.TypeSymlink, ".", outside)}, true},
		"too deep":                    {[]tar.Header{{Typeflag: tar.TypeDir, Name: strings.Repeat("d/", 300)}}, true},
		"over a link":                 {[]tar.Header{link(tar.TypeSymlink, "l", kept), file("l")}, false},
		"over the user's own link":    {[]tar.Header{file("shared")}, false},
		"a device, which is left out": {[]tar.Header{{Typeflag: tar.TypeChar, Name: "null", Devmajor: 1, Devminor: 3}}, false},
	} {
		target := filepath.Join(top, name)
		ensure.NoError(t, os.Mkdir(target, 0o700), os.Link(kept, filepath.Join(target, "shared")))
		if err := unpack(t, target, archive(t, tc.entries...)); (err != nil) != tc.refused {
			t.Errorf("%s: got %v", name, err)
		}
		there, _ := os.ReadDir(outside)
		if now, err := os.Stat(kept); err != nil || len(there) != 1 || now.Size() != 4 || now.Mode() != before.Mode() || !now.ModTime().Equal(before.ModTime()) {
			t.Fatalf("%s: outside there is now %v, and %+v", name, there, now)
		}
		inside, _ := os.ReadDir(target)
		for _, e := range inside {
			if info, _ := e.Info(); info.Mode()&(os.ModeSetuid|os.ModeSetgid|os.ModeDevice) != 0 || strings.HasPrefix(e.Name(), ".warren-") {
				t.Errorf("%s: left %s with the mode %v", name, e.Name(), info.Mode())
			}
		}
	}
}

func TestACutArchiveKeepsTheOldFile(t *testing.T) {
	dir := t.TempDir()
	ensure.NoError(t, os.WriteFile(filepath.Join(dir, "f"), []byte("old"), 0o600))
	err := unpack(t, dir, archive(t, file("f"))[:2000])
	if got, _ := os.ReadFile(filepath.Join(dir, "f")); err == nil || string(got) != "old" {
		t.Errorf("got %v, and the file holds %.20q", err, got)
	}
}

func TestSizeIsBounded(t *testing.T) {
	large := file("f")
	large.Size = 100_001
	for _, entries := range [][]tar.Header{{large}, slices.Repeat([]tar.Header{{Typeflag: tar.TypeDir, Name: "d"}}, 30)} {
		if err := unpack(t, t.TempDir(), archive(t, entries...)); !errors.Is(err, treecopy.ErrTooLarge) {
			t.Errorf("%d entries: got %v", len(entries), err)
		}
	}
}
