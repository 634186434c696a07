package build

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// tarOf takes entries written as "dir/", "file=content", "symlink>target" and "hardlink~target".
func tarOf(t *testing.T, entries ...string) []byte {
	t.Helper()
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, e := range entries {
		h, content := tar.Header{Name: e, Typeflag: tar.TypeDir, Mode: 0o755, ModTime: time.Now(), Format: tar.FormatPAX}, ""
		if i := strings.IndexAny(e, "=>~"); i >= 0 && e[i] == '=' {
			content = e[i+1:]
			h.Name, h.Typeflag, h.Size = e[:i], tar.TypeReg, int64(len(content))
		} else if i >= 0 {
			h.Name, h.Linkname, h.Typeflag = e[:i], e[i+1:], map[byte]byte{'>': tar.TypeSymlink, '~': tar.TypeLink}[e[i]]
		}
		ensure.NoError(t, w.WriteHeader(&h))
		_, err := io.WriteString(w, content)
		ensure.NoError(t, err)
	}
	ensure.NoError(t, w.Close())
	return b.Bytes()
}

func gzipped(t *testing.T, data []byte) []byte {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = w.Write(data) // Close reports it
	ensure.NoError(t, w.Close())
	return b.Bytes()
}

func indexOf(t *testing.T, entries ...string) *index {
	t.Helper()
	data := tarOf(t, entries...)
	x, err := readIndex(io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data))))
	ensure.NoError(t, err)
	return x
}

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

func TestCopiesSelectAndPlaceFilesAsDockerDoes(t *testing.T) {
	upload := indexOf(t, "a.txt=A", "b.txt=B", "src/x=X", "src/deep/y~src/x", "src/up>../a.txt", "out>../../../src", "../../escape=E",
		"pack.tgz="+string(gzipped(t, tarOf(t, "p/q=Q", "../r=R"))))
	for _, c := range []struct {
		sources, dest, want string
		options             filecopy.Options
	}{
		{sources: "a.txt", dest: "new", want: "new=A"},
		{sources: "a.txt", dest: "new/", want: "new/a.txt=A"},
		{sources: "a.txt", dest: "dir", want: "dir/a.txt=A"},
		{sources: "a.*", dest: "deep/er", want: "deep/er=A"},
		{sources: "*.txt none*", dest: "new", want: "new/a.txt=A new/b.txt=B"},
		{sources: "src", dest: "dir", want: "dir/deep/y=X dir/up>../a.txt dir/x=X"},
		{sources: "out/deep ../escape", dest: "new/", want: "new/escape=E new/y=X"},
		{sources: "src/up", dest: "new", want: "new=A"},
		{sources: "src/up", dest: "new", want: "new>../a.txt", options: filecopy.Options{Literal: true}},
		{sources: "pack.tgz", dest: "new", want: "new/p/q=Q new/r=R", options: filecopy.Options{Archive: openArchive}},
		{sources: "a.txt", dest: "new", want: "new=A", options: filecopy.Options{Archive: openArchive}},
	} {
		root := t.TempDir()
		ensure.NoError(t, os.Mkdir(root+"/dir", 0o755))
		var stream bytes.Buffer
		w := tar.NewWriter(&stream)
		c.options.Sources = strings.Fields(c.sources)
		ensure.NoError(t, filecopy.Pack(w, upload, c.options))
		ensure.NoError(t, w.Close())
		ensure.NoError(t, filecopy.Unpack(&stream, filecopy.Target{Path: root + "/" + c.dest, Owner: &filecopy.Owner{UID: os.Getuid(), GID: os.Getgid()}}))
		if got := filesIn(t, root); got != c.want {
			t.Errorf("%s to %s gives %q, want %q", c.sources, c.dest, got, c.want)
		}
	}
}

func TestADigestCoversOnlyWhatIsCopied(t *testing.T) {
	sum := func(entries ...string) string {
		d, err := digest(indexOf(t, entries...), hostrpc.Selection{Sources: []string{"src"}})
		ensure.NoError(t, err)
		return d
	}
	first := sum("src/a=1", "src/b=2", "other=1")
	if first != sum("other=2", "src/b=2", "src/a=1") {
		t.Error("another file, or the files' order or times, changed the digest")
	}
	if first == sum("src/a=1", "src/b=3") || first == sum("src/a=1", "src/c=2") {
		t.Error("a change of content or name left the digest alone")
	}
	for _, source := range []string{"absent", "loop"} {
		if _, err := digest(indexOf(t, "loop>loop"), hostrpc.Selection{Sources: []string{source}}); !strings.Contains(fmt.Sprint(err), source) {
			t.Errorf("the source %s gives %v", source, err)
		}
	}
}

func TestUploadsAreCheckedAndBounded(t *testing.T) {
	good := tarOf(t, "a="+strings.Repeat("x", 5000))
	for _, c := range []struct {
		body []byte
		want string
	}{
		{good, "<nil>"},
		{gzipped(t, good), "<nil>"},
		{nil, "empty"},
		{[]byte("text"), "not a whole tar"},
		{good[:3000], "not a whole tar"},
		{gzipped(t, good)[:50], "unexpected EOF"},
		{gzipped(t, make([]byte, 2<<20)), "more than 1 MiB"},
		{tarOf(t, "a>/etc", "a/passwd=x"), "not a directory"},
		{tarOf(t, "a~/etc/passwd"), "no earlier file"},
	} {
		file, err := os.CreateTemp(t.TempDir(), "")
		ensure.NoError(t, err)
		if _, err := spool(file, bytes.NewReader(c.body), 1<<20, func(int) error { return nil }); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
		ensure.NoError(t, file.Close())
	}
}

func TestOutputIsCutIntoBoundedLines(t *testing.T) {
	var lines []string
	out := &output{emit: func(o hostrpc.BuildOutput) { lines = append(lines, o.Lines...) }}
	long := strings.Repeat("x", maxLineBytes)
	for _, piece := range []string{"on", "e\r\n1%\r99%\n", long + "y\nend"} {
		fmt.Fprint(out, piece)
	}
	if end := out.finish(); strings.Join(lines, "|") != "one|99%|"+long+"|y|end" || len(end) != maxTailBytes {
		t.Errorf("the lines are %.40q, and the end has %d bytes", lines, len(end))
	}
}
