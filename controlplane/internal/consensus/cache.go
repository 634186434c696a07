package consensus

import (
	"sync/atomic"

	"github.com/hashicorp/raft"
)

// The cache holds at most 64 MiB.
const (
	cachedEntries       = 1024
	maxCachedEntryBytes = 64 << 10
)

// cachedLog keeps a log's newest entries in memory. Unlike raft.LogCache, it leaves out the large ones.
type cachedLog struct {
	raft.LogStore
	ring [cachedEntries]atomic.Pointer[raft.Log]
}

func (c *cachedLog) GetLog(index uint64, entry *raft.Log) error {
	if cached := c.ring[index%cachedEntries].Load(); cached != nil && cached.Index == index {
		*entry = *cached
		return nil
	}
	return c.LogStore.GetLog(index, entry)
}

func (c *cachedLog) StoreLog(entry *raft.Log) error { return c.StoreLogs([]*raft.Log{entry}) }

func (c *cachedLog) StoreLogs(entries []*raft.Log) error {
	if err := c.LogStore.StoreLogs(entries); err != nil {
		return err
	}
	for _, entry := range entries {
		slot := &c.ring[entry.Index%cachedEntries]
		if len(entry.Data) > maxCachedEntryBytes {
			entry = nil
		}
		slot.Store(entry)
	}
	return nil
}

func (c *cachedLog) DeleteRange(first, last uint64) error {
	for i := range c.ring {
		c.ring[i].Store(nil)
	}
	return c.LogStore.DeleteRange(first, last)
}
