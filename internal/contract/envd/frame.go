package envd

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"
)

// FlagEnd marks the last frame of a reply stream, which holds a Trailer.
const FlagEnd = 2

const frameHeaderBytes = 5

// Trailer is the last frame of a reply stream.
type Trailer struct {
	Error *Error `json:"error,omitempty"`
}

// AppendFrame appends one frame to dst.
func AppendFrame(dst []byte, flags byte, payload []byte) []byte {
	return append(AppendFrameHeader(dst, flags, len(payload)), payload...)
}

// AppendFrameHeader appends what precedes a payload of the given size.
func AppendFrameHeader(dst []byte, flags byte, size int) []byte {
	return binary.BigEndian.AppendUint32(append(dst, flags), uint32(size))
}

// FrameReader splits a stream into frames.
type FrameReader struct {
	R io.Reader
	// MaxBytes bounds a payload.
	MaxBytes int

	buf []byte
}

// Next returns a frame, whose payload is valid until the next call. It returns io.EOF if the stream
// ends between frames, and io.ErrUnexpectedEOF if it ends inside one.
func (f *FrameReader) Next() (flags byte, payload []byte, err error) {
	var header [frameHeaderBytes]byte
	if _, err := io.ReadFull(f.R, header[:]); err != nil {
		return 0, nil, err
	}
	flags = header[0]
	if flags != 0 && flags != FlagEnd {
		return 0, nil, Errorf(InvalidArgument, "a frame has flags %#x; compression is not supported", flags)
	}
	size := int64(binary.BigEndian.Uint32(header[1:]))
	if size > int64(f.MaxBytes) {
		return 0, nil, Errorf(InvalidArgument, "a frame of %d bytes exceeds the limit of %d", size, f.MaxBytes)
	}
	f.buf = slices.Grow(f.buf[:0], int(size))[:size]
	if _, err := io.ReadFull(f.R, f.buf); err != nil {
		if errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
		return 0, nil, err
	}
	return flags, f.buf, nil
}
