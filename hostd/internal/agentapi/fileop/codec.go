package fileop

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// A message is its length in four bytes, its fixed part, its names, each after a byte with its
// length, After if it is Tracked, and its data. Numbers are little-endian.
var order = binary.LittleEndian

// ErrMalformed is the error for bytes that are no message.
var ErrMalformed = errors.New("the message is malformed or too long")

const lengthBytes = 4

// AppendFixed encodes a struct of this package that has only numbers in it.
func AppendFixed[T Args | Result | Attr | Usage | Progress](b []byte, v T) []byte {
	b, _ = binary.Append(b, order, v) // fails only for other types
	return b
}

// CutFixed decodes what AppendFixed wrote, and returns what follows.
func CutFixed[T Args | Result | Attr | Usage | Progress](b []byte) (v T, rest []byte, _ error) {
	n, err := binary.Decode(b, order, &v)
	if err != nil {
		return v, nil, ErrMalformed
	}
	return v, b[n:], nil
}

func appendName(b []byte, name string) []byte { return append(append(b, byte(len(name))), name...) }

func cutName(b []byte) (name string, rest []byte, _ error) {
	if len(b) == 0 || len(b) <= int(b[0]) {
		return "", nil, ErrMalformed
	}
	return string(b[1:][:b[0]]), b[1:][b[0]:], nil
}

func newMessage(dataBytes int) []byte { return make([]byte, lengthBytes, 128+dataBytes) }

func finish(b, data []byte) []byte {
	b = append(b, data...)
	order.PutUint32(b, uint32(len(b)-lengthBytes))
	return b
}

func readMessage(r io.Reader) ([]byte, error) {
	var length [lengthBytes]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return nil, err
	}
	n := order.Uint32(length[:])
	if n > hostrpc.MaxVolumeCallBytes-lengthBytes {
		return nil, ErrMalformed
	}
	b := make([]byte, n)
	_, err := io.ReadFull(r, b)
	return b, err
}

// Encode returns the message. Its names must be within MaxName.
func (r Request) Encode() []byte {
	b := appendName(appendName(AppendFixed(newMessage(len(r.Data)), r.Args), r.Name), r.NewName)
	if r.Flags&Tracked != 0 {
		b = order.AppendUint64(b, r.After)
	}
	return finish(b, r.Data)
}

// ReadRequest reads one message.
func ReadRequest(from io.Reader) (r Request, _ error) {
	b, err := readMessage(from)
	if err == nil {
		r.Args, b, err = CutFixed[Args](b)
	}
	if err == nil {
		r.Name, b, err = cutName(b)
	}
	if err == nil {
		r.NewName, r.Data, err = cutName(b)
	}
	if err == nil && r.Flags&Tracked != 0 {
		if len(r.Data) < 8 {
			return r, ErrMalformed
		}
		r.After, r.Data = order.Uint64(r.Data), r.Data[8:]
	}
	if err == nil && len(r.Data) > MaxData {
		err = ErrMalformed
	}
	return r, err
}

// Encode returns the message.
func (r Reply) Encode() []byte { return finish(AppendFixed(newMessage(len(r.Data)), r.Result), r.Data) }

// ReadReply reads one message.
func ReadReply(from io.Reader) (r Reply, _ error) {
	b, err := readMessage(from)
	if err == nil {
		r.Result, r.Data, err = CutFixed[Result](b)
	}
	return r, err
}

// EncodeEntries returns the Data of a reply to List.
func EncodeEntries(entries []Entry) (b []byte) {
	for _, e := range entries {
		b = appendName(order.AppendUint32(order.AppendUint64(b, e.Node), e.Kind), e.Name)
	}
	return b
}

// DecodeEntries is the reverse of EncodeEntries.
func DecodeEntries(b []byte) (entries []Entry, err error) {
	for len(b) > 0 {
		if len(b) < 12 {
			return nil, ErrMalformed
		}
		e := Entry{Node: order.Uint64(b), Kind: order.Uint32(b[8:])}
		if e.Name, b, err = cutName(b[12:]); err != nil {
			return nil, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}
