package files

import (
	"bytes"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// spool holds an upload in a file without a name until all of it has come, so that one which is cut
// short does not destroy the file that it was to replace.
type spool struct {
	file   *os.File
	offset int64
}

func hasData(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Size() > 0
}

// spoolFor receives all of the content, on the file system of path or, if that has no nameless files,
// on the root drive.
func spoolFor(path string, head *bytes.Buffer, rest io.Reader) (*spool, error) {
	file, err := os.OpenFile(filepath.Dir(path), os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		if file, err = os.OpenFile("/", os.O_RDWR|unix.O_TMPFILE, 0o600); err != nil {
			return nil, err
		}
	}
	if _, err := io.CopyBuffer(struct{ io.Writer }{file}, io.MultiReader(head, rest), make([]byte, copyBufferBytes)); err != nil {
		_ = file.Close()
		return nil, err
	}
	return &spool{file: file}, nil
}

// Read also frees the bytes that it returns, so that copying to the real file needs no extra room.
func (s *spool) Read(p []byte) (int, error) {
	n, err := s.file.ReadAt(p, s.offset)
	_ = unix.Fallocate(int(s.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, s.offset, int64(n)) // Close frees it otherwise
	s.offset += int64(n)
	return n, err
}

func (s *spool) Close() error { return s.file.Close() }
