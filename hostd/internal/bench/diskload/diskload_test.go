package diskload

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestTheLoadWritesWhatItCounts(t *testing.T) {
	for _, threads := range []bool{true, false} {
		target := Target{Path: filepath.Join(t.TempDir(), "file"), Offset: 1 << 20, AreaBytes: 4 << 20, Threads: threads}
		ensure.NoError(t, os.WriteFile(target.Path, make([]byte, target.Offset+Areas*target.AreaBytes), 0o600))
		want := func(when string, blocks ...int) {
			t.Helper()
			content, got := ensure.Value(os.ReadFile(target.Path))[target.Offset:], make([]int, Areas)
			for at := 0; at < len(content); at += randomBytes {
				if bytes.Count(content[at:at+randomBytes], []byte{0}) < randomBytes/16 {
					got[int64(at)/target.AreaBytes]++
				}
			}
			if !slices.Equal(got, blocks) {
				t.Errorf("%s, the areas have %v random blocks, and should have %v", when, got, blocks)
			}
		}
		if err := target.WriteLayer(0, 2); errors.Is(err, unix.EINVAL) {
			t.Skipf("the temporary directory has no direct I/O: %v", err)
		}
		want("after one layer of two", 512, 0, 0, 0)
		ensure.NoError(t, target.WriteLayer(1, 2))
		want("after both", 1024, 0, 0, 0)
		times, err := target.Measure()
		if !threads && (errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS)) {
			t.Skipf("io_uring is turned off: %v", err)
		} else if err != nil || len(times) != 8 {
			t.Fatalf("got the cases %v: %v", times, err)
		}
		want("after the load", 1024, 1024, 1024, 512)
	}
}
