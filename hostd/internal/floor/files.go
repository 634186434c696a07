package floor

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/volumeapi"
)

// inputs lists the files that a restore needs.
func inputs() []string {
	names := []string{volumeapi.MemoryFile, volumeapi.StateFile}
	for i := range volumeapi.Drives {
		names = append(names, volumeapi.DriveFile(i))
	}
	return names
}

// untouched is the time of a copy that its VM has not written to.
var untouched = time.Unix(1, 0)

// plainVolumes implements slot.Volumes with ordinary files. A capture is a directory of dir that
// holds the inputs. Each slot gets copies, of the memory too, since QEMU punches holes in it. A
// copy that stayed as it was is used again.
type plainVolumes struct {
	dir string

	mu       sync.Mutex
	uids     map[string]int      // by slot
	captures map[string]string   // by slot
	spare    map[string][]string // paths of copies, by the path of the original
}

func newPlainVolumes(dir string) *plainVolumes {
	return &plainVolumes{dir: dir, uids: map[string]int{}, captures: map[string]string{}, spare: map[string][]string{}}
}

func (v *plainVolumes) Path(name string) string { return filepath.Join(v.dir, name) }

func (v *plainVolumes) Add(_ context.Context, slot string, uid int) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.uids[slot] = uid
	if err := os.Mkdir(v.Path(slot), 0o700); err != nil {
		return err
	}
	return os.Chown(v.Path(slot), uid, uid)
}

func (v *plainVolumes) Attach(_ context.Context, req volumeapi.AttachRequest) (err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.captures[req.Name] = req.Capture
	uid := v.uids[req.Name]
	for _, name := range inputs() {
		from, to := filepath.Join(v.Path(req.Capture), name), filepath.Join(v.Path(req.Name), name)
		if spare := v.spare[from]; len(spare) > 0 {
			err, v.spare[from] = os.Rename(spare[0], to), spare[1:]
		} else {
			err = copySparse(from, to)
		}
		if err := errors.Join(err, os.Chown(to, uid, uid), os.Chtimes(to, untouched, untouched)); err != nil {
			return err
		}
	}
	return nil
}

func (v *plainVolumes) Remove(_ context.Context, slot string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, name := range inputs() {
		used, original := filepath.Join(v.Path(slot), name), filepath.Join(v.Path(v.captures[slot]), name)
		if info, err := os.Stat(used); err == nil && info.ModTime().Equal(untouched) {
			if kept := original + "." + slot; os.Rename(used, kept) == nil {
				v.spare[original] = append(v.spare[original], kept)
			}
		}
	}
	delete(v.uids, slot)
	delete(v.captures, slot)
	return os.RemoveAll(v.Path(slot))
}

// copySparse copies a file's data over to, which it creates if need be, and leaves to as it is
// where from has holes.
func copySparse(from, to string) error {
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer src.Close()
	size, err := src.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	dst, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer dst.Close()
	buf := make([]byte, 1<<20)
	for at := int64(0); at < size; {
		start, err := src.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			break
		} else if err != nil {
			return err
		}
		if at, err = src.Seek(start, unix.SEEK_HOLE); err != nil {
			return err
		}
		if _, err := io.CopyBuffer(io.NewOffsetWriter(dst, start), io.NewSectionReader(src, start, at-start), buf); err != nil {
			return err
		}
	}
	// Writing it back later would slow a sample.
	return errors.Join(dst.Truncate(size), dst.Sync(), dst.Close())
}

// copyWithoutZeros copies a file of the volume server, which shows no holes, to a sparse file.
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
