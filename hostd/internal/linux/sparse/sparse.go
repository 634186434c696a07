// Package sparse finds the data and the holes of a file.
package sparse

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Walk calls f for each run of data and each hole in the first size bytes of a file, in order. It
// moves the descriptor's offset.
func Walk(fd int, size int64, f func(start, end int64, data bool) error) error {
	for start, data := int64(0), false; start < size; data = !data {
		whence := unix.SEEK_DATA
		if data {
			whence = unix.SEEK_HOLE
		}
		end, err := unix.Seek(fd, start, whence)
		if errors.Is(err, unix.ENXIO) { // only a hole is left
			end, err = size, nil
		}
		if end = min(end, size); err == nil && end > start {
			err = f(start, end, data)
		}
		if err != nil {
			return err
		}
		start = end
	}
	return nil
}
