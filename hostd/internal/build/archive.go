package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// maxWindowBytes bounds the memory that an archive can make its decoder take. It is twice what `xz -9` needs, and what
// `zstd --ultra -22` does.
const maxWindowBytes = 128 << 20

var gzipMagic = []byte{0x1f, 0x8b, 8}

// openArchive reads a file as a tar, plain or compressed. It returns nil for a file that only begins like one.
func openArchive(file io.Reader) (*tar.Reader, error) {
	buffered := bufio.NewReaderSize(file, bufferBytes)
	magic, _ := buffered.Peek(6) // a short file is no archive, as the tar's reader will find
	switch {
	case bytes.HasPrefix(magic, gzipMagic):
		r, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, nil // copied as the file that it is
		}
		return tar.NewReader(r), nil
	case bytes.HasPrefix(magic, []byte("BZh")):
		return tar.NewReader(bzip2.NewReader(buffered)), nil
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		r, err := xz.ReaderConfig{DictCap: maxWindowBytes}.NewReader(buffered)
		return decodedTar("xz", r, err)
	case isZstd(magic):
		// With a concurrency of 1 the decoder starts no goroutine, and so needs no Close.
		r, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindowBytes))
		return decodedTar("zstd", r, err)
	}
	return tar.NewReader(buffered), nil
}

// isZstd also knows the frames that a decoder skips, with which pzstd begins a file.
func isZstd(magic []byte) bool {
	return bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")) || len(magic) >= 4 && magic[0]&0xf0 == 0x50 && string(magic[1:4]) == "\x2a\x4d\x18"
}

// decodedTar fails if the decoder cannot begin. The file may be an archive beyond the decoder's limits, and must not be
// copied as if it were none.
func decodedTar(format string, decoder io.Reader, err error) (*tar.Reader, error) {
	decoded := bufio.NewReader(decoder)
	if err == nil {
		if _, err = decoded.Peek(tarBlock); err == nil || errors.Is(err, io.EOF) {
			return tar.NewReader(decoded), nil
		}
	}
	return nil, fmt.Errorf("cannot unpack it as %s (%w); use COPY, and then tar in a RUN", format, err)
}
