package consensus

import (
	"testing"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestTheCacheHoldsOnlySmallEntriesThatTheLogHas(t *testing.T) {
	disk := raft.NewInmemStore()
	log := &cachedLog{LogStore: disk}
	small, large := make([]byte, maxCachedEntryBytes), make([]byte, maxCachedEntryBytes+1)
	ensure.NoError(t, log.StoreLogs([]*raft.Log{{Index: 1, Data: small}, {Index: 2, Data: small}}), log.StoreLog(&raft.Log{Index: 2, Data: large}))
	var got raft.Log
	if ensure.NoError(t, log.GetLog(2, &got)); len(got.Data) != len(large) {
		t.Errorf("the entry that was replaced has %d bytes", len(got.Data))
	}
	ensure.NoError(t, disk.DeleteRange(1, 2), log.GetLog(1, &got))
	ensure.Error(t, log.GetLog(2, &got), raft.ErrLogNotFound, "")
	ensure.Error(t, log.GetLog(1+cachedEntries, &got), raft.ErrLogNotFound, "")
	ensure.NoError(t, log.DeleteRange(1, 1))
	ensure.Error(t, log.GetLog(1, &got), raft.ErrLogNotFound, "")
}
