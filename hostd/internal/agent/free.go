package agent

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// freeSpace implements agentapi.ListFree and agentapi.NoteDiscarded. The zero value is ready.
type freeSpace struct {
	mu sync.Mutex
	// leastChurn is each drive's lowest agentapi.Discarded.Churn since its last discard.
	leastChurn map[int]int64
}

// list implements agentapi.ListFree.
func (l *freeSpace) list(req agentapi.FreeRequest) (reply agentapi.FreeBlocks, _ error) {
	name := fmt.Sprintf("vd%c", 'a'+req.Drive)
	stats, err := os.ReadFile("/proc/diskstats")
	if err != nil {
		return reply, err
	}
	device, written, err := findDevice(string(stats), name)
	if err != nil {
		return reply, err
	}
	fd, err := unix.Open(req.Path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return reply, nil
	} else if err != nil {
		return reply, fmt.Errorf("open %s: %w", req.Path, err)
	}
	defer unix.Close(fd)
	var dir unix.Stat_t
	var fs unix.Statfs_t
	if err := errors.Join(unix.Fstat(fd, &dir), unix.Fstatfs(fd, &fs)); err != nil {
		return reply, fmt.Errorf("examine %s: %w", req.Path, err)
	}
	// Root may have mounted something else here. A read-only mount may have skipped its journal, and
	// then takes blocks for free that are not.
	if dir.Dev != device || fs.Type != unix.EXT4_SUPER_MAGIC || fs.Flags&unix.ST_RDONLY != 0 {
		return reply, nil
	}
	churn := written - int64(fs.Blocks-fs.Bfree)*fs.Bsize
	if req.From == 0 && !l.due(req.Drive, churn) || hasErrors(name) {
		return reply, nil
	}
	// ext4 lists a deleted file's blocks once the deletion is in its journal. This commits the journal.
	if err := unix.Fsync(fd); err != nil {
		return reply, fmt.Errorf("commit the journal of %s: %w", req.Path, err)
	}
	if reply, err = freeBlocks(fd, device, req.From, agentapi.MaxFreeRuns); err != nil {
		return agentapi.FreeBlocks{}, fmt.Errorf("list the free blocks of %s: %w", req.Path, err)
	}
	if req.From == 0 {
		reply.Done = &agentapi.Discarded{Drive: req.Drive, Churn: churn}
	}
	return reply, nil
}

// due reports whether enough has been freed on a drive to list its free blocks. The first call after a boot is due.
func (l *freeSpace) due(drive int, churn int64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	least, known := l.leastChurn[drive]
	if known && churn < least { // space that is reserved and not written must not hide later deletions
		l.leastChurn[drive] = churn
	}
	return !known || churn-least >= agentapi.MinFreedBytes
}

// noteDiscarded implements agentapi.NoteDiscarded.
func (l *freeSpace) noteDiscarded(d agentapi.Discarded) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leastChurn == nil {
		l.leastChurn = map[int]int64{}
	}
	l.leastChurn[d.Drive] = d.Churn
}

// findDevice returns a device's number and the bytes written to it, given /proc/diskstats.
func findDevice(stats, name string) (device uint64, writtenBytes int64, _ error) {
	const major, minor, deviceName, sectorsWritten = 0, 1, 2, 9
	for line := range strings.Lines(stats) {
		if f := strings.Fields(line); len(f) > sectorsWritten && f[deviceName] == name {
			number := func(i int) int64 {
				n, _ := strconv.ParseInt(f[i], 10, 64) // the kernel wrote it
				return n
			}
			return unix.Mkdev(uint32(number(major)), uint32(number(minor))), number(sectorsWritten) * 512, nil
		}
	}
	return 0, 0, fmt.Errorf("the guest has no drive %s", name)
}

// hasErrors reports whether ext4 has found the file system damaged, or cannot say. Blocks that a damaged one lists as free
// may belong to a file.
func hasErrors(name string) bool {
	count, err := os.ReadFile("/sys/fs/ext4/" + name + "/errors_count")
	return err != nil || strings.TrimSpace(string(count)) != "0"
}
