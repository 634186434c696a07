// Package diskroom keeps a host's disk from filling up. As room runs out it shrinks the cache, moves
// written data to the store, has the host refuse new sandboxes, and makes the largest writers wait.
package diskroom

import (
	"time"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
)

// Thresholds of available bytes, as multiples of reading.part.
const (
	cacheParts = 8 // the cache leaves this much
	moveParts  = 7
)

// Thresholds of available bytes, as multiples of reading.step.
const (
	refuseSteps = 5
	holdSteps   = 4
	// fileSteps is the room that hostd's own files must leave.
	fileSteps = 3
	// pauseSteps is the room that only small writers and captures may use.
	pauseSteps = 2
	fullSteps  = 1
)

const (
	parts = 20
	// leastCacheParts is what the cache may always keep, so that one writer does not send all reads to the store.
	leastCacheParts = 4
	// A step is at least leastStepBytes, unless that is more than 1/leastStepDivisor of the file system.
	leastStepBytes   = 64 << 20
	leastStepDivisor = 64
	mostStepBytes    = 4 << 30
	// keptSteps is the room, in the smallest steps, that hostd's own files may not take from sandboxes.
	keptSteps = 16

	// fastestWrites is the highest rate of writing, in bytes a second, that the interval of readings allows for.
	fastestWrites = 4 << 30
	leastInterval = 100 * time.Millisecond
	mostInterval  = time.Second
)

// reading is the state of the disk at one time, in bytes.
type reading struct {
	size int64 // of the file system
	// available is what is free, less what is reserved for captures. It can be negative.
	available, reserved int64
	cache               int64
	// local is what has been written and is not in the store.
	local int64
}

// room is what would be available if the storage server gave up all that it can.
func (r reading) room() int64 { return max(r.available+r.cache+r.local, 0) }

func (r reading) leastStep() int64 { return max(min(r.size/leastStepDivisor, leastStepBytes), 1) }

// part is the unit of the thresholds for shrinking the cache and moving data. Those harm nobody, so it has no upper bound.
func (r reading) part() int64 { return max(r.room()/parts, r.leastStep()) }

// step is the unit of the thresholds for refusing or delaying work.
func (r reading) step() int64 { return min(r.part(), mostStepBytes) }

// smallBytes is the most local data that a small writer has.
func (r reading) smallBytes() int64 { return r.step() / 4 }

func (r reading) level() storageapi.DiskLevel {
	switch step := r.step(); {
	case r.available < fullSteps*step:
		return storageapi.DiskFull
	case r.available < holdSteps*step:
		return storageapi.DiskHolding
	case r.available < refuseSteps*step:
		return storageapi.DiskRefusing
	case r.available < moveParts*r.part():
		return storageapi.DiskMoving
	}
	return storageapi.DiskNormal
}

// cacheLimit is the most that the cache may hold.
func (r reading) cacheLimit() int64 {
	return max(r.cache+r.available-cacheParts*r.part(), leastCacheParts*r.room()/parts)
}

// allowance is what a writer with so much local data may write before the next reading, when that many
// writers are active. It is 0 if the writer must wait.
func (r reading) allowance(local int64, active int) int64 {
	level, step := r.level(), r.step()
	spare := max((r.available-holdSteps*step)/2, r.smallBytes())
	switch {
	case level == storageapi.DiskNormal:
		return spare
	case level == storageapi.DiskFull:
		return 0
	case level == storageapi.DiskHolding && local >= max(r.available-pauseSteps*step, r.smallBytes()):
		return 0
	}
	return max(spare/int64(max(active, 1)), 1)
}

// worthMoving reports whether to move a writer's local data, when so many bytes are on their way already. On a
// disk that others have filled, moving every few blocks would only make long chains of tiny layers.
func (r reading) worthMoving(local, moving int64) bool {
	return r.level() >= storageapi.DiskMoving && r.available+moving < cacheParts*r.part() &&
		(local >= r.smallBytes() || local > 0 && r.local-moving >= r.step())
}

// mergeBytes is what merges of layers may write together.
func (r reading) mergeBytes() int64 { return max(r.available-refuseSteps*r.step(), 0) }

// interval is the time until the next reading.
func (r reading) interval() time.Duration {
	seconds := float64(r.available-holdSteps*r.step()) / fastestWrites
	return min(max(time.Duration(seconds*float64(time.Second)), leastInterval), mostInterval)
}
