package store

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// partialSuffix ends the name of a file that is being written. The name starts with its final one.
const partialSuffix = ledger.PartialSuffix

// directory is a store in a directory, which hosts may share. Its methods block for as long as the file system does; see mount.
type directory string

func (d directory) path(key string) string { return filepath.Join(string(d), key) }

// present returns an error if the store's directory is itself gone, as when a share is not mounted. That is an outage, and
// not a missing object.
func (d directory) present() error {
	if _, err := os.Stat(d.path(OwnerKey)); err != nil {
		return fmt.Errorf("look for the store's owner record: %w", err)
	}
	return nil
}

func (d directory) put(ctx context.Context, key string, data []byte) error {
	if err := d.present(); err != nil {
		return err
	}
	name := d.path(key)
	switch err := os.Mkdir(filepath.Dir(name), 0o700); {
	case err == nil:
		if err := Sync(string(d)); err != nil {
			return err
		}
	case !errors.Is(err, fs.ErrExist):
		return err
	}
	return publish(ctx, name, data, os.Rename)
}

func (d directory) create(ctx context.Context, key string, data []byte) error {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	if err := publish(ctx, d.path(key), data, os.Link); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// publish writes and syncs a partial file, and then gives it its name.
func publish(ctx context.Context, name string, data []byte, rename func(from, to string) error) error {
	partial := name + "." + rand.Text() + partialSuffix
	f, err := os.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer os.Remove(partial)
	if _, err = f.Write(data); err == nil {
		err = f.Sync()
		// The host reads its own cache, so these pages would only hold the data twice.
		_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
	}
	// Once ctx has ended, the caller may have put something else in data while it was being written.
	if err := errors.Join(err, f.Close(), ctx.Err()); err != nil {
		return err
	}
	if !IsRecord(filepath.Base(name)) {
		crashpoint.Reach("volumes-upload-partial")
	}
	if err := rename(partial, name); err != nil {
		return err
	}
	return Sync(filepath.Dir(name))
}

// Sync makes a file's data, or a directory's entries, survive a power loss.
func Sync(name string) error {
	f, err := os.Open(name)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

func (d directory) open(key string) (*os.File, error) {
	f, err := os.Open(d.path(key))
	if !errors.Is(err, fs.ErrNotExist) {
		return f, err
	}
	if key != OwnerKey {
		if err := d.present(); err != nil {
			return nil, err
		}
	}
	return nil, ErrNotFound
}

func (d directory) get(key string, maxBytes int64) ([]byte, error) {
	f, err := d.open(key)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	return readWhole(f, info.Size(), maxBytes)
}

func readWhole(r io.Reader, size, maxBytes int64) ([]byte, error) {
	if size > maxBytes {
		return nil, errLength
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(r, data); err != nil {
		return nil, fmt.Errorf("the reply was cut short: %w", err)
	}
	return data, nil
}

func (d directory) readAt(key string, p []byte, off int64) error {
	f, err := d.open(key)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err = f.ReadAt(p, off); errors.Is(err, io.EOF) {
		return errLength
	}
	return err
}

// list calls progress whenever the file system has answered, and stops at its error.
func (d directory) list(prefix string, progress func() error) ([]Object, error) {
	folder, start := path.Split(prefix)
	entries, err := readDir(d.path(folder), progress)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, d.present()
	} else if err != nil {
		return nil, err
	}
	var objects []Object
	for _, e := range entries {
		if e.IsDir() || !strings.HasPrefix(e.Name(), start) {
			continue
		}
		switch info, err := e.Info(); {
		case err == nil:
			objects = append(objects, Object{Key: folder + e.Name(), Bytes: info.Size()})
		case !errors.Is(err, fs.ErrNotExist):
			return nil, err
		}
		if err := progress(); err != nil {
			return nil, err
		}
	}
	return objects, nil
}

// readDir is os.ReadDir with list's progress.
func readDir(name string, progress func() error) ([]fs.DirEntry, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var entries []fs.DirEntry
	for {
		some, err := f.ReadDir(256)
		if errors.Is(err, io.EOF) {
			slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
			return entries, nil
		}
		if err := errors.Join(err, progress()); err != nil {
			return nil, err
		}
		entries = append(entries, some...)
	}
}

func (d directory) remove(key string) error {
	err := os.Remove(d.path(key))
	if errors.Is(err, fs.ErrNotExist) {
		return d.present()
	}
	return err
}
