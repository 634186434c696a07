package volume

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testsize"
)

type modelFile struct {
	node  uint64
	bytes string
}

// version is the files after the change with a stamp.
type version struct {
	stamp uint64
	files map[string]modelFile
}

// trial is one guest's random changes to a volume, whose hosts and store fail.
type trial struct {
	t    *testing.T
	rand *rand.Rand
	home *host
	// former are homes that were taken over and run on.
	former []*host
	lastID uint64
	// history begins with the version that a Sync acknowledged last.
	history []version
	numbers map[uint64]bool
	// mayLose says that a home was lost since the last change or Sync.
	mayLose bool
}

func (tr *trial) now() version { return tr.history[len(tr.history)-1] }

// send repeats a request as a guest does. It reports false if the model was set back instead.
func (tr *trial) send(req fileop.Request) (reply fileop.Reply, done bool) {
	tr.lastID++
	req = tracked(req, tr.now().stamp)
	req.ID = tr.lastID
	reply, err := tr.home.Call(context.Background(), volumeID, "s", req)
	if err == nil && reply.Errno == 0 && tr.rand.IntN(8) == 0 {
		tr.fail() // and the reply is lost
		err = errOutage
	}
	for errors.Is(err, rpc.Unavailable) {
		reply, err = tr.home.Call(context.Background(), volumeID, "s", req)
	}
	ensure.NoError(tr.t, err)
	if syscall.Errno(reply.Errno) == fileop.Lost {
		if kept := uint64(reply.N); !tr.mayLose || kept < tr.history[0].stamp {
			tr.t.Fatalf("changes after %x were lost, and %x was synced", kept, tr.history[0].stamp)
		}
		tr.history = slices.DeleteFunc(tr.history, func(v version) bool { return v.stamp > uint64(reply.N) })
		tr.compare()
		return reply, false
	} else if reply.Errno != 0 {
		tr.t.Fatalf("%+v: %v", req.Args, syscall.Errno(reply.Errno))
	}
	tr.mayLose = false
	return reply, true
}

func (tr *trial) change() {
	files, name := maps.Clone(tr.now().files), fmt.Sprint(tr.rand.IntN(4))
	f, exists := files[name]
	// Places lie around the end of the first block.
	place := func() int { return max(tr.rand.IntN(2)*blockBytes+tr.rand.IntN(600)-300, 0) }
	data := strings.Repeat(string(rune('a'+tr.rand.IntN(26))), 1+tr.rand.IntN([]int{400, 200 << 10}[tr.rand.IntN(2)]))
	pad := func(size int) string { return f.bytes + strings.Repeat("\x00", max(size-len(f.bytes), 0)) }
	var req fileop.Request
	switch kind := tr.rand.IntN(10); {
	case !exists:
		req = making(fileop.Root, name, syscall.S_IFREG, "")
	case kind < 3:
		req, f.bytes = appending(f.node, data), f.bytes+data
	case kind < 7:
		at := place()
		padded := pad(at + len(data))
		req, f.bytes = writing(f.node, int64(at), data), padded[:at]+data+padded[at+len(data):]
	case kind < 8:
		size := place()
		req, f.bytes = truncating(f.node, int64(size)), pad(size)[:size]
	case kind < 9:
		req = removing(name)
	default:
		req = fileop.Request{Args: fileop.Args{Op: fileop.Rename, Node: fileop.Root, Other: fileop.Root}, Name: name, NewName: fmt.Sprint(tr.rand.IntN(4))}
	}
	reply, done := tr.send(req)
	if !done {
		return
	}
	if !exists {
		if f.node = reply.Attr.Node; tr.numbers[f.node] {
			tr.t.Fatalf("the number %d was used again", f.node)
		}
		tr.numbers[f.node] = true
	}
	if delete(files, name); req.Op == fileop.Rename {
		files[req.NewName] = f
	} else if req.Op != fileop.Remove {
		files[name] = f
	}
	tr.history = append(tr.history, version{stampOf(reply), files})
}

func (tr *trial) sync() {
	if _, done := tr.send(syncing); done {
		tr.history = []version{tr.now()}
	}
}

func (tr *trial) compare() {
	tr.t.Helper()
	if paths := tr.home.paths("/", ""); len(paths) != len(tr.now().files) {
		tr.t.Fatalf("the volume has %q, and the model %d files", paths, len(tr.now().files))
	}
	for name, f := range tr.now().files {
		tr.home.wantFile(name, f.bytes)
	}
	tr.home.audit()
}

// interrupt does the home's background work with a store that fails for good after a few requests.
func (tr *trial) interrupt() {
	var mu sync.Mutex
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	open, left := tr.home.opened(), tr.rand.IntN(12)
	tr.home.store.before = func(string, string) error {
		mu.Lock()
		defer mu.Unlock()
		if left--; left < 0 {
			cancel()
			return errOutage
		}
		return nil
	}
	defer func() { tr.home.store.before = nil }()
	if open.sync(ctx) == nil && tr.rand.IntN(2) == 0 && open.checkpoint(ctx) == nil {
		_, _, _ = open.sweep(ctx, 0)
	}
}

func (tr *trial) fail() {
	if tr.rand.IntN(2) == 0 {
		tr.interrupt()
	}
	switch tr.rand.IntN(3) {
	case 0:
		tr.home.kill()
	case 1:
		tr.home, tr.mayLose = tr.home.reboot(), true
	default:
		tr.former = append(tr.former, tr.home)
		tr.home, tr.mayLose = tr.home.successor(), true
	}
}

// disturb has a former home do all that it can.
func (tr *trial) disturb() {
	if len(tr.former) == 0 {
		return
	}
	old := tr.former[len(tr.former)-1]
	tr.former = tr.former[:len(tr.former)-1]
	if open := old.openVolumes()[volumeID]; open != nil {
		ctx := context.Background()
		if open.waiting() && open.sync(ctx) == nil || open.checkpoint(ctx) == nil {
			tr.t.Fatal("a former home has stored a change")
		}
		_, _, _ = open.sweep(ctx, 0)
	}
}

func TestCrashesAndTakeoversLoseNothingSilently(t *testing.T) {
	for seed := range uint64(testsize.Pick(4, 40)) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			tr := &trial{t: t, rand: rand.New(rand.NewPCG(seed, 0)), home: newHost(t).successor(), numbers: map[uint64]bool{}}
			tr.history = []version{{files: map[string]modelFile{}}}
			for range 150 {
				switch n := tr.rand.IntN(20); {
				case n < 13:
					tr.change()
				case n < 15:
					tr.sync()
				case n < 17:
					tr.fail()
				case n < 18:
					tr.disturb()
				case n < 19:
					tr.home.opened()
					tr.home.sweepAfter(0)
				case !tr.mayLose:
					tr.compare()
				}
			}
			tr.sync()
			tr.sync()
			tr.home = tr.home.successor()
			tr.compare()
		})
	}
}
