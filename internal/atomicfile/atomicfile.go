// Package atomicfile replaces files so that a crash leaves the old content or the new.
package atomicfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// Write replaces the file at path, and returns once the new content is on disk.
func Write(path string, data []byte, mode fs.FileMode) error {
	err := Fill(path, mode, func(w io.Writer) error {
		_, err := w.Write(data)
		return failed(path, err)
	})
	if err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err == nil {
		err = errors.Join(dir.Sync(), dir.Close())
	}
	return failed(path, err)
}

// Fill replaces the file at path with what fill writes, unless fill fails. It does not sync the
// directory, so a crash soon after can bring the old content back.
func Fill(path string, mode fs.FileMode, fill func(io.Writer) error) error {
	f, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+"-*")
	if err != nil {
		return failed(path, err)
	}
	if err = errors.Join(fill(f), failed(path, errors.Join(f.Chmod(mode), f.Sync(), f.Close()))); err == nil {
		err = failed(path, os.Rename(f.Name(), path))
	}
	if err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	return nil
}

func failed(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("write %s: %w", path, err)
}
