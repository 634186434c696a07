package volume

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

var (
	volumeRef = hostrpc.VolumeRef{Volume: volumeID}
	syncing   = fileop.Request{Args: fileop.Args{Op: fileop.Sync, Node: fileop.Root}}
)

func tracked(req fileop.Request, after uint64) fileop.Request {
	req.Flags, req.After = req.Flags|fileop.Tracked, after
	return req
}

func writing(node uint64, offset int64, data string) fileop.Request {
	return fileop.Request{Args: fileop.Args{Op: fileop.Write, Node: node, Offset: offset}, Data: []byte(data)}
}

func stampOf(reply fileop.Reply) uint64 {
	progress, _, _ := fileop.CutFixed[fileop.Progress](reply.Data)
	return progress.Stamp
}

func (h *host) wantFile(path, want string) {
	h.t.Helper()
	if got := h.content("", "GET file", path, "", ""); got != want {
		h.t.Errorf("%s holds %d bytes, %.40q, want %d, %.40q", path, len(got), got, len(want), want)
	}
}

func (h *host) sweepAfter(grace time.Duration) hostrpc.SweepResult {
	return ensure.Value(hostrpc.SweepVolumes.Call(context.Background(), h.rpc, hostrpc.SweepVolumesRequest{Grace: grace}))
}

func TestEachCallOfTheContentAPISurvivesItsHome(t *testing.T) {
	h := newHost(t)
	h.content("", "POST dir", "/d", "", "")
	h = h.successor()
	h.content("", "PUT file", "/d/f", "", "bytes")
	h = h.successor()
	h.wantFile("/d/f", "bytes")
	h.content("", "PATCH path", "/d/f", "", `{"uid": 7}`)
	h = h.successor()
	if e := decode[entry](h.content("", "GET path", "/d/f", "", "")); e.UID != 7 {
		t.Errorf("got %+v", e)
	}
	h.content("", "DELETE path", "/d", "", "")
	h = h.successor()
	h.content(rpc.NotFound, "GET path", "/d", "", "")

	h.store.before = func(action, _ string) error { return map[string]error{"put": errOutage}[action] }
	h.content(rpc.Unavailable, "PUT file", "/g", "", "bytes")
}

func TestChangesAreStoredUnaskedAlsoByTheNextHostd(t *testing.T) {
	h := newHost(t)
	file := h.create("f")
	h.want(0, tracked(appending(file, "late"), 0))
	h.kill()
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { h.Run(ctx) })
	defer running.Wait()
	defer cancel()
	ensure.Eventually(t, "the change is stored", func() bool { open := h.openVolumes()[volumeID]; return open != nil && !open.waiting() })
	h.successor().wantBytes(file, "late")
}

func TestWritersWaitForAStoreThatIsBehind(t *testing.T) {
	h := newHost(t)
	file := h.create("f")
	h.store.before = func(action, _ string) error { return map[string]error{"put": errOutage}[action] }
	h.want(0, tracked(appending(file, "a"), 0))
	h.opened().waitingSince = time.Now().Add(-maxWaitingTime)
	req := tracked(appending(file, "b"), 0)
	req.ID = 99
	ensure.Error(t, ensure.ErrorOf(h.Call(t.Context(), volumeID, "s", req)), rpc.Unavailable, "the store is down")
	h.store.before = nil
	h.want(0, req)
	h.wantBytes(file, "ab")
}

func TestAFormerHomeAcknowledgesNothing(t *testing.T) {
	// Its clock is so slow that its lease never ends, and it is overtaken between two requests to the store.
	old := openHostWith(t, Config{Dir: t.TempDir(), Host: "a", Store: &storeView{memoryStore: &memoryStore{}}, Lease: time.Hour})
	ensure.NoError(t, old.put(true, volumeBytes))
	file := old.create("f")
	stamp := stampOf(old.want(0, tracked(appending(file, "lost"), 0)))
	var next *host
	old.store.before = func(action, _ string) error {
		if action == "put" && next == nil {
			next = old.successor()
		}
		return nil
	}
	ensure.Error(t, ensure.ErrorOf(old.Call(t.Context(), volumeID, "s", tracked(syncing, stamp))), volumelog.ErrFenced, "")
	ensure.Error(t, ensure.ErrorOf(old.Call(t.Context(), volumeID, "s", reading(file))), ErrElsewhere, "")
	next.want(fileop.Lost, tracked(syncing, stamp))
	next.successor().wantBytes(file, "")

	// Nor does a call of a deposed leader give it the volume back.
	ensure.Error(t, ensure.ErrorOf(hostrpc.PutVolume.Call(t.Context(), old.rpc, hostrpc.PutVolumeRequest{VolumeRef: volumeRef, Epoch: 1})), rpc.Unavailable, "another host")
	if left := ensure.Value(os.ReadDir(old.localDir)); len(left) > 0 {
		t.Errorf("the former home keeps %v", left)
	}
}

func TestAHomeThatReleasesAVolumeLosesNothingAndIsNotWaitedFor(t *testing.T) {
	old := newHost(t)
	file := old.create("f")
	stamp := stampOf(old.want(0, tracked(appending(file, "kept"), 0)))
	ensure.Value(hostrpc.ReleaseVolume.Call(t.Context(), old.rpc, volumeRef))
	ensure.Error(t, ensure.ErrorOf(old.Call(t.Context(), volumeID, "s", reading(file))), ErrElsewhere, "")

	next := openHostWith(t, Config{Dir: old.cfg.Dir, Host: "b", Store: old.store, Lease: time.Hour})
	asked := make(chan string)
	go func() { asked <- next.content("", "GET file", "/f", "", "") }()
	ensure.Eventually(t, "the host asks for the volume", func() bool { return slices.Contains(next.Report().Unserved, volumeID) })
	ensure.NoError(t, next.put(false, volumeBytes))
	if got := <-asked; got != "kept" || next.DirID != old.DirID {
		t.Errorf("got %q in directory %s", got, next.DirID)
	}
	next.want(0, tracked(syncing, stamp))
}

func TestASyncAndATakeoverCostLittleInALargeVolume(t *testing.T) {
	h := newHost(t)
	ensure.NoError(t, h.put(false, 64<<20))
	big := strings.Repeat("0123456789abcdef", 1<<20)
	h.content("", "PUT file", "/big", "", big)
	for i := range 2000 {
		h.want(0, tracked(making(fileop.Root, fmt.Sprint(i), syscall.S_IFREG, ""), 0))
	}
	file := h.want(0, fileop.Request{Args: fileop.Args{Op: fileop.Lookup, Node: fileop.Root}, Name: "big"}).Attr.Node
	h.want(0, syncing)
	before := h.store.sent.Load()
	h.want(0, tracked(writing(file, 5<<20, "changed"), 0))
	h.want(0, syncing)
	if sent := h.store.sent.Load() - before; sent > 1024 {
		t.Errorf("a sync of 7 bytes sent %d", sent)
	}
	next := h.successor()
	if received := next.store.received.Load(); received > 1<<20 {
		t.Errorf("the takeover read %d bytes", received)
	}
	next.wantFile("/big", big[:5<<20]+"changed"+big[5<<20+7:])
}

func TestSpaceIsReclaimedAfterTheGracePeriod(t *testing.T) {
	h := newHost(t)
	file, kept := h.create("f"), ""
	for i := range 40 { // each segment keeps a few bytes in use
		h.want(0, tracked(writing(file, int64(i), strings.Repeat(string(rune('a'+i%26)), 200<<10)), 0))
		h.want(0, syncing)
		kept += string(rune('a' + i%26))
	}
	h.want(0, truncating(file, 40))
	ensure.NoError(t, h.opened().tidy(t.Context()))
	if result := h.sweepAfter(time.Hour); result.Objects > 0 || result.Due.IsZero() || h.store.bytes() < 40*200<<10 {
		t.Errorf("within the grace period: %+v", result)
	}
	h.store.unconfirmed.Store(true)
	ensure.Error(t, ensure.ErrorOf(hostrpc.SweepVolumes.Call(t.Context(), h.rpc, hostrpc.SweepVolumesRequest{})), rpc.Conflict, "not confirmed")
	h.store.unconfirmed.Store(false)
	h.kill()
	h.opened()
	if h.sweepAfter(time.Nanosecond); h.store.bytes() > 8<<10 {
		t.Errorf("the store keeps %d bytes in %q", h.store.bytes(), h.store.keys(""))
	}
	h = h.successor()
	h.wantFile("/f", kept)

	ensure.Value(hostrpc.DeleteVolume.Call(t.Context(), h.rpc, volumeRef))
	ensure.Error(t, h.put(false, 1), rpc.Damaged, "neither in the store nor on host")
	if left := ensure.Value(os.ReadDir(h.localDir)); len(left)+len(h.store.all()) > 0 {
		t.Errorf("a deleted volume leaves %v and %q", left, h.store.keys(""))
	}
}

func TestSmallWritesLeaveABlockFewPieces(t *testing.T) {
	h := newHost(t)
	file := h.create("f")
	for i := range 2 * maxPieces {
		h.want(0, tracked(writing(file, int64(2*i), "x"), 0))
	}
	h.wantFile("/f", strings.Repeat("x\x00", 2*maxPieces-1)+"x")
	ensure.NoError(t, h.opened().view(func(x *index) error {
		if n := len(x.pieces(block{file, 0})); n > maxPieces+2 {
			t.Errorf("the block has %d pieces", n)
		}
		return nil
	}))
}

func TestARestoredClusterOnlyReadsUntilItIsConfirmed(t *testing.T) {
	live := newHost(t)
	live.content("", "PUT file", "/f", "", "live")
	before := live.store.all()
	drill := openHost(t, live.store.memoryStore, "drill")
	drill.store.unconfirmed.Store(true)
	ensure.NoError(t, drill.put(false, 2*volumeBytes))
	drill.wantFile("/f", "live")
	drill.content(rpc.Conflict, "PUT file", "/g", "", "drill")
	drill.want(syscall.EROFS, removing("f"))
	drill.sweepAfter(0)
	ensure.Error(t, ensure.ErrorOf(hostrpc.DeleteVolume.Call(t.Context(), drill.rpc, volumeRef)), rpc.Conflict, "")
	if !maps.EqualFunc(before, live.store.all(), slices.Equal) {
		t.Errorf("the store had %q, and has %q", slices.Sorted(maps.Keys(before)), live.store.keys(""))
	}
	live.content("", "PUT file", "/later", "", "live")

	drill.store.unconfirmed.Store(false)
	ensure.NoError(t, drill.put(false, volumeBytes))
	drill.wantFile("/later", "live")
	drill.content("", "PUT file", "/g", "", "confirmed")
}

func TestDamageIsNeverServed(t *testing.T) {
	h := newHost(t)
	for _, name := range []string{"/a", "/b", "/c"} {
		h.content("", "PUT file", name, "", "bytes of "+name)
	}
	segment := h.store.keys(".segment")[1] // that of /a; the first has the limit
	for _, damage := range []struct {
		key string
		at  int // from the end if negative, and 0 deletes
	}{{segment, -70}, {segment, -30}, {segment, 0}, {h.store.keys(".part")[0], 3}, {h.store.keys(".part")[0], 0}, {h.store.keys(".checkpoint")[0], 0}} {
		whole := h.store.all()[damage.key]
		var spoiled []byte
		if damage.at != 0 {
			spoiled = slices.Clone(whole)
			spoiled[(damage.at+len(whole))%len(whole)]++
		}
		h.store.set(damage.key, spoiled)
		if err := openHost(t, h.store.memoryStore, "b").put(false, volumeBytes); !errors.Is(err, rpc.Damaged) {
			t.Errorf("with %+v: %v", damage, err)
		}
		h.store.set(damage.key, whole)
	}

	h = h.successor()
	whole := h.store.all()[segment]
	h.store.set(segment, append([]byte("B"), whole[1:]...))
	h.content(rpc.Damaged, "GET file", "/a", "", "")
	h.store.set(segment, whole)
	h.wantFile("/a", "bytes of /a")
	ensure.NoError(t, os.WriteFile(h.opened().segmentPath(volumelog.Start(1)+2), []byte("BYTES OF /a"), 0o600))
	h.wantFile("/a", "bytes of /a")
}
