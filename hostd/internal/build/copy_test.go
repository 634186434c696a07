package build

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/nsexec"
	"github.com/warren-vm/warren/testkit/ensure"
)

func filesIn(t *testing.T, root string) string {
	var found []string
	ensure.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		if target, err := os.Readlink(path); err == nil {
			found = append(found, path[len(root)+1:]+">"+target)
			return nil
		}
		content, err := os.ReadFile(path)
		found = append(found, path[len(root)+1:]+"="+string(content))
		return err
	}))
	return strings.Join(found, " ")
}

func copyFiles(from filecopy.Tree, o filecopy.Options, to filecopy.Target) error {
	var stream bytes.Buffer
	w := tar.NewWriter(&stream)
	if err := filecopy.Pack(w, from, o); err != nil {
		return err
	}
	if err := w.Close(); err != nil {
		return err
	}
	return filecopy.Unpack(&stream, to)
}

func xzipped(t *testing.T, data []byte) string {
	var b bytes.Buffer
	w, err := xz.WriterConfig{DictCap: 4096}.NewWriter(&b)
	ensure.NoError(t, err)
	_, _ = w.Write(data) // Close reports it
	ensure.NoError(t, w.Close())
	return b.String()
}

func zstded(t *testing.T, data []byte) string {
	w, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))
	ensure.NoError(t, err)
	return string(w.EncodeAll(data, nil))
}

func TestCopiesSelectAndPlaceFilesAsBuildKitDoes(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("the copies are root's")
	}
	packed := tarOf(t, "p/q=Q", "../r=R")
	upload := indexOf(t, "a.txt=A", "b.txt=B", "src/x=X", "src/deep/y~src/x", "src/up>../a.txt", "out>../../../src", "../../escape=E",
		"pack.tgz="+string(gzipped(t, packed)), "pack.txz="+xzipped(t, packed), "pack.zst="+zstded(t, packed),
		"links.tar="+string(tarOf(t, "dir/", "in>/dir", "in/f=F")), "huge.zst=\x28\xb5\x2f\xfd\x00\xa8\x01\x00\x00")
	type options = filecopy.Options
	add := options{Archive: openArchive}
	const link = hostrpc.LinkRules
	for _, c := range []struct {
		// before has the links that the destination's disk holds, besides the directory dir.
		sources, dest, before, want string
		options                     options
		rules                       hostrpc.CopyRules
	}{
		{sources: "a.txt", dest: "new", want: "new=A"},
		{sources: "a.txt", dest: "new/", want: "new/a.txt=A"},
		{sources: "a.txt", dest: "dir", want: "dir/a.txt=A"},
		{sources: "a.*", dest: "deep/er", want: "deep/er=A"},
		{sources: "*.txt none*", dest: "new/", want: "new/a.txt=A new/b.txt=B"},
		{sources: "*.txt", dest: "new", want: "new=B"},
		{sources: "*/x", dest: "new/", want: "new/x=X"},
		{sources: "o*/x", dest: "new/", want: ""},
		{sources: "src", dest: "dir", want: "dir/deep/y=X dir/up>../a.txt dir/x=X"},
		{sources: "out/deep ../escape", dest: "new", want: "new/escape=E new/y=X"},
		{sources: "src/up", dest: "new", want: "new=A"},
		{sources: "src/up", dest: "new", want: "new>../a.txt", options: options{Literal: true}},
		{sources: "*.txt", dest: "new", want: "was not found", options: options{Exact: true}},
		{sources: "a.txt", dest: "l", before: "l>far/away", want: "far/away=A l>far/away"},
		{sources: "a.txt", dest: "l/", before: "l>dir", want: "dir/a.txt=A l>dir"},

		{sources: "a.txt", dest: "l/", before: "l>dir", want: "l/a.txt=A", rules: link},
		{sources: "a.txt", dest: "dir", want: "dir=A", rules: link},

		{sources: "src", dest: "new", want: "new/x=X", options: options{Exclude: []string{"deep", "u*"}}},
		{sources: "src", dest: "new", want: "new/deep/y=X", options: options{Exclude: []string{"*", "!*/y"}}},
		{sources: "src/deep/y a.txt", dest: "new", want: "new/a.txt=A new/src/deep/y=X", options: options{Parents: true}},
		{sources: "src/./deep", dest: "new", want: "new/deep/y=X", options: options{Parents: true}},
		{sources: "**/y", dest: "new", want: "new/src/deep/y=X", options: options{Parents: true}},
		{sources: "src/absent", dest: "new", want: "was not found", options: options{Parents: true}},

		{sources: "pack.tgz", dest: "new", want: "new/p/q=Q new/r=R", options: add},
		{sources: "pack.txz", dest: "new", want: "new/p/q=Q new/r=R", options: add},
		{sources: "pack.zst", dest: "new", want: "new/p/q=Q new/r=R", options: add},
		{sources: "huge.zst", dest: "new", want: "cannot unpack it as zstd", options: add},
		{sources: "links.tar", dest: "new", want: "new/dir/f=F new/in>/dir", options: add},
		{sources: "a.txt", dest: "new", want: "new=A", options: add},
	} {
		root := t.TempDir()
		ensure.NoError(t, os.Mkdir(root+"/dir", 0o755))
		if name, target, ok := strings.Cut(c.before, ">"); ok {
			ensure.NoError(t, os.Symlink(target, root+"/"+name))
		}
		if c.options.Sources = strings.Fields(c.sources); c.rules == "" {
			c.rules = hostrpc.DockerfileRules
		}
		err := inRoot(root, func() error { return copyFiles(upload, c.options, filecopy.Target{Path: "/" + c.dest, Rules: c.rules}) })
		if got := filesIn(t, root); err == nil && got != c.want || err != nil && (c.want == "" || !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%s to %s with %+v gives %q and %v, want %q", c.sources, c.dest, c.options, got, err, c.want)
		}
	}
}

func TestCopiesSetOwnersAndModesAsBuildKitDoes(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("it gives files away")
	}
	upload := indexOf(t, "src/sub/f=F", "pack.tar="+string(tarOf(t, "./", "sub/", "sub/f=F")))
	upload.nodes["/src"].mode, upload.nodes["/src/sub/f"].mode = 0o711, 0o640
	seven := &filecopy.Owner{UID: 7, GID: 7}
	type target = filecopy.Target
	const dockerfile = hostrpc.DockerfileRules
	for _, c := range []struct {
		name, source string
		to           target
		// want describes the destination, sub and sub/f. In the destination old, both directories are 5's and 0700.
		want string
	}{
		{"--chown", "src", target{Path: "old", Owner: seven, Rules: dockerfile}, "5:700 7:755 7:640"},
		{"no --chown", "src", target{Path: "old", Rules: dockerfile}, "5:700 0:755 0:640"},
		{"a new destination", "src", target{Path: "new", Owner: seven, Rules: dockerfile}, "7:755 7:755 7:640"},
		{"an octal mode", "src", target{Path: "new", Mode: new(uint32(0o2770)), Rules: dockerfile}, "0:770 0:2770 0:2770"},
		{"+x", "src", target{Path: "new", ModeChange: "+x", Rules: dockerfile}, "0:755 0:755 0:751"},
		{"go=rX", "src", target{Path: "new", ModeChange: "u+s,go=rX", Rules: dockerfile}, "0:755 0:4755 0:4644"},
		{"an archive", "pack.tar", target{Path: "old", Owner: seven, Mode: new(uint32(0o600)), Rules: dockerfile}, "5:700 7:755 7:755"},
		{"--link", "src", target{Path: "old", Owner: seven, Rules: hostrpc.LinkRules}, "7:755 7:755 7:640"},
		{"E2B's builder", "src", target{Path: "old", Owner: seven}, "5:700 5:700 7:640"},
		{"a mount's files", "src", target{Path: "new"}, "0:711 0:755 0:640"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var got []string
			ensure.NoError(t, inRoot(t.TempDir(), func() error {
				for _, dir := range []string{"/old", "/old/sub"} {
					if err := errors.Join(os.Mkdir(dir, 0o700), os.Chown(dir, 5, 5)); err != nil {
						return err
					}
				}
				c.to.Path = "/" + c.to.Path
				err := copyFiles(upload, filecopy.Options{Sources: []string{c.source}, Archive: openArchive}, c.to)
				for _, name := range []string{"", "/sub", "/sub/f"} {
					var st syscall.Stat_t
					err = errors.Join(err, syscall.Stat(c.to.Path+name, &st))
					got = append(got, fmt.Sprintf("%d:%o", st.Uid, st.Mode&0o7777))
				}
				return err
			}))
			if got := strings.Join(got, " "); got != c.want {
				t.Errorf("got %s, want %s", got, c.want)
			}
		})
	}
}

// inRoot runs f on a thread of its own, whose root is dir. A copy with --link changes every parent of its destination.
func inRoot(dir string, f func() error) error {
	return nsexec.Do(func() error {
		if err := syscall.Unshare(syscall.CLONE_FS); err != nil {
			return err
		}
		if err := syscall.Chroot(dir); err != nil {
			return err
		}
		return f()
	})
}
