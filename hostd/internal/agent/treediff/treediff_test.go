package treediff

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/testkit/ensure"
)

// trees returns a directory that the first script has made, and a copy that the second has changed.
func trees(t *testing.T, create, change string) (before, after string) {
	dir := t.TempDir()
	script := exec.CommandContext(t.Context(), "bash", "-ec", "mkdir before; cd before\n"+create+"\ncp -a . ../after; cd ../after\n"+change)
	script.Dir = dir
	if out, err := script.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return filepath.Join(dir, "before"), filepath.Join(dir, "after")
}

func lines(reply agentapi.CompareReply) (all []string) {
	for _, c := range reply.Changes {
		all = append(all, fmt.Sprintf("%s %s %s", c.Change, c.Type, c.Path))
	}
	return all
}

func TestEveryKindOfChangeIsListedAndNothingElse(t *testing.T) {
	before, after := trees(t,
		`mkdir gone dir swap; echo 1 | tee gone/f swap/f same touched mode quiet dir/f; ln -s a link; ln -s dir way; mkfifo pipe
		truncate -s 100G sparse sparse2; head -c 1M /dev/zero > zeros`,
		`rm -r gone swap zeros; ln -s / swap; touch -d 2001-01-01 touched; chmod +x mode; ln -sfn b link; truncate -s 1M zeros
		echo 2 > quiet; touch -r ../before/quiet quiet
		printf x | dd of=sparse bs=1 seek=90G conv=notrunc
		mkdir new; touch new/$'\xff\n' 'dir/- *'; mkfifo new/pipe`)
	for path, want := range map[string][]string{
		"/": {
			"added file /dir/- *", "deleted directory /gone", "deleted file /gone/f", "changed symlink /link", "changed file /mode",
			"added directory /new", "added other /new/pipe", "added file /new/\xff\n", "changed file /quiet", "changed file /sparse",
			"changed symlink /swap", "deleted file /swap/f",
		},
		"/gone/f": {"deleted file /gone/f"},
		"/dir":    {"added file /dir/- *"},
		"/same":   nil,
	} {
		reply := ensure.Value(compare(t.Context(), before, after, agentapi.CompareRequest{Path: path}))
		if got := lines(reply); !slices.Equal(got, want) || !reply.Found || reply.Truncated {
			t.Errorf("%s: got %q, found %t\nwant %q", path, got, reply.Found, want)
		}
	}
	for _, path := range []string{"/nosuch", "/way/f", "/same/f"} {
		if reply := ensure.Value(compare(t.Context(), before, after, agentapi.CompareRequest{Path: path})); reply.Found {
			t.Errorf("%s was found", path)
		}
	}
}

func TestPathsMayBeLongerThanLinuxTakesUntilTheListIsFull(t *testing.T) {
	before, after := trees(t, "", "")
	root := ensure.Value(os.OpenRoot(after))
	defer root.Close()
	ensure.NoError(t, root.MkdirAll(strings.Repeat(strings.Repeat("x", 255)+"/", 400), 0o755))
	reply := ensure.Value(compare(t.Context(), before, after, agentapi.CompareRequest{Path: "/"}))
	// 361 is the most for which 256 * (1 + 2 + ... + n) is within 16 MiB.
	if !reply.Truncated || len(reply.Changes) != 361 {
		t.Errorf("got %d changes, truncated %t", len(reply.Changes), reply.Truncated)
	}
}

func TestOnlyBlocksThatCannotDifferSpareTheReading(t *testing.T) {
	before, _ := trees(t, "for i in $(seq 100); do echo x | dd of=f bs=64K seek=$i status=none; done; sync f", "")
	f := ensure.Value(os.Open(filepath.Join(before, "f")))
	defer f.Close()
	last, ok := new(extentMap).read(f, 100<<16)
	if !ok || len(last) != 1 || !last[0].plain() {
		t.Skip("the temporary directory's file system does not tell where files are")
	}
	block := uint32(last[0].physical / blockBytes)
	if !newComparer(nil).inSameBlocks(f, f) || newComparer([][2]uint32{{block, 1}}).inSameBlocks(f, f) {
		t.Error("the file's last block does not decide")
	}
}
