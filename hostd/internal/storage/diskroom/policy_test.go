package diskroom

import (
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
)

const (
	mib = 1 << 20
	gib = 1 << 30
)

// writing is a disk that only the storage server uses, with nothing cached.
func writing(size, available int64) reading {
	return reading{size: size, available: available, local: size - available}
}

func TestLevelsFollowWhatIsAvailable(t *testing.T) {
	for _, c := range []struct {
		reading
		want storageapi.DiskLevel
	}{
		{writing(20*gib, 7*gib), storageapi.DiskNormal},
		{writing(20*gib, 7*gib-1), storageapi.DiskMoving},
		{writing(20*gib, 5*gib-1), storageapi.DiskRefusing},
		{writing(20*gib, 4*gib-1), storageapi.DiskHolding},
		{writing(20*gib, gib-1), storageapi.DiskFull},
		// On a large disk moving begins early, and nothing is refused while much is left.
		{writing(1000*gib, 349*gib), storageapi.DiskMoving},
		{writing(1000*gib, 20*gib), storageapi.DiskMoving},
		{writing(1000*gib, 19*gib), storageapi.DiskRefusing},
		// Other programs have taken nearly all.
		{reading{size: 1000 * gib, available: 2 * gib}, storageapi.DiskNormal},
		{reading{size: 1000 * gib, available: 300 * mib}, storageapi.DiskRefusing},
		{reading{size: 1000 * gib, available: -gib}, storageapi.DiskFull},
	} {
		if got := c.level(); got != c.want {
			t.Errorf("%+v is %v, and not %v", c.reading, got, c.want)
		}
	}
}

func TestWritersThatCannotBeMovedLeaveRoomForSmallOnesAndForCaptures(t *testing.T) {
	r := writing(20*gib, 20*gib)
	for writer := range 5 {
		var local int64
		for allowed := r.allowance(local, 1); allowed > 0; allowed = r.allowance(local, 1) {
			local, r = local+allowed, writing(r.size, r.available-allowed)
		}
		if local < r.smallBytes() || r.available < gib {
			t.Fatalf("writer %d stopped after %d MiB, and left %d MiB", writer, local/mib, r.available/mib)
		}
	}
}

func TestTheCacheGivesWayDownToAFifth(t *testing.T) {
	for _, c := range []struct {
		reading
		want int64
	}{
		{reading{size: 20 * gib, available: 20 * gib}, 12 * gib},
		{reading{size: 20 * gib, available: 6 * gib, cache: 12 * gib, local: 2 * gib}, 10 * gib},
		{reading{size: 20 * gib, available: 2 * gib, cache: 8 * gib, local: 10 * gib}, 4 * gib},
	} {
		if got := c.cacheLimit(); got != c.want {
			t.Errorf("with %+v the cache may have %d MiB", c.reading, got/mib)
		}
	}
}

func TestAFewBlocksAreNotMovedOffADiskThatOthersHaveFilled(t *testing.T) {
	if r := (reading{size: 1000 * gib, available: 100 * mib, local: mib}); r.worthMoving(mib, 0) {
		t.Error("1 MiB would be moved")
	}
	if r := writing(20*gib, 6*gib); !r.worthMoving(mib, 0) || r.worthMoving(mib, 2*gib) {
		t.Error("many small writers must be moved until there is room, and no longer")
	}
}

func TestAdmittingAWriteDoesNotAllocate(t *testing.T) {
	w := &Writer{} // with no governor, and so no lock of one
	w.grant(gib)
	if n := testing.AllocsPerRun(100, func() { _ = w.Admit(t.Context(), 4096) }); n > 0 || w.allowance.Load() == gib {
		t.Errorf("it made %v allocations, and left %d bytes", n, w.allowance.Load())
	}
}
