// Package packed keeps millions of records in little memory, and in few objects that the garbage
// collector must visit. A Codec turns a record into bytes, and a Tree keeps such bytes in order. Neither
// form is ever stored.
package packed

import (
	"iter"
	"slices"
	"strings"
)

// A change copies one leaf and the nodes above it, so both are small.
const (
	maxLeafBytes = 1400
	maxChildren  = 24
	// extraBytes is what an entry's Extra takes in its leaf.
	extraBytes = 16
)

// Entry is a key and what a tree has for it. A Value from a tree is part of a larger string.
type Entry struct {
	Key, Value string
	// Extra is nil, or a pointer to what is not packed.
	Extra any
}

// Tree is a sorted map that never changes: Set and Delete return a new one, which shares most of its
// memory. The zero value is empty. It is a B+ tree whose leaves are strings.
type Tree struct{ root node }

// node is a leaf, which has data, or an inner node, which has children.
type node struct {
	data string
	more *links
}

type links struct {
	// extras is a leaf's, with one for each entry.
	extras []any
	// height is 1 above the leaves. The keys under children[i] are less than keys[i], and later ones are not.
	height   int
	keys     []string
	children []node
}

func (n node) height() int {
	if n.more == nil {
		return 0
	}
	return n.more.height
}

func newInner(keys []string, children []node) node {
	return node{more: &links{height: children[0].height() + 1, keys: keys, children: children}}
}

// childFor returns the index of the child that has the key's place.
func (n node) childFor(key string) int {
	i, found := slices.BinarySearch(n.more.keys, key)
	if found {
		i++
	}
	return i
}

// fill says how full a node is, in percent.
func (n node) fill() int {
	switch {
	case n.more == nil:
		return 100 * len(n.data) / maxLeafBytes
	case n.more.height == 0:
		return 100 * (len(n.data) + extraBytes*len(n.more.extras)) / maxLeafBytes
	}
	return 100 * len(n.more.children) / maxChildren
}

// Get returns the key's entry.
func (t Tree) Get(key string) (Entry, bool) {
	n := t.root
	for n.height() > 0 {
		n = n.more.children[n.childFor(key)]
	}
	p := n.seek(key)
	if !p.found {
		return Entry{}, false
	}
	_, _, value, _ := cutEntry(n.data[p.offset:])
	return Entry{key, value, n.extra(p.index)}, true
}

// Set returns the tree with the entry, and the entry that this replaces.
func (t Tree) Set(e Entry) (_ Tree, old Entry, replaced bool) {
	t = t.change(e.Key, func(leaf node) node {
		leaf, old, replaced = leaf.setInLeaf(e)
		return leaf
	})
	return t, old, replaced
}

// Delete returns the tree without the key, and the entry that it had.
func (t Tree) Delete(key string) (_ Tree, old Entry, found bool) {
	t = t.change(key, func(leaf node) node {
		leaf, old, found = leaf.deleteInLeaf(key)
		return leaf
	})
	return t, old, found
}

func (t Tree) change(key string, edit func(leaf node) node) Tree {
	root := t.root.change(key, edit)
	if keys, parts := root.split(); len(parts) > 1 {
		root = newInner(keys, parts)
	}
	for root.height() > 0 && len(root.more.children) == 1 {
		root = root.more.children[0]
	}
	return Tree{root}
}

// change returns the node with the key's leaf edited. Its caller splits or joins the result.
func (n node) change(key string, edit func(leaf node) node) node {
	if n.height() == 0 {
		return edit(n)
	}
	keys, children := n.more.keys, n.more.children
	first := n.childFor(key)
	child, last := children[first].change(key, edit), first
	if child.fill() < 25 && first > 0 {
		first--
		child = join(children[first], keys[first], child)
	} else if child.fill() < 25 && len(children) > 1 {
		last++
		child = join(child, keys[first], children[last])
	}
	between, parts := child.split()
	if parts == nil {
		parts = []node{child}
	}
	if first < last || len(between) > 0 {
		keys = slices.Concat(keys[:first], between, keys[last:])
	}
	return newInner(keys, slices.Concat(children[:first], parts, children[last+1:]))
}

func join(left node, key string, right node) node {
	if left.height() == 0 {
		return leafOf(append(left.entries(), right.entries()...))
	}
	return newInner(slices.Concat(left.more.keys, []string{key}, right.more.keys), slices.Concat(left.more.children, right.more.children))
}

// split returns the halves of a node that is too full, and the key between them. For any other it returns nil.
func (n node) split() (between []string, halves []node) {
	if n.fill() <= 100 {
		return nil, nil
	}
	if n.height() > 0 {
		keys, children := n.more.keys, n.more.children
		half := len(children) / 2
		return []string{keys[half-1]}, []node{
			newInner(slices.Clone(keys[:half-1]), slices.Clone(children[:half])), newInner(slices.Clone(keys[half:]), slices.Clone(children[half:])),
		}
	}
	all := n.entries()
	if half := len(all) / 2; half > 0 {
		return []string{separator(all[half-1].Key, all[half].Key)}, []node{leafOf(all[:half]), leafOf(all[half:])}
	}
	return nil, nil
}

// leaves yields the leaves from the one that has the key's place to either end.
func (n node) leaves(key string, step int, yield func(node) bool) bool {
	if n.height() == 0 {
		return yield(n)
	}
	for i := n.childFor(key); i >= 0 && i < len(n.more.children); i += step {
		if !n.more.children[i].leaves(key, step, yield) {
			return false
		}
	}
	return true
}

// Ascend yields, in order, the entries whose keys are not less than from.
func (t Tree) Ascend(from string) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		t.root.leaves(from, 1, func(leaf node) bool { return leaf.from(from, yield) })
	}
}

// Descend yields, backwards, the entries whose keys are not greater than from.
func (t Tree) Descend(from string) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		t.root.leaves(from, -1, func(leaf node) bool {
			for _, e := range slices.Backward(leaf.entries()) {
				if e.Key <= from && !yield(e) {
					return false
				}
			}
			return true
		})
	}
}

// Under yields, in order, the entries whose keys begin with the prefix.
func (t Tree) Under(prefix string) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		t.Ascend(prefix)(func(e Entry) bool { return strings.HasPrefix(e.Key, prefix) && yield(e) })
	}
}

// Changes yields, in order, the keys whose entries differ between two trees. If one was made from the
// other, its cost follows the number of changes.
func Changes(a, b Tree) iter.Seq[string] {
	return func(yield func(string) bool) {
		x, y := &walk{nodes: []node{a.root}}, &walk{nodes: []node{b.root}}
		for {
			if len(x.entries)+len(y.entries) == 0 {
				skipShared(x, y)
			}
			var key string
			switch inX, inY := x.fill(), y.fill(); {
			case !inX && !inY:
				return
			case !inY || inX && x.entries[0].Key < y.entries[0].Key:
				key, x.entries = x.entries[0].Key, x.entries[1:]
			case !inX || y.entries[0].Key < x.entries[0].Key:
				key, y.entries = y.entries[0].Key, y.entries[1:]
			default:
				same := x.entries[0] == y.entries[0]
				if key, x.entries, y.entries = x.entries[0].Key, x.entries[1:], y.entries[1:]; same {
					continue
				}
			}
			if !yield(key) {
				return
			}
		}
	}
}

// walk is what is left of a tree: the entries, and then the nodes from last to first.
type walk struct {
	entries []Entry
	nodes   []node
}

func (w *walk) next() node { return w.nodes[len(w.nodes)-1] }

// open replaces the next node by its children or its entries.
func (w *walk) open() {
	n := w.next()
	if w.nodes = w.nodes[:len(w.nodes)-1]; n.height() == 0 {
		w.entries = n.entries()
		return
	}
	for _, child := range slices.Backward(n.more.children) {
		w.nodes = append(w.nodes, child)
	}
}

// fill opens nodes until there is an entry, and reports whether there is one.
func (w *walk) fill() bool {
	for len(w.entries) == 0 && len(w.nodes) > 0 {
		w.open()
	}
	return len(w.entries) > 0
}

// skipShared drops the nodes that both walks begin with.
func skipShared(x, y *walk) {
	for len(x.nodes) > 0 && len(y.nodes) > 0 {
		switch a, b := x.next(), y.next(); {
		case a == b:
			x.nodes, y.nodes = x.nodes[:len(x.nodes)-1], y.nodes[:len(y.nodes)-1]
		case a.height() > b.height():
			x.open()
		case b.height() > 0:
			y.open()
		default:
			return
		}
	}
}
