// Package harness runs Warren's real programs, with real VMs, for tests.
//
//	func TestMain(m *testing.M) { os.Exit(harness.Main(m)) }
//
//	func TestEcho(t *testing.T) {
//		sb := harness.Shared(t).Create(t, client.CreateSandboxRequest{})
//		if got := sb.Sh(t, "echo hi"); got != "hi" { ... }
//	}
//
// The tests need root and the assets of `warren setup`. They run in the closed world of package
// testnet. These variables change them:
//
//	WARREN_TEST_BIN   the directory of the built programs; by default they are built on first use
//	WARREN_TEST_VMM   qemu (the default) or firecracker
//	WARREN_TEST_FULL  1 selects the full sizes
//	WARREN_TEST_LAB   1 says that the machine is emulated: small sizes and long deadlines
//	WARREN_TEST_LOG   1 logs all that the daemons printed, not just its end after a failure
package harness

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

// Main runs a package's tests in namespaces of their own, and returns the exit code.
func Main(m *testing.M) int {
	return testnet.Run(func() int {
		code := m.Run()
		if err := stopShared(); err != nil {
			fmt.Fprintln(os.Stderr, "FAIL: the shared instance:", err)
			return 1
		}
		return code
	})
}

// smallImageMemory gives sandboxes of images little memory, since large guests boot slowly on the emulator.
const smallImageMemory = "WARREN_IMAGE_MEMORY_MB=512"

// VMM returns the driver under test.
func VMM() string { return cmp.Or(os.Getenv("WARREN_TEST_VMM"), "qemu") }

// Lab says whether the tests run under nested emulation.
func Lab() bool { return testsize.Lab() }

// Scale stretches a deadline to suit the machine.
func Scale(d time.Duration) time.Duration {
	if Lab() {
		return 15 * d
	}
	return d
}

// waitLimit bounds any one step. It is generous, since only a failing test waits it out.
func waitLimit() time.Duration { return Scale(2 * time.Minute) }

// Context returns a context for one step of a test. Unlike t.Context, it works in a cleanup too.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit())
	t.Cleanup(cancel)
	return ctx
}

// Eventually waits until check returns nil. If it never does, the test fails with its last error.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	eventuallyWithin(t, waitLimit(), check)
}

func eventuallyWithin(t testing.TB, limit time.Duration, check func() error) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, Scale(200*time.Millisecond)) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %s: %v", limit, err)
		}
		time.Sleep(pause)
	}
}

// Root returns the root of the repository.
func Root(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	t.Fatal("the working directory is not in the repository")
	return ""
}

var builds sync.Map // from a program's name to a func() error that builds it once

// Bin returns the path of a program, such as "warren". Without WARREN_TEST_BIN it builds the
// program, with crash points.
func Bin(t testing.TB, name string) string {
	t.Helper()
	testnet.Require(t)
	if dir := os.Getenv("WARREN_TEST_BIN"); dir != "" {
		if !filepath.IsAbs(dir) {
			dir = filepath.Join(Root(t), dir)
		}
		return filepath.Join(dir, name)
	}
	root, path := Root(t), filepath.Join(testnet.Dir(), "bin", name)
	once, _ := builds.LoadOrStore(name, sync.OnceValue(func() error {
		cmd := exec.Command("go", "build", "-buildvcs=false", "-tags", "crashpoints", "-o", path, "./cmd/"+name)
		cmd.Dir, cmd.Env = root, append(os.Environ(), "CGO_ENABLED=0")
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("build %s: %w\n%s", name, err, out)
		}
		return nil
	}))
	ensure.NoError(t, once.(func() error)())
	return path
}
