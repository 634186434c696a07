package agent_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
	it "github.com/warren-vm/warren/testkit/imagetest"
)

func (g *guest) extract(dir string, opts envd.ExtractOptions, entries ...it.Entry) error {
	return g.Extract(g.t.Context(), dir, bytes.NewReader(it.Tar(entries...)), opts)
}

// archive describes each entry of a path's archive on a line.
func (g *guest) archive(path string) string {
	g.t.Helper()
	archive, err := g.ReadArchive(g.t.Context(), path)
	ensure.NoError(g.t, err)
	defer archive.Close()
	var lines []string
	for entries := tar.NewReader(archive); ; {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(lines, "\n")
		}
		ensure.NoError(g.t, err)
		lines = append(lines, strings.TrimSpace(fmt.Sprintf("%s %c %o %d:%d %d %s%s", h.Name, h.Typeflag, h.Mode, h.Uid, h.Gid, h.ModTime.Unix(), h.Linkname, text(g.t, entries))))
	}
}

func TestAnArchiveKeepsOwnersModesTimesAndLinks(t *testing.T) {
	g := newGuest(t)
	dir, tool := it.Dir("app"), it.File("app/tool", 0o4750, "#!")
	dir.Mode, dir.Uid, tool.Uid, tool.Gid = 0o700, 7, 12, 34
	ensure.NoError(t, os.Mkdir(g.path("app"), 0o755))
	ensure.NoError(t, g.extract(g.home, envd.ExtractOptions{}, dir, tool, it.Link("app/twin", "app/tool"), it.Symlink("app/zoo", "../gone"), it.Symlink("link", "app")))

	tree := func(name string) string {
		return strings.ReplaceAll(`@/ 5 700 7:0 1000000000
@/tool 0 4750 12:34 1000000000 #!
@/twin 1 4750 12:34 1000000000 @/tool
@/zoo 2 777 0:0 1000000000 ../gone`, "@", name)
	}
	equal(t, g.archive(g.path("app")), tree("app"))
	equal(t, g.archive(g.path("app")+"/."), tree("."))
	equal(t, g.archive(g.path("link")+"/"), tree("link"))
	equal(t, g.archive(g.path("link")), "link 2 777 0:0 1000000000 app")
	equal(t, g.archive(g.path("link/twin")), "twin 0 4750 12:34 1000000000 #!")

	equal(t, ensure.Value(g.Lstat(t.Context(), g.path("link"))).LinkTarget, g.path("app"))
	equal(t, ensure.Value(g.Lstat(t.Context(), g.path("link/zoo"))).LinkTarget, g.path("gone"))
	for _, missing := range []string{g.path("gone"), g.path("app/tool") + "/"} {
		_, err := g.Lstat(t.Context(), missing)
		wantCode(t, err, envd.NotFound)
		_, err = g.ReadArchive(t.Context(), missing)
		wantCode(t, err, envd.NotFound)
	}

	ensure.NoError(t, g.extract(g.path("link"), envd.ExtractOptions{Owner: "5:6"}, it.Dir("."), it.File("tool", 0o600, "new")))
	contains(t, g.archive(g.path("app")), "app/ 5 700 7:0")
	contains(t, g.archive(g.path("app")), "app/tool 0 600 5:6 1000000000 new\napp/twin 0 4750 12:34 1000000000 #!")
}

func TestExtractRefusesWhatDockerRefuses(t *testing.T) {
	g := newGuest(t)
	keep, file := envd.ExtractOptions{KeepKinds: true}, it.File("file", 0o644, strings.Repeat("x", 2000))
	ensure.NoError(t, g.extract(g.home, keep, file, it.File("/dir/inner", 0o644, "kept")))

	wantCode(t, g.extract(g.path("gone"), keep, file), envd.NotFound)
	wantCode(t, g.extract(g.path("file"), keep, file), envd.InvalidArgument)
	wantCode(t, g.extract(g.home, envd.ExtractOptions{Owner: "nosuch"}, file), envd.Unauthenticated)
	for _, entry := range []it.Entry{it.Dir("file"), it.File("dir", 0o644, ""), it.File("../out", 0o644, ""), it.Link("l", "../out"), it.File(".", 0o644, "")} {
		wantCode(t, g.extract(g.home, keep, entry), envd.InvalidArgument)
	}
	for _, broken := range [][]byte{it.Tar(file)[:1500], bytes.Repeat([]byte("no tar"), 1<<20)} {
		wantCode(t, g.Extract(t.Context(), g.path("dir"), bytes.NewReader(broken), keep), envd.InvalidArgument)
	}
	equal(t, read(t, g.path("dir/inner")), "kept")

	ensure.NoError(t, g.extract(g.home, envd.ExtractOptions{}, it.Dir("file"), it.File("dir", 0o644, "now a file")))
	equal(t, read(t, g.path("dir")), "now a file")
	equal(t, ensure.Value(os.Stat(g.path("file"))).IsDir(), true)
}

func TestATunnelPassesOnTheEndOfEachDirection(t *testing.T) {
	g := newGuest(t)
	listener := ensure.Value(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	tunnel := ensure.Value(g.Dial(t.Context(), uint16(listener.Addr().(*net.TCPAddr).Port)))
	defer tunnel.Close()
	server := ensure.Value(listener.Accept())
	ensure.Value(io.WriteString(tunnel, "question"))
	ensure.NoError(t, tunnel.CloseWrite())
	equal(t, text(t, server), "question")
	ensure.Value(io.WriteString(server, "answer"))
	ensure.NoError(t, server.Close())
	equal(t, text(t, tunnel), "answer")

	_, err := g.Dial(t.Context(), 1)
	wantCode(t, err, envd.Unavailable)
}
