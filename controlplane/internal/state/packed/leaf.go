package packed

import (
	"encoding/binary"
	"slices"
	"strings"
)

// A leaf's data is its entries in order. Each is the number of bytes that its key shares with the key
// before, the rest of the key, and the value. The last two begin with their length.

func uvarint(s string) (n uint64, rest string) {
	for i, shift := 0, 0; ; i, shift = i+1, shift+7 {
		if n |= uint64(s[i]&0x7f) << shift; s[i] < 0x80 {
			return n, s[i+1:]
		}
	}
}

func cutEntry(data string) (shared int, suffix, value, rest string) {
	common, data := uvarint(data)
	n, data := uvarint(data)
	suffix = data[:n]
	n, data = uvarint(data[n:])
	return int(common), suffix, data[:n], data[n:]
}

func appendEntry(to []byte, shared int, suffix, value string) []byte {
	to = binary.AppendUvarint(to, uint64(shared))
	to = append(binary.AppendUvarint(to, uint64(len(suffix))), suffix...)
	return append(binary.AppendUvarint(to, uint64(len(value))), value...)
}

func commonPrefix(a, b string) (n int) {
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}

// place is where a key is in a leaf, or belongs.
type place struct {
	// offset and index are those of the first entry whose key is not less.
	offset, index int
	// before and after count the bytes that the key shares with the entry before that one, and with that one.
	before, after int
	found         bool
}

func (n node) seek(key string) (p place) {
	for data := n.data; data != ""; p.index++ {
		shared, suffix, _, rest := cutEntry(data)
		if shared < p.before {
			p.after = shared
			return p
		}
		// An entry that shares more with the one before is less than the key, as that one is.
		if shared == p.before {
			more := commonPrefix(suffix, key[shared:])
			if suffix[more:] >= key[shared+more:] {
				p.after, p.found = shared+more, more == len(suffix)
				return p
			}
			p.before += more
		}
		data, p.offset = rest, len(n.data)-len(rest)
	}
	return p
}

func (n node) extra(index int) any {
	if n.more == nil {
		return nil
	}
	return n.more.extras[index]
}

// from yields a leaf's entries, from the first whose key is not less. It reports whether yield wants more.
func (n node) from(key string, yield func(Entry) bool) bool {
	p := n.seek(key)
	for data, i := n.data[p.offset:], p.index; data != ""; i++ {
		shared, suffix, value, rest := cutEntry(data)
		if key, data = key[:shared]+suffix, rest; !yield(Entry{key, value, n.extra(i)}) {
			return false
		}
	}
	return true
}

func (n node) entries() (all []Entry) {
	n.from("", func(e Entry) bool {
		all = append(all, e)
		return true
	})
	return all
}

func (n node) count() (count int) {
	for data := n.data; data != ""; count++ {
		_, _, _, data = cutEntry(data)
	}
	return count
}

// setInLeaf returns the leaf with the entry, and the entry that it replaces.
func (n node) setInLeaf(e Entry) (_ node, old Entry, replaced bool) {
	p := n.seek(e.Key)
	middle, tail, removed := appendEntry(make([]byte, 0, 1024), p.before, e.Key[p.before:], e.Value), n.data[p.offset:], 0
	if tail != "" {
		shared, suffix, value, rest := cutEntry(tail)
		if tail = rest; p.found {
			old, removed = Entry{e.Key, value, n.extra(p.index)}, 1
		} else {
			middle = appendEntry(middle, p.after, suffix[p.after-shared:], value)
		}
	}
	return n.splice(p, middle, tail, removed, e.Extra), old, p.found
}

func (n node) deleteInLeaf(key string) (_ node, old Entry, found bool) {
	p := n.seek(key)
	if !p.found {
		return n, old, false
	}
	_, _, oldValue, tail := cutEntry(n.data[p.offset:])
	middle := make([]byte, 0, 1024)
	if tail != "" {
		shared, suffix, value, rest := cutEntry(tail)
		kept := min(shared, p.before)
		middle, tail = appendEntry(middle, kept, key[kept:shared]+suffix, value), rest
	}
	return n.splice(p, middle, tail, 1), Entry{key, oldValue, n.extra(p.index)}, true
}

// splice returns a leaf whose data goes on with middle and tail at p. There, added takes the place of
// that many removed extras.
func (n node) splice(p place, middle []byte, tail string, removed int, added ...any) node {
	var data strings.Builder
	data.Grow(p.offset + len(middle) + len(tail))
	data.WriteString(n.data[:p.offset])
	data.Write(middle)
	data.WriteString(tail)
	var extras []any
	if n.more != nil {
		extras = n.more.extras
	} else if anySet(added) {
		extras = make([]any, n.count())
	} else {
		return node{data: data.String()}
	}
	return newLeaf(data.String(), slices.Concat(extras[:p.index], added, extras[p.index+removed:]))
}

func anySet(extras []any) bool {
	return slices.ContainsFunc(extras, func(extra any) bool { return extra != nil })
}

func newLeaf(data string, extras []any) node {
	if !anySet(extras) {
		return node{data: data}
	}
	return node{data, &links{extras: extras}}
}

// leafWriter makes leaves of entries that come in order.
type leafWriter struct {
	data   []byte
	extras []any
	last   string
}

func (w *leafWriter) add(e Entry) {
	shared := commonPrefix(w.last, e.Key)
	w.data, w.extras, w.last = appendEntry(w.data, shared, e.Key[shared:], e.Value), append(w.extras, e.Extra), e.Key
}

// take returns the leaf, and begins the next.
func (w *leafWriter) take() node {
	leaf := newLeaf(string(w.data), w.extras)
	if w.data, w.extras, w.last = w.data[:0], w.extras[:0], ""; leaf.more != nil {
		w.extras = nil
	}
	return leaf
}

func leafOf(entries []Entry) node {
	w := leafWriter{data: make([]byte, 0, maxLeafBytes), extras: make([]any, 0, len(entries))}
	for _, e := range entries {
		w.add(e)
	}
	return w.take()
}

// separator returns a short key that is greater than left, and not greater than right.
func separator(left, right string) string {
	return strings.Clone(right[:commonPrefix(left, right)+1])
}
