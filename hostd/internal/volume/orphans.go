package volume

import (
	"errors"
	"slices"
	"sync"
	"syscall"
	"time"
)

// An orphan is a file that has lost its last name, or an upload that has none yet. The host does
// not know what guests have open, so it keeps an orphan until its room is needed or nothing has
// used it for long.
const (
	orphanLife = 24 * time.Hour
	// orphanMinIdle is the time without use after which an orphan may be purged when room is short.
	orphanMinIdle = time.Minute
	// purgeBatch bounds one transaction.
	purgeBatch = 4096
)

// orphans knows when each was last used. It is safe for concurrent use.
type orphans struct {
	mu   sync.Mutex
	used map[uint64]time.Time
}

type orphan struct {
	id   uint64
	used time.Time
	size int64
}

func (o *orphans) add(id uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.used == nil {
		o.used = map[uint64]time.Time{}
	}
	o.used[id] = time.Now()
}

func (o *orphans) use(id uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, ok := o.used[id]; ok {
		o.used[id] = time.Now()
	}
}

func (o *orphans) remove(id uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.used, id)
}

func (o *orphans) oldestFirst() []orphan {
	o.mu.Lock()
	defer o.mu.Unlock()
	all := make([]orphan, 0, len(o.used))
	for id, used := range o.used {
		all = append(all, orphan{id: id, used: used})
	}
	slices.SortFunc(all, func(a, b orphan) int { return a.used.Compare(b.used) })
	return all
}

// measureOrphans is oldestFirst with sizes. The caller holds mu.
func (v *volume) measureOrphans() ([]orphan, error) {
	all := v.orphans.oldestFirst()
	return all, v.read(func(x *index) error {
		for i := range all {
			n, err := x.node(all[i].id)
			if err != nil {
				return err
			}
			all[i].size = n.Size
		}
		return nil
	})
}

// makeRoom purges orphans, other than spare, if the volume cannot otherwise grow by so much. It
// needs mu locked.
func (v *volume) makeRoom(bytes, entries int64, spare uint64) error {
	if bytes > 0 {
		bytes += v.bytes - v.maxBytes
	}
	if entries > 0 {
		entries += v.entries - v.maxEntries
	}
	if bytes <= 0 && entries <= 0 {
		return nil
	}
	all, err := v.measureOrphans()
	if err != nil {
		return err
	}
	var victims []uint64
	for _, o := range all {
		if bytes <= 0 && entries <= 0 && (time.Since(o.used) < orphanMinIdle || len(victims) >= purgeBatch) {
			break
		}
		if o.id != spare {
			victims, bytes, entries = append(victims, o.id), bytes-o.size, entries-1
		}
	}
	if bytes > 0 || entries > 0 {
		return syscall.ENOSPC
	}
	return v.purge(victims)
}

// purge deletes orphans. The caller holds mu for writing.
func (v *volume) purge(ids []uint64) error {
	for batch := range slices.Chunk(ids, purgeBatch) {
		err := v.update(func(x *index) error {
			for _, id := range batch {
				n, err := x.node(id)
				if err != nil {
					return err
				}
				x.resize(n, 0)
				x.delete(nodesBucket, number(id))
				x.delete(orphansBucket, number(id))
			}
			x.adopted, x.added = batch, -int64(len(batch))
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// expire purges the orphans that were last used before the given time, and old last results.
func (v *volume) expire(unusedSince time.Time) error {
	return v.exclusive(func() error {
		var ids []uint64
		for _, o := range v.orphans.oldestFirst() {
			if o.used.Before(unusedSince) {
				ids = append(ids, o.id)
			}
		}
		return errors.Join(v.purge(ids), v.expireLastResults())
	})
}
