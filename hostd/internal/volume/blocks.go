package volume

import (
	"bytes"
	"encoding/binary"
)

// blockBytes is how much of a file one record describes.
const blockBytes = 1 << 20

// piece says where a run of a block's bytes lies. What no piece covers is zeros.
type piece struct {
	Start, Length uint32
	// Segment is a position, or legacySegment.
	Segment uint64
	Offset  uint32
}

const pieceBytes = 20

func (p piece) end() uint32 { return p.Start + p.Length }

// within returns the part of the piece between two places in its block, which can be empty.
func (p piece) within(from, to uint32) piece {
	from, to = max(from, p.Start), min(to, p.end())
	if from >= to {
		return piece{}
	}
	return piece{Start: from, Length: to - from, Segment: p.Segment, Offset: p.Offset + from - p.Start}
}

// block names a part of a file.
type block struct{ node, index uint64 }

func (b block) key() []byte { return append(number(b.node), number(b.index)...) }

func blockOf(key []byte) block {
	return block{binary.BigEndian.Uint64(key), binary.BigEndian.Uint64(key[8:])}
}

// eachBlock splits a range of a file. done is how much of the range lies before the block.
func eachBlock(node uint64, offset int64, length int, f func(b block, from, to uint32, done int)) {
	for done := 0; done < length; {
		at := offset + int64(done)
		from := int(at % blockBytes)
		n := min(length-done, blockBytes-from)
		f(block{node, uint64(at / blockBytes)}, uint32(from), uint32(from+n), done)
		done += n
	}
}

func decodePieces(value []byte) []piece {
	pieces := make([]piece, 0, len(value)/pieceBytes)
	for order := binary.BigEndian; len(value) >= pieceBytes; value = value[pieceBytes:] {
		pieces = append(pieces, piece{order.Uint32(value), order.Uint32(value[4:]), order.Uint64(value[8:]), order.Uint32(value[16:])})
	}
	return pieces
}

// encodePieces returns nil for none.
func encodePieces(pieces []piece) (value []byte) {
	for _, p := range pieces {
		order := binary.BigEndian
		value = order.AppendUint32(order.AppendUint64(order.AppendUint32(order.AppendUint32(value, p.Start), p.Length), p.Segment), p.Offset)
	}
	return value
}

func (x *index) pieces(b block) []piece { return decodePieces(x.Bucket(blocksBucket).Get(b.key())) }

// overlay puts a piece, which may be empty, in place of what a block has between from and to.
func (x *index) overlay(b block, from, to uint32, with piece) {
	old, gained := x.pieces(b), map[uint64]int64{with.Segment: int64(with.Length)}
	pieces := make([]piece, 0, len(old)+2)
	add := func(p piece) {
		if p.Length == 0 {
			return
		}
		if n := len(pieces); n > 0 {
			if last := &pieces[n-1]; last.Segment == p.Segment && last.end() == p.Start && last.Offset+last.Length == p.Offset {
				last.Length += p.Length
				return
			}
		}
		pieces = append(pieces, p)
	}
	for _, p := range old {
		add(p.within(0, from))
		gained[p.Segment] -= int64(p.within(from, to).Length)
	}
	add(with)
	for _, p := range old {
		add(p.within(to, blockBytes))
	}
	x.put(blocksBucket, b.key(), encodePieces(pieces))
	for position, bytes := range gained {
		if bytes != 0 {
			use := x.segmentUse(position)
			use.Live += bytes
			x.put(segmentsBucket, number(position), use.encode())
		}
	}
}

// resize returns the file with a new size, and drops its bytes beyond that.
func (x *index) resize(n node, size int64) node {
	if size < n.Size {
		var beyond []block
		c := x.Bucket(blocksBucket).Cursor()
		for k, _ := c.Seek(block{n.Node, uint64(size / blockBytes)}.key()); bytes.HasPrefix(k, number(n.Node)); k, _ = c.Next() {
			beyond = append(beyond, blockOf(k))
		}
		for _, b := range beyond {
			x.overlay(b, uint32(max(size-int64(b.index)*blockBytes, 0)), blockBytes, piece{})
		}
	}
	x.grown += size - n.Size
	n.Size, n.Mtime = size, x.now
	return n
}

// segmentUse is the record of a segment that holds bytes of files.
type segmentUse struct {
	// Live counts the bytes that pieces refer to. Size is the segment's, once it is sealed.
	Live, Size int64
}

// encode returns nil for a segment that nothing refers to.
func (u segmentUse) encode() []byte {
	if u.Live == 0 {
		return nil
	}
	return append(number(uint64(u.Live)), number(uint64(u.Size))...)
}

func decodeSegmentUse(value []byte) (u segmentUse) {
	if len(value) == 16 {
		u = segmentUse{int64(binary.BigEndian.Uint64(value)), int64(binary.BigEndian.Uint64(value[8:]))}
	}
	return u
}

func (x *index) segmentUse(position uint64) segmentUse {
	return decodeSegmentUse(x.Bucket(segmentsBucket).Get(number(position)))
}

// eachSegment visits the segments that hold bytes of files, oldest first.
func (x *index) eachSegment(f func(position uint64, use segmentUse)) {
	c := x.Bucket(segmentsBucket).Cursor()
	for k, value := c.First(); k != nil; k, value = c.Next() {
		f(binary.BigEndian.Uint64(k), decodeSegmentUse(value))
	}
}
