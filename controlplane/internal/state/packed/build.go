package packed

import (
	"iter"
	"slices"
	"strings"
)

// Builder makes a tree of entries that come in order, much faster than Set. The zero value is ready for use.
type Builder struct {
	leaf   leafWriter
	leaves []node
	// keys has the one after each of the leaves.
	keys []string
	// like is the data of the old tree's leaf that has the place of the present one. later has those after it.
	like  string
	later []string
}

// Like returns a builder whose tree shares the memory of an old one, wherever they have the same entries.
func Like(old Tree) *Builder {
	b := &Builder{}
	old.root.leaves("", 1, func(leaf node) bool {
		if leaf.data != "" {
			b.later = append(b.later, leaf.data)
		}
		return true
	})
	return b
}

// Add adds an entry, unless its key is not greater than the last. It reports whether it did.
func (b *Builder) Add(e Entry) bool {
	size := len(b.leaf.data)
	if size > 0 && e.Key <= b.leaf.last {
		return false
	}
	// Some room is left, so that the first changes do not each split a leaf.
	full := size+len(e.Value) > maxLeafBytes*7/8 && (size >= len(b.like) || b.like[:size] != string(b.leaf.data))
	if size > 0 && (full || b.passes(e.Key)) {
		b.keys = append(b.keys, separator(b.leaf.last, e.Key))
		b.endLeaf()
	}
	for b.passes(e.Key) {
		b.like, b.later = b.later[0], b.later[1:]
	}
	b.leaf.add(e)
	return true
}

// passes reports whether the key belongs in a later leaf of the old tree.
func (b *Builder) passes(key string) bool {
	if len(b.later) == 0 {
		return false
	}
	_, first, _, _ := cutEntry(b.later[0])
	return key >= first
}

func (b *Builder) endLeaf() {
	leaf := b.leaf.take()
	if leaf.data == b.like {
		leaf.data = b.like
	}
	b.leaves = append(b.leaves, leaf)
}

// Tree returns the tree, and empties the builder.
func (b *Builder) Tree() Tree {
	const fanOut = maxChildren * 7 / 8
	b.endLeaf()
	keys, level := b.keys, b.leaves
	for *b = (Builder{}); len(level) > 1; {
		var keysAbove []string
		var above []node
		for first := 0; first < len(level); first += fanOut {
			end := min(first+fanOut, len(level))
			if above = append(above, newInner(slices.Clone(keys[first:end-1]), slices.Clone(level[first:end]))); end < len(level) {
				keysAbove = append(keysAbove, keys[end-1])
			}
		}
		keys, level = keysAbove, above
	}
	return Tree{level[0]}
}

// runLength is how many keys a Sorter sorts at a time.
const runLength = 1 << 15

// Sorter sorts millions of keys, and keeps them packed meanwhile. The zero value is ready for use.
type Sorter struct {
	unsorted []string
	// runs are sorted, and have the form of a leaf's data.
	runs []string
	run  leafWriter
}

// Add adds a key, which may be there already.
func (s *Sorter) Add(key string) {
	if s.unsorted = append(s.unsorted, key); len(s.unsorted) == runLength {
		s.endRun()
	}
}

func (s *Sorter) endRun() {
	slices.Sort(s.unsorted)
	for _, key := range s.unsorted {
		s.run.add(Entry{Key: key})
	}
	s.runs, s.unsorted = append(s.runs, s.run.take().data), s.unsorted[:0]
}

// Drain yields each key in order, with the number of times that it was added, and empties the sorter.
func (s *Sorter) Drain() iter.Seq2[string, int] {
	type cursor struct{ key, rest string }
	return func(yield func(string, int) bool) {
		// open has a cursor for each run that has keys left, and the one with the least key last.
		var open []*cursor
		advance := func(c *cursor) {
			if c.rest == "" {
				return
			}
			shared, suffix, _, rest := cutEntry(c.rest)
			c.key, c.rest = c.key[:shared]+suffix, rest
			i, _ := slices.BinarySearchFunc(open, c.key, func(other *cursor, key string) int { return strings.Compare(key, other.key) })
			open = slices.Insert(open, i, c)
		}
		s.endRun()
		for _, run := range s.runs {
			advance(&cursor{rest: run})
		}
		for *s = (Sorter{}); len(open) > 0; {
			key, times := open[len(open)-1].key, 0
			for ; len(open) > 0 && open[len(open)-1].key == key; times++ {
				c := open[len(open)-1]
				open = open[:len(open)-1]
				advance(c)
			}
			if !yield(key, times) {
				return
			}
		}
	}
}
