package e2e

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

// hog fills memory with blocks that differ, holds them until it is told to go on, and then sums
// them. A busy one works while it waits.
const hog = `mkfifo /tmp/go; cat > /tmp/hog.py <<END
import os, select, zlib
blocks = [b"%%04d%%04d" %% (%d, i) * (1 << 17) for i in range(%d)]
go = os.open("/tmp/go", os.O_RDWR)
open("/tmp/full", "w").close()
while not select.select([go], [], [], %g if %s else None)[0]:
    for block in blocks[:%d]:
        zlib.crc32(block)
crc = 0
for block in blocks:
    crc = zlib.crc32(block, crc)
print(crc)
END
python3 -S /tmp/hog.py > /tmp/sum 2>&1 < /dev/null &`

// insist runs a script until it succeeds. A host that is short of memory may refuse it or cut it off.
func insist(t *testing.T, sb *harness.Sandbox, script string) string {
	t.Helper()
	for deadline := time.Now().Add(harness.Scale(10 * time.Minute)); ; time.Sleep(testsize.Pick(5*time.Second, time.Second)) {
		var out strings.Builder
		exit, err := sb.Agent.Run(harness.Context(t), harness.Script("", script), &out, &out)
		if err == nil && exit.Code == 0 {
			return strings.TrimSpace(out.String())
		}
		if time.Now().After(deadline) || strings.Contains(fmt.Sprint(err), "not found") {
			t.Fatalf("%s in %s: %s %v\n%s", script, sb.ID, exit.Status, err, &out)
		}
	}
}

func TestGuestsThatWantTwiceTheHostsMemoryAllFinish(t *testing.T) {
	testsize.OnlyFullOrLab(t, "it boots an instance of its own, and fills 1.5 GiB")
	limitMiB, guests, overcommit := testsize.Pick(256, 768), testsize.Pick(4, 5), testsize.Pick("8.5", "3.5")
	wantMiB := 2*limitMiB/guests + 1 // and less than a guest lets its commands have
	d := harness.Start(t, harness.Options{Args: []string{"--memory-limit", fmt.Sprint(limitMiB, "MiB"), "--overcommit", overcommit}})
	// Beyond this the kernel kills, as it would on a machine of that size.
	limited := false
	for _, dir := range testnet.Cgroups(d.CgroupParent) {
		for file, value := range map[string]int{"memory.limit_in_bytes": limitMiB << 20, "memory.max": limitMiB << 20, "memory.swap.max": 0} {
			if _, err := os.Stat(filepath.Join(dir, file)); err == nil && strings.HasSuffix(dir, d.CgroupParent) {
				must(t, os.WriteFile(filepath.Join(dir, file), fmt.Append(nil, value), 0))
				limited = true
			}
		}
	}
	if !limited {
		t.Fatal("the sandboxes have no memory cgroup")
	}

	var all []*harness.Sandbox
	for range guests {
		all = append(all, d.Create(t, client.CreateSandboxRequest{}))
	}
	if status, body := callAPI(t, d, http.MethodPost, "/sandboxes", `{"templateID": "base"}`); status != http.StatusTooManyRequests || !strings.Contains(body, "--overcommit") {
		t.Fatalf("a create beyond the overcommit limit gave %d %s", status, body)
	}
	if status, body := callAPI(t, d, http.MethodPost, "/warren/v1/sandboxes/"+all[0].ID+"/diff", `{"path": "/tmp"}`); status != http.StatusTooManyRequests || !strings.Contains(body, "--overcommit") {
		t.Fatalf("a diff beyond the overcommit limit gave %d %s", status, body)
	}
	rest := testsize.Pick(1, 0.1) // seconds; the lab's one processor has little to spare
	for i, sb := range all {
		sb.Sh(t, fmt.Sprintf(hog, i, wantMiB, rest, []string{"True", "False"}[i%2], testsize.Pick(1, 8)))
	}
	for _, sb := range all {
		insist(t, sb, "test -e /tmp/full")
	}
	for i, sb := range all {
		var want uint32
		for block := range wantMiB {
			want = crc32.Update(want, crc32.IEEETable, bytes.Repeat(fmt.Appendf(nil, "%04d%04d", i, block), 1<<17))
		}
		wantEqual(t, "the sum", insist(t, sb, "echo 1<> /tmp/go; test -s /tmp/sum && cat /tmp/sum"), fmt.Sprint(want))
	}

	actions := map[string]int{}
	for _, m := range regexp.MustCompile(`msg="(\w+) a [a-z ]*sandbox for lack of memory"(?: sandbox=\w+ state=(\w+))?`).FindAllStringSubmatch(d.Log(), -1) {
		actions[strings.TrimSpace(m[1]+" "+m[2])]++
	}
	if t.Log(actions); actions["froze"] == 0 || actions["paused idle"]+actions["paused busy"] == 0 || strings.Contains(d.Log(), "sandbox ended") {
		t.Error("the log does not show sandboxes frozen and paused, and none ended")
	}
}
