package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestSandboxesShareTheStartCommandAndNothingTheyWrite(t *testing.T) {
	d := harness.Shared(t)
	var siblings []*harness.Sandbox
	for range testsize.Pick(2, 8) {
		siblings = append(siblings, createServed(t, d))
	}
	server := serverIdentity(t, siblings[0])
	pid := strings.Fields(server)[0]
	for _, sb := range siblings {
		wantEqual(t, "the server's PID and start time", serverIdentity(t, sb), server)
		got := sb.Sh(t, fmt.Sprintf(`grep -ac serve.py /proc/%s/cmdline; cat ~/step; echo $FROM_TEMPLATE $E2B_SANDBOX_ID
			echo $E2B_SANDBOX_ID | tee -a ~/disk /dev/shm/memory >/dev/null; sync`, pid))
		wantEqual(t, "what the template left", got, "1\nbuilt\nyes "+sb.ID)
	}
	for _, sb := range siblings {
		wantEqual(t, "the files written", sb.Sh(t, "cat ~/disk /dev/shm/memory"), sb.ID+"\n"+sb.ID)
	}
	wantEqual(t, "files in a later sandbox", createServed(t, d).Sh(t, "cat ~/disk /dev/shm/memory 2>/dev/null; true"), "")
}

func TestFirstCommandSeesTheHostsTime(t *testing.T) {
	wantHostTime(t, createServed(t, harness.Shared(t)))
}

func wantHostTime(t *testing.T, sb *harness.Sandbox) {
	t.Helper()
	before := time.Now()
	nanos, err := strconv.ParseInt(sb.Sh(t, "date +%s%N"), 10, 64)
	must(t, err)
	slack := harness.Scale(500 * time.Millisecond)
	if guest, after := time.Unix(0, nanos), time.Now(); guest.Before(before.Add(-slack)) || guest.After(after.Add(slack)) {
		t.Errorf("the guest's time is %s, and the host's went from %s to %s", guest, before, after)
	}
}

// randomDraws says which sandbox drew each random value.
type randomDraws map[string]string

// add fails if the sandbox draws a value that another has drawn.
//
// Comparing the first bytes alone would pass without a reseed. Each read takes one step along a
// chain of keys, and so does each new process and connection, so siblings that share a chain are
// seldom at the same step. But a long run of reads by one then overlaps a run by another.
//
// The kernel also reseeds on a timer, and only then mixes in interrupts and the CPU's generator.
// So this must be the sandbox's first command.
func (draws randomDraws) add(t *testing.T, sb *harness.Sandbox) {
	t.Helper()
	const readSize, reads = 16, 1000
	out := sb.Run(t, envd.Command{Cmd: "/bin/dd", Args: []string{"if=/dev/urandom", fmt.Sprint("bs=", readSize), fmt.Sprint("count=", reads)}})
	if len(out.Stdout) != readSize*reads {
		t.Fatalf("read %d random bytes: %s", len(out.Stdout), out.Stderr)
	}
	for value := range slices.Chunk([]byte(out.Stdout), readSize) {
		if other, ok := draws[string(value)]; ok {
			t.Fatalf("%s and %s both drew %x", other, sb.ID, value)
		}
		draws[string(value)] = sb.ID
	}
}

// A capture that was taken just before the kernel's own reseed hides the lack of ours. A young
// kernel reseeds each time its uptime has grown by half, so a second capture is taken when it has
// grown by a quarter: then one of the two has seconds to spare.
func TestSiblingsShareNoRandomBytes(t *testing.T) {
	d := harness.Shared(t)
	draws := randomDraws{}
	t.Run("of a template", func(t *testing.T) {
		for range testsize.Pick(3, 16) {
			draws.add(t, createServed(t, d))
		}
	})
	t.Run("of a snapshot", func(t *testing.T) {
		source := createServed(t, d)
		draws.add(t, source)
		source.Sh(t, `read uptime _ < /proc/uptime; sleep $((${uptime%.*} / 4))`)
		snapshot, err := d.Client.CreateSnapshot(harness.Context(t), source.ID, client.CreateSnapshotRequest{})
		must(t, err)
		defer func() { must(t, d.Client.DeleteSnapshot(harness.Context(t), snapshot.ID)) }()
		for range testsize.Pick(3, 16) {
			draws.add(t, d.Create(t, client.CreateSandboxRequest{Template: snapshot.ID}))
		}
	})
}
