package agent_test

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

const octets = "application/octet-stream"

func (g *guest) post(query, body string, headers ...string) (int, string) {
	g.t.Helper()
	res := g.open(http.MethodPost, "/files?"+query, strings.NewReader(body), append([]string{"Content-Type", octets}, headers...)...)
	return res.StatusCode, text(g.t, res.Body)
}

// form returns a multipart body with one part for each file name, which is also its content.
func form(t *testing.T, names ...string) (body, contentType string) {
	var buf strings.Builder
	w := multipart.NewWriter(&buf)
	ensure.NoError(t, w.WriteField("ignored", "x"))
	for _, name := range names {
		part, err := w.CreateFormFile("file", name)
		ensure.NoError(t, err)
		_, _ = io.WriteString(part, name)
	}
	ensure.NoError(t, w.Close())
	return buf.String(), w.FormDataContentType()
}

func gzipped(t *testing.T, content string) string {
	var buf strings.Builder
	w := gzip.NewWriter(&buf)
	_, _ = io.WriteString(w, content)
	ensure.NoError(t, w.Close())
	return buf.String()
}

func TestFilesGoUpAndDownUnderAnyName(t *testing.T) {
	g := newGuest(t)
	name := `d i r/"it's" 100% $(x) é+&.txt`
	for _, content := range []string{strings.Repeat("long", 700_000), strings.Repeat("x", 1<<20), "short", ""} {
		ensure.NoError(t, g.WriteFile(g.ctx, "", name, io.MultiReader(strings.NewReader(content)))) // of unknown length
		equal(t, read(t, g.path(name)) == content, true)
		body, err := g.ReadFile(g.ctx, "", name)
		ensure.NoError(t, err)
		equal(t, text(t, body) == content, true)
		ensure.NoError(t, body.Close())
	}
}

func TestUploadBelongsToItsUser(t *testing.T) {
	testnet.Require(t)
	g := newGuest(t)
	ensure.NoError(t, g.WriteFile(g.ctx, "other", g.path("new/f"), strings.NewReader("x")))
	for path, want := range map[string]string{".": "me us", "new": "other others", "new/f": "other others"} {
		entry, err := g.Stat(g.ctx, "", path)
		ensure.NoError(t, err)
		equal(t, entry.Owner+" "+entry.Group, want)
	}
}

func TestMultipartUploadUsesWholeFileNames(t *testing.T) {
	g := newGuest(t)
	body, contentType := form(t, "a/b/one", g.path("two"))
	_, reply := g.post("", body, "Content-Type", contentType)
	equal(t, reply, fmt.Sprintf(`[{"name":"one","path":%q,"type":"file"},{"name":"two","path":%q,"type":"file"}]`+"\n", g.path("a/b/one"), g.path("two")))
	equal(t, read(t, g.path("a/b/one")), "a/b/one")

	status, _ := g.post("path=both", body, "Content-Type", contentType)
	equal(t, status, http.StatusBadRequest)

	body, contentType = form(t, "loser")
	g.post("path=winner", gzipped(t, body), "Content-Type", contentType, "Content-Encoding", "gzip")
	equal(t, read(t, g.path("winner")), "loser")
}

func TestBadUploadLeavesTheOldFile(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("f"), "old")
	body, contentType := form(t, "f")
	zipped := gzipped(t, "new")
	for _, bad := range [][]string{
		{"not gzip at all", "Content-Encoding", "gzip"},
		{zipped[:len(zipped)-3], "Content-Encoding", "gzip"},
		{"new", "Content-Encoding", "br"},
		{"new", "Content-Type", "text/plain"},
		{body[:len(body)-20], "Content-Type", contentType},
		{"new", "X-Metadata-Key", "é"},
		{"new", "X-Metadata-Key", strings.Repeat("x", 4096)},
		{"new", "X-Metadata-" + strings.Repeat("k", 247), "x"},
	} {
		status, reply := g.post("path=f", bad[0], bad[1:]...)
		equal(t, status, http.StatusBadRequest)
		contains(t, reply, `{"code":400,"message":"`)
		equal(t, read(t, g.path("f")), "old")
	}
}

func TestOnlyFilesCanBeTransferred(t *testing.T) {
	g := newGuest(t)
	ensure.NoError(t, unix.Mkfifo(g.path("pipe"), 0o644))
	for _, path := range []string{".", "pipe"} {
		wantCode(t, g.WriteFile(g.ctx, "", path, bytes.NewReader(make([]byte, 4<<20))), envd.InvalidArgument)
		_, err := g.ReadFile(g.ctx, "", path)
		wantCode(t, err, envd.InvalidArgument)
	}
	_, err := g.ReadFile(g.ctx, "", "missing")
	wantCode(t, err, envd.NotFound)
}

func TestFullDiskIs507(t *testing.T) {
	testnet.Require(t)
	g := newGuest(t)
	ensure.NoError(t, unix.Mount("tmpfs", g.home, "tmpfs", 0, "size=64k"))
	defer func() { ensure.NoError(t, unix.Unmount(g.home, unix.MNT_DETACH)) }()
	status, reply := g.post("path=f", strings.Repeat("x", 4<<20))
	equal(t, status, http.StatusInsufficientStorage)
	contains(t, reply, "not enough disk space")
}

func TestMetadataReplacesTheEarlierSet(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("f"), "")
	if err := unix.Setxattr(g.path("f"), "user.foreign", []byte("x"), 0); errors.Is(err, unix.ENOTSUP) {
		t.Skip("the temporary directory has no extended attributes")
	}
	metadata := func() string {
		entry, err := g.Stat(g.ctx, "", "f")
		ensure.NoError(t, err)
		return fmt.Sprint(entry.Metadata)
	}
	_, reply := g.post("path=f", "", "X-Metadata-Author", `"A" 5% $(x)`, "X-Metadata-Empty", "")
	contains(t, reply, `"metadata":{"author":"\"A\" 5% $(x)","empty":""}`)
	equal(t, metadata(), `map[author:"A" 5% $(x) empty:]`)
	g.post("path=f", "", "X-Metadata-Other", "1")
	equal(t, metadata(), "map[other:1]")
	g.post("path=f", "")
	equal(t, metadata(), "map[]")
	_, err := unix.Getxattr(g.path("f"), "user.foreign", nil)
	ensure.NoError(t, err)
}

func TestDownloadNegotiatesGzipAndRanges(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("f"), "0123456789")
	res := g.open("GET", "/files?path=f", nil, "Accept-Encoding", "br, gzip;q=0.5")
	equal(t, res.Header.Get("Content-Encoding"), "gzip")
	unzipped, err := gzip.NewReader(res.Body)
	ensure.NoError(t, err)
	equal(t, text(t, unzipped), "0123456789")

	equal(t, text(t, g.open("GET", "/files?path=f", nil, "Accept-Encoding", "gzip;q=0").Body), "0123456789")
	res = g.open("GET", "/files?path=f", nil, "Accept-Encoding", "gzip", "Range", "bytes=2-4")
	equal(t, res.StatusCode, http.StatusPartialContent)
	equal(t, text(t, res.Body), "234")

	ensure.NoError(t, os.Truncate(g.path("f"), 9<<20))
	equal(t, g.open("GET", "/files?path=f", nil, "Accept-Encoding", "gzip").ContentLength, 9<<20)
}

func TestDownloadReadsFilesThatTheKernelMakesUp(t *testing.T) {
	g := newGuest(t)
	equal(t, text(t, g.open("GET", "/files?path=/proc/version", nil).Body), read(t, "/proc/version"))
}
