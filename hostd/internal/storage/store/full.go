package store

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// fullFor is how long a store counts as full after it has refused a write for lack of room.
const fullFor = time.Minute

// fullBelow is the free space under which a directory on a file system of that size counts as full.
func fullBelow(totalBytes uint64) uint64 { return min(totalBytes/10, 16<<30) }

func (d directory) nearlyFull() bool {
	var fs unix.Statfs_t
	if unix.Statfs(string(d), &fs) != nil {
		return false
	}
	return fs.Bavail*uint64(fs.Bsize) < fullBelow(fs.Blocks*uint64(fs.Bsize))
}

// S3 has no way to ask for the room that is left.
func (*bucket) nearlyFull() bool { return false }

// noRoomCodes are how MinIO and Ceph refuse a write to a full disk or past a quota.
var noRoomCodes = []string{"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"}

// noteWrite remembers a write that failed for lack of room.
func (s *Store) noteWrite(err error) {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || slices.Contains(noRoomCodes, errorCode(err)) {
		s.known.mu.Lock()
		defer s.known.mu.Unlock()
		s.known.refusedAt = time.Now()
	}
}
