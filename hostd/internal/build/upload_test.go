package build

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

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
