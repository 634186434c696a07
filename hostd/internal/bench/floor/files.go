package floor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/linux/sparse"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
)

// inputs lists the files that a restore needs.
func inputs() []string {
	names := []string{storageapi.MemoryFile, storageapi.StateFile}
	for i := range storageapi.Drives {
		names = append(names, storageapi.DriveFile(i))
	}
	return names
}

// untouched is the modification time of a copy that its VM has not written to.
var untouched = time.Unix(1, 0)

// copiedFiles implements slot.Files with ordinary files. A capture is a directory that holds the inputs, and each slot gets
// copies of them. Copies are reused, since updating one is much quicker than making one.
type copiedFiles struct {
	Dir
	// shareMemory gives slots links to their capture's memory instead, so that siblings share its
	// pages as Warren's do. QEMU cannot have that: it punches holes in the file as its guest frees pages.
	shareMemory bool

	mu       sync.Mutex
	uids     map[string]int         // by slot
	captures map[string]string      // by slot
	spare    map[string][]spareCopy // by the file's name
}

type spareCopy struct {
	path string
	of   string // the file that it equals, if that is known
}

func newCopiedFiles(dir string, shareMemory bool) *copiedFiles {
	return &copiedFiles{
		Dir: Dir(dir), shareMemory: shareMemory,
		uids: map[string]int{}, captures: map[string]string{}, spare: map[string][]spareCopy{},
	}
}

func (v *copiedFiles) Add(ctx context.Context, slot string, uid int) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.uids[slot] = uid
	return v.Dir.Add(ctx, slot, uid)
}

func (v *copiedFiles) Attach(_ context.Context, req storageapi.AttachRequest) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.captures[req.Name] = req.Capture
	uid := v.uids[req.Name]
	for _, name := range inputs() {
		from, to := filepath.Join(v.Path(req.Capture), name), filepath.Join(v.Path(req.Name), name)
		var err error
		if v.shareMemory && name == storageapi.MemoryFile {
			err = errors.Join(os.Link(from, to), os.Chmod(to, 0o644)) // it stays root's, so that no VMM can change it
		} else {
			err = errors.Join(v.clone(from, to), os.Chown(to, uid, uid), os.Chtimes(to, untouched, untouched))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// clone makes a copy of a file. The caller holds mu.
func (v *copiedFiles) clone(from, to string) error {
	name := filepath.Base(to)
	if spare := v.spare[name]; len(spare) > 0 {
		i := max(0, slices.IndexFunc(spare, func(c spareCopy) bool { return c.of == from }))
		used := spare[i]
		v.spare[name] = slices.Delete(spare, i, i+1)
		if err := os.Rename(used.path, to); err != nil || used.of == from {
			return err
		}
	}
	return CopySparse(from, to, true)
}

// gather fills a directory with the capture that a paused slot has just written.
func (v *copiedFiles) gather(slot, dir string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, name := range inputs() {
		from := filepath.Join(v.Path(slot), name)
		switch name {
		case storageapi.MemoryFile:
			from = filepath.Join(v.Path(v.captures[slot]), name)
		case storageapi.StateFile:
			from = filepath.Join(v.Path(slot), storageapi.StateOutFile)
		}
		if err := v.clone(from, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return CopySparse(filepath.Join(v.Path(slot), storageapi.MemoryOutFile), filepath.Join(dir, storageapi.MemoryFile), false)
}

// Remove deletes the directory of a slot or of a capture, and keeps its files for reuse.
func (v *copiedFiles) Remove(ctx context.Context, slot string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, name := range inputs() {
		used, kept := filepath.Join(v.Path(slot), name), spareCopy{path: v.Path(slot + "." + name)}
		var st unix.Stat_t
		if unix.Stat(used, &st) != nil || st.Nlink > 1 { // another slot or a capture still has it
			continue
		}
		if time.Unix(st.Mtim.Unix()).Equal(untouched) {
			kept.of = filepath.Join(v.Path(v.captures[slot]), name)
		}
		if os.Rename(used, kept.path) == nil {
			v.spare[name] = append(v.spare[name], kept)
		}
	}
	delete(v.uids, slot)
	delete(v.captures, slot)
	return v.Dir.Remove(ctx, slot)
}

// CopySparse gives to, which it creates if need be, the size and the data of a file. Where that has
// holes, it makes holes too if punch is set, and otherwise changes nothing. It writes only what differs.
func CopySparse(from, to string, punch bool) error {
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer src.Close()
	size, err := src.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	dst, err := os.OpenFile(to, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer dst.Close()
	if err := dst.Truncate(size); err != nil {
		return err
	}
	const step = 64 << 10
	want, have := make([]byte, step), make([]byte, step)
	err = sparse.Walk(int(src.Fd()), size, func(start, end int64, data bool) (err error) {
		if !data && punch {
			return unix.Fallocate(int(dst.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, start, end-start)
		}
		for ; data && err == nil && start < end; start += step {
			n := min(step, end-start)
			_, err = src.ReadAt(want[:n], start)
			if _, missing := dst.ReadAt(have[:n], start); err == nil && (missing != nil || !bytes.Equal(want[:n], have[:n])) {
				_, err = dst.WriteAt(want[:n], start)
			}
		}
		return err
	})
	// Sync now, since writeback during a later sample would slow it.
	return errors.Join(err, dst.Sync(), dst.Close())
}

// copyWithoutZeros copies a file of the storage server, which shows no holes, to a sparse file.
func copyWithoutZeros(from, to string) error {
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer src.Close()
	dst, err := os.Create(to)
	if err != nil {
		return err
	}
	defer dst.Close()
	buf, zeros := make([]byte, 1<<20), make([]byte, 1<<20)
	for at := int64(0); ; {
		n, err := io.ReadFull(src, buf)
		if n == 0 && errors.Is(err, io.EOF) {
			return errors.Join(dst.Truncate(at), dst.Chmod(0o644), dst.Close())
		} else if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		if !bytes.Equal(buf[:n], zeros[:n]) {
			if _, err := dst.WriteAt(buf[:n], at); err != nil {
				return err
			}
		}
		at += int64(n)
	}
}

// Dir holds a floor's files, in a directory for each slot and capture. It is slot.Files without Attach.
type Dir string

// MountTmpfs keeps the files in memory. Firecracker syncs its snapshots, which Warren does not wait for, so its
// floor must not wait for a disk either.
func (d Dir) MountTmpfs() error {
	if err := unix.Mount("floor", string(d), "tmpfs", 0, "mode=0700"); err != nil {
		return fmt.Errorf("mount a tmpfs on %s: %w", d, err)
	}
	return nil
}

// Path implements slot.Files.
func (d Dir) Path(name string) string { return filepath.Join(string(d), name) }

// Add implements slot.Files.
func (d Dir) Add(_ context.Context, slot string, uid int) error {
	if err := os.Mkdir(d.Path(slot), 0o700); err != nil {
		return err
	}
	return os.Chown(d.Path(slot), uid, uid)
}

// Remove implements slot.Files.
func (d Dir) Remove(_ context.Context, name string) error { return os.RemoveAll(d.Path(name)) }
