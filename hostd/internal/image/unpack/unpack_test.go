package unpack

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
	"github.com/warren-vm/warren/testkit/tree"
)

func applyAll(t *testing.T, dir string, layers ...[]byte) error {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("only root can give files their owners")
	}
	root := ensure.Value(os.Open(dir))
	defer root.Close()
	for _, layer := range layers {
		if err := Apply(t.Context(), root, bytes.NewReader(layer)); err != nil {
			return err
		}
	}
	return nil
}

func wantUmocisTree(t *testing.T, layers ...[]byte) {
	t.Helper()
	if _, err := exec.LookPath("umoci"); err != nil {
		t.Skip("umoci is not installed")
	}
	dir := t.TempDir()
	if err := applyAll(t, dir, layers...); err != nil {
		t.Fatal(err)
	}
	var img it.Image
	for _, layer := range layers {
		img.Layers = append(img.Layers, it.Plain(layer))
	}
	if diff := tree.Diff(ensure.Value(tree.List(dir)), ensure.Value(tree.List(ensure.Value(it.Umoci(t.TempDir(), img))))); diff != "" {
		t.Errorf("the tree is not umoci's:\n%s", diff)
	}
}

func TestGeneratedStacksGiveUmocisTree(t *testing.T) {
	seeds := testsize.Pick[uint64](8, 50)
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { wantUmocisTree(t, it.Generate(seed, "top", 5, 40)...) })
	}
}

func TestEntriesFollowLinksToDirectoriesAsInUmoci(t *testing.T) {
	wantUmocisTree(t,
		it.Tar(it.Dir("usr"), it.Dir("usr/lib"), it.Symlink("lib", "usr/lib"), it.Symlink("abs", "/usr/lib"), it.Symlink("usr/up", "../../.."),
			it.File("usr/lib/old", 0o644, "old"), it.File("usr/lib/gone", 0o644, "gone")),
		it.Tar(it.File("lib/new", 0o644, "new"), it.File("abs/.wh.gone", 0, ""), it.Link("usr/up/again", "lib/old"), it.File("missing/.wh.a", 0, "")),
		it.Tar(it.File("./lib/own", 0o644, "own"), it.File("/usr/lib/.wh..wh..opq", 0, ""), it.Dir("abs/")),
	)
}

func TestImpliedDirectoriesAreMade(t *testing.T) {
	dir := t.TempDir()
	err := applyAll(t, dir, it.Tar(it.File("a/b/c", 0o644, "1"), it.Symlink("a/link", "../x/y"), it.File("a/link/z/file", 0o644, "2")))
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"a/b", "x/y/z"} {
		if mode := ensure.Value(os.Lstat(filepath.Join(dir, name))).Mode(); mode != os.ModeDir|0o755 {
			t.Errorf("%s has mode %v", name, mode)
		}
	}
}

func TestEntriesThatPointOutsideStayInside(t *testing.T) {
	outer := t.TempDir()
	root, victim := filepath.Join(outer, "root"), filepath.Join(outer, "victim")
	ensure.NoError(t, errors.Join(os.Mkdir(root, 0o755), os.WriteFile(victim, []byte("untouched"), 0o600)))
	before := ensure.Value(tree.List(outer, "root"))
	err := applyAll(t, root, it.Tar(
		it.File("../victim", 0o777, "dots"), it.Symlink("up", ".."), it.File("up/climbed", 0o777, "relative"),
		it.Symlink("abs", outer), it.File("abs/victim", 0o777, "absolute"),
		it.Symlink("direct", victim), it.File("direct", 0o777, "replaced"), it.Symlink("chmod", victim), it.Link("hard", "../victim"),
	), it.Tar(it.Dir("chmod"), it.Symlink("real", "../"), it.File("real/.wh.victim", 0, "")))
	if err != nil {
		t.Fatal(err)
	}
	if diff := tree.Diff(ensure.Value(tree.List(outer, "root")), before); diff != "" {
		t.Errorf("outside the root:\n%s", diff)
	}
	for name, want := range map[string]string{"climbed": "relative", victim: "absolute", "direct": "replaced", "hard": "dots"} {
		if got := string(ensure.Value(os.ReadFile(filepath.Join(root, name)))); got != want {
			t.Errorf("%s holds %q, want %q", name, got, want)
		}
	}
}

func TestImpossibleTreesAreMalformed(t *testing.T) {
	for name, layer := range map[string][]byte{
		"whiteout of the parent":  it.Tar(it.File(".wh...", 0, "")),
		"link to nothing":         it.Tar(it.Link("a", "b")),
		"link to a directory":     it.Tar(it.Dir("d"), it.Link("a", "d")),
		"loop of links":           it.Tar(it.Symlink("a", "b"), it.Symlink("b", "a"), it.File("a/c", 0, "")),
		"file as a directory":     it.Tar(it.File("a", 0, ""), it.File("a/b", 0, "")),
		"file as the root":        it.Tar(it.File(".", 0, "")),
		"name that is too long":   it.Tar(it.File(strings.Repeat("n", 256), 0, "")),
		"archive that ends early": it.Tar(it.File("a", 0, strings.Repeat("x", 4096)))[:2048],
	} {
		if err := applyAll(t, t.TempDir(), layer); !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestEachCompressionGivesTheSameDiffID(t *testing.T) {
	archive := it.Tar(it.File("a/b", 0o644, "content"))
	for _, layer := range []it.Layer{it.Plain(archive), it.Gzip(archive), it.Zstd(archive)} {
		got := ensure.Value(Scan(t.Context(), ensure.Value(Decompress(bytes.NewReader(layer.Blob))), Limits{Bytes: 4096, Files: 2}))
		if want := (Summary{DiffID: layer.DiffID, Bytes: 4096, Files: 2}); got != want {
			t.Errorf("%s: got %+v, want %+v", layer.MediaType, got, want)
		}
	}
}

// endless repeats its bytes for ever.
type endless struct {
	data []byte
	at   int
}

func (e *endless) Read(p []byte) (int, error) {
	n := copy(p, e.data[e.at:])
	e.at = (e.at + n) % len(e.data)
	return n, nil
}

func TestEndlessLayersAreRefused(t *testing.T) {
	var huge bytes.Buffer
	ensure.NoError(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "huge", Size: 1 << 50}))
	zeros := &endless{data: make([]byte, 4096)}
	for name, c := range map[string]struct {
		layer io.Reader
		want  error
	}{
		"a huge file, by its header": {&huge, ErrTooLarge},
		"files":                      {&endless{data: it.Tar(it.File("a", 0, ""))[:512]}, ErrTooManyFiles},
		"implied directories":        {bytes.NewReader(it.Tar(it.File(strings.Repeat("d/", 1001)+"a", 0, ""))), ErrTooManyFiles},
		"padding":                    {zeros, ErrTooLarge},
	} {
		if _, err := Scan(t.Context(), c.layer, Limits{Bytes: 1 << 20, Files: 1000}); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
