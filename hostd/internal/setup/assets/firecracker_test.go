package assets

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

// releaseOf returns an archive laid out as Firecracker's, whose programs print their names.
func releaseOf(t *testing.T, programs ...string) []byte {
	return archiveOf(t, pinnedRelease.version, programs...)
}

func archiveOf(t *testing.T, version string, programs ...string) []byte {
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	members := tar.NewWriter(zipped)
	for _, program := range programs {
		script := "#!/bin/sh\nprintf " + program
		name := "release-" + version + "-x86_64/" + program + "-" + version + "-x86_64"
		ensure.NoError(t, members.WriteHeader(&tar.Header{Name: name, Size: int64(len(script))}))
		_, err := members.Write([]byte(script))
		ensure.NoError(t, err)
	}
	ensure.NoError(t, members.Close())
	ensure.NoError(t, zipped.Close())
	return archive.Bytes()
}

func serve(t *testing.T, pinned []byte, handler http.HandlerFunc) release {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return release{version: pinnedRelease.version, url: server.URL, sha256: fmt.Sprintf("%x", sha256.Sum256(pinned))}
}

func send(data []byte, announced int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(announced))
		_, _ = w.Write(data)
	}
}

func installOnPath(t *testing.T) string {
	bin := t.TempDir()
	t.Setenv("PATH", bin)
	writeFile(t, filepath.Join(bin, "jailer"), "")
	ensure.NoError(t, os.Symlink("firecracker-1.16", filepath.Join(bin, "firecracker")))
	return writeFile(t, filepath.Join(bin, "firecracker-1.16"), "")
}

func TestFirecrackerIsDownloadedOnceAndWinsOverPath(t *testing.T) {
	installOnPath(t)
	dir, archive := t.TempDir(), releaseOf(t, "seccompiler-bin", "jailer", "firecracker")
	ensure.NoError(t, ensureFirecracker(t.Context(), dir, serve(t, archive, send(archive, len(archive))), progress{}))
	again := serve(t, archive, func(http.ResponseWriter, *http.Request) { t.Error("downloaded twice") })
	ensure.NoError(t, ensureFirecracker(t.Context(), dir, again, progress{}))

	firecracker, jailer, err := FindFirecracker(dir)
	ensure.NoError(t, err)
	for path, want := range map[string]string{firecracker: "firecracker", jailer: "jailer"} {
		if got, err := exec.Command(path).Output(); err != nil || string(got) != want {
			t.Errorf("%s printed %q, %v", path, got, err)
		}
	}
	wantEntries(t, dir, "firecracker")
	wantEntries(t, filepath.Join(dir, "firecracker", "v1.16.1"), "firecracker", "jailer")
}

func TestFailedDownloadLeavesNothing(t *testing.T) {
	t.Setenv("PATH", "")
	good, other, huge := releaseOf(t, "firecracker", "jailer"), releaseOf(t, "firecracker"), make([]byte, maxReleaseBytes+1)
	for want, r := range map[string]release{
		"SHA-256":        serve(t, good, send(other, len(other))),
		"unexpected EOF": serve(t, good, send(good[:len(good)/2], len(good))),
		"404":            serve(t, good, http.NotFound),
		"larger than":    serve(t, good, send(huge, len(huge))),
		"lacks":          serve(t, other, send(other, len(other))),
	} {
		dir := t.TempDir()
		ensure.Error(t, ensureFirecracker(t.Context(), dir, r, progress{}), nil, want)
		wantEntries(t, dir)
		_, _, err := FindFirecracker(dir)
		ensure.Error(t, err, nil, "warren setup")
	}
}

func TestFirecrackerOnPathExcusesAnOutageButNotAWrongDigest(t *testing.T) {
	installed, dir := installOnPath(t), t.TempDir()
	ensure.NoError(t, ensureFirecracker(t.Context(), dir, serve(t, nil, http.NotFound), progress{}))
	if got, _, err := FindFirecracker(dir); err != nil || got != installed {
		t.Errorf("found %q, %v, want %q", got, err, installed)
	}
	ensure.Error(t, ensureFirecracker(t.Context(), dir, serve(t, nil, send([]byte("x"), 1)), progress{}), nil, "SHA-256")
}
