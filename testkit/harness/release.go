package harness

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

// FirstRelease is the commit of Warren's first release.
const FirstRelease = "ed8d7ed027c8caf5b76dd0bab75e0af3dc4f4275"

// ReleaseBin returns a directory with the programs of a commit, for Options.Bin. It builds them from
// the repository's history, and keeps them in the user's cache. It skips the test if the commit is absent.
func ReleaseBin(t testing.TB, commit string) string {
	t.Helper()
	cache, err := os.UserCacheDir()
	ensure.NoError(t, err)
	dir := filepath.Join(cache, "warren-test", commit)
	if _, err := os.Stat(dir); err == nil {
		return dir
	}
	// The tests run as root, and the repository is often another user's.
	git := []string{"-c", "safe.directory=" + Root(t), "-C", Root(t)}
	if out, err := exec.Command("git", append(git, "cat-file", "-e", commit+"^{commit}")...).CombinedOutput(); err != nil {
		t.Skipf("needs commit %s in the repository's history: %v: %s", commit, err, out)
	}
	source, archive := t.TempDir(), filepath.Join(t.TempDir(), "source.tar")
	Exec(t, exec.Command("git", append(git, "archive", "--output", archive, commit)...)).OK(t)
	Exec(t, exec.Command("tar", "-xf", archive, "-C", source)).OK(t)

	ensure.NoError(t, os.MkdirAll(filepath.Dir(dir), 0o755))
	built, err := os.MkdirTemp(filepath.Dir(dir), "building")
	ensure.NoError(t, err)
	defer func() { _ = os.RemoveAll(built) }()
	build := exec.Command("go", "build", "-buildvcs=false", "-o", built, "./cmd/warren", "./cmd/warren-hostd", "./cmd/warren-guest")
	build.Dir, build.Env = source, append(os.Environ(), "CGO_ENABLED=0")
	Exec(t, build).OK(t)
	if err := os.Rename(built, dir); !os.IsExist(err) { // another run may have been quicker
		ensure.NoError(t, err)
	}
	return dir
}
