package boot

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
)

// maxRunBytes is the most that a boot copies into memory. A /run that holds more stays on the disk.
const maxRunBytes = 8 << 20

// mountRun puts a file system in memory over dir, with all that dir holds: images expect what they put
// in /run, such as a database's socket directory, to be there.
func mountRun(dir string) error {
	if err := mountPoint(dir); err != nil || !FitsInMemory(dir) {
		return err
	}
	covered, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer covered.Close()
	if err := mountAll([]mount{{"tmpfs", dir, "tmpfs", noDevices, "mode=0755,size=20%"}}); err != nil {
		return err
	}
	if copyTree(fmt.Sprint("/proc/self/fd/", covered.Fd()), dir) != nil {
		return unix.Unmount(dir, 0) // the disk has all the files
	}
	return nil
}

// FitsInMemory reports whether a boot would keep a /run with the contents of dir in memory.
func FitsInMemory(dir string) bool {
	const entryBytes = 4096
	var total int64
	err := filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		if path == RunDir {
			return fs.SkipDir
		}
		if total += entryBytes; info.Mode().IsRegular() {
			total += info.Size()
		}
		if total > maxRunBytes {
			return fs.SkipAll
		}
		return nil
	})
	return err == nil && total <= maxRunBytes
}

// SaveRun replaces the contents of covered, from which the next boot fills run, with those of run. It
// removes run's sockets, which no boot brings back.
func SaveRun(run, covered string) error {
	var live, disk unix.Stat_t
	if err := errors.Join(unix.Stat(run, &live), unix.Stat(covered, &disk)); err != nil || live.Dev == disk.Dev {
		return err // run is on the disk already
	}
	err := filepath.WalkDir(run, func(path string, entry fs.DirEntry, err error) error {
		var st unix.Stat_t
		if err == nil && entry.Type() == fs.ModeSocket && unix.Lstat(path, &st) == nil && st.Dev == live.Dev {
			return os.Remove(path)
		}
		return nil // copyTree reports what it cannot read
	})
	old, listErr := os.ReadDir(covered)
	for _, e := range old {
		if e.Name() != filepath.Base(RunDir) { // which holds modulesWorkDir
			err = errors.Join(err, os.RemoveAll(filepath.Join(covered, e.Name())))
		}
	}
	if err := errors.Join(err, listErr); err != nil {
		return err
	}
	return copyTree(run, covered)
}

// copyTree copies the contents of a directory with their owners, modes, times and attributes.
func copyTree(from, to string) error {
	tree, err := filecopy.Dir(from)
	if err != nil {
		return err
	}
	r, w := io.Pipe()
	packed := make(chan struct{})
	go func() {
		defer close(packed)
		entries := tar.NewWriter(w)
		w.CloseWithError(filecopy.Pack(entries, tree, filecopy.Options{Sources: []string{"/"}}))
	}()
	err = filecopy.Unpack(r, filecopy.Target{Path: to + "/"})
	_ = r.Close()
	<-packed
	return err
}

// RestoreFiles writes the files that every boot writes. Callers go on after an error, since the disk may be full.
func RestoreFiles() error {
	return errors.Join(sharedDir("/run/lock"), sharedDir("/tmp"), writeEtc("/etc"))
}
