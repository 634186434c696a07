package assets

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestABadReleaseIsRefusedBeforeAnythingIsMade(t *testing.T) {
	digest := strings.Repeat("ab", 32)
	for _, c := range [][3]string{
		{"v1.15.9", digest, "needs v1.16.0 or later"},
		{"0.99.0", digest, "needs v1.16.0 or later"},
		{"latest", digest, "a release such as"},
		{"v1.17", digest, "a release such as"},
		{"v1.17.0/../..", digest, "a release such as"},
		{"v1.17.0", "", "needs --firecracker-sha256"},
		{"v1.17.0", digest[1:], "64 hexadecimal digits"},
		{"v1.17.0", "g" + digest[1:], "64 hexadecimal digits"},
		{"", digest, "needs --firecracker-version"},
		{pinnedRelease.version, digest, pinnedRelease.sha256},
	} {
		dir := t.TempDir()
		ensure.Error(t, Setup(t.Context(), Options{Dir: filepath.Join(dir, "assets"), FirecrackerVersion: c[0], FirecrackerSHA256: c[1]}), nil, c[2])
		wantEntries(t, dir)
	}
	got, err := parseRelease("2.0.1", strings.ToUpper(digest))
	if err != nil || got.sha256 != digest || !strings.HasSuffix(got.url, "/v2.0.1/firecracker-v2.0.1-x86_64.tgz") {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestAnotherReleaseIsUsedUntilThePinnedOneIsNamed(t *testing.T) {
	installOnPath(t)
	dir := smallAssets(t)
	wantRelease := func(version string) {
		t.Helper()
		got, _, err := FindFirecracker(dir)
		if want := filepath.Join(assetdir.FirecrackerRelease(dir, version), "firecracker"); err != nil || got != want {
			t.Errorf("found %q, %v, want %q", got, err, want)
		}
	}
	pinned, newer := releaseOf(t, "firecracker", "jailer"), archiveOf(t, "v1.17.0", "firecracker", "jailer")
	ensure.NoError(t, ensureFirecracker(t.Context(), dir, serve(t, pinned, send(pinned, len(pinned))), progress{}))
	other, missing := serve(t, newer, send(newer, len(newer))), serve(t, newer, http.NotFound)
	other.version, missing.version = "v1.17.0", "v1.17.0"

	// Programs of some other version do not excuse a failed download.
	ensure.Error(t, ensureFirecracker(t.Context(), dir, missing, progress{}), nil, "404")
	wantRelease(pinnedRelease.version)
	ensure.NoError(t, ensureFirecracker(t.Context(), dir, other, progress{}))
	wantRelease(other.version)
	ensure.NoError(t, Setup(t.Context(), Options{Dir: dir, Firecracker: true}))
	wantRelease(other.version)
	wantEntries(t, filepath.Join(dir, "firecracker"), pinnedRelease.version, other.version)

	ensure.NoError(t, Setup(t.Context(), Options{Dir: dir, FirecrackerVersion: pinnedRelease.version}))
	wantRelease(pinnedRelease.version)
	ensure.Error(t, Setup(t.Context(), Options{Dir: dir, FirecrackerVersion: other.version, FirecrackerSHA256: strings.Repeat("0", 64)}), nil, other.sha256)
	ensure.NoError(t, Setup(t.Context(), Options{Dir: dir, FirecrackerVersion: other.version, FirecrackerSHA256: other.sha256}))
	wantRelease(other.version)

	ensure.NoError(t, os.RemoveAll(assetdir.FirecrackerRelease(dir, other.version)))
	_, _, err := FindFirecracker(dir)
	ensure.Error(t, err, nil, "v1.17.0, which is missing")
}
