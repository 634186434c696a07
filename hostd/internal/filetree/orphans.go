package filetree

import (
	"errors"
	"io/fs"
	"os"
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
	// orphanRest is the time without use after which an orphan goes when room is short.
	orphanRest = time.Minute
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
		all = append(all, orphan{id, used})
	}
	slices.SortFunc(all, func(a, b orphan) int { return a.used.Compare(b.used) })
	return all
}

// makeRoom purges orphans, other than spare, if the tree cannot otherwise grow by so much. It
// needs mu locked.
func (t *tree) makeRoom(bytes, entries int64, spare uint64) error {
	if bytes > 0 {
		bytes += t.bytes - t.maxBytes
	}
	if entries > 0 {
		entries += t.entries - t.maxEntries
	}
	if bytes <= 0 && entries <= 0 {
		return nil
	}
	var victims []uint64
	for _, o := range t.orphans.oldestFirst() {
		if bytes <= 0 && entries <= 0 && (time.Since(o.used) < orphanRest || len(victims) >= purgeBatch) {
			break
		}
		size, err := t.size(o.id)
		if err != nil {
			return err
		}
		if o.id != spare {
			victims, bytes, entries = append(victims, o.id), bytes-size, entries-1
		}
	}
	if bytes > 0 || entries > 0 {
		return syscall.ENOSPC
	}
	return t.purge(victims)
}

// purge deletes orphans. It needs mu locked.
func (t *tree) purge(ids []uint64) error {
	for batch := range slices.Chunk(ids, purgeBatch) {
		err := t.update(func(x *index) error {
			for _, id := range batch {
				x.delete(nodesBucket, number(id))
				x.delete(orphansBucket, number(id))
			}
			x.adopted, x.added = batch, -int64(len(batch))
			return nil
		})
		if err != nil {
			return err
		}
		for _, id := range batch {
			size, _ := t.size(id) // then the removal fails too
			if err := os.Remove(t.dataPath(id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			t.bytes -= size
		}
	}
	return nil
}

// tidy purges the orphans that were last used before the given time, and old receipts.
func (t *tree) tidy(unusedSince time.Time) error {
	return t.exclusive(func() error {
		var ids []uint64
		for _, o := range t.orphans.oldestFirst() {
			if o.used.Before(unusedSince) {
				ids = append(ids, o.id)
			}
		}
		return errors.Join(t.purge(ids), t.expireReceipts())
	})
}
