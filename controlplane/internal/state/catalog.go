package state

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"iter"
	"math"
	"slices"
	"strconv"
	"strings"
)

// This file keeps the images' records. In a table of their own each would be many objects, all of
// which the garbage collector must visit. So they are packed in buckets, by the beginning of their
// ID, and counters say which contents and layers are in use.

// bucketPrefix gives 32,768 buckets, since an ID is a letter and a hash in base 32.
const bucketPrefix = 4

type bucket struct {
	prefix string
	// oldest is the least Used of the bucket's images.
	oldest int64
	// packed holds the images by ID.
	packed []byte
}

var buckets = table[bucket]{name: "bucket", id: func(s *bucket) string { return s.prefix }, indexes: map[string]func(*bucket) []string{
	byUse: func(s *bucket) []string { return []string{fmt.Sprintf("%012d", s.oldest)} },
}}

// packedImage is Used and Checked in 8 bytes each, the length of the whole in 4, and then the ID,
// team, content and layer with NULs between them. It is never stored.
type packedImage []byte

const packedHeader = 20

func pack(to []byte, img Image) []byte {
	text := img.ID + "\x00" + img.Team + "\x00" + img.Content + "\x00" + img.Layer
	to = binary.LittleEndian.AppendUint64(to, uint64(img.Used))
	to = binary.LittleEndian.AppendUint64(to, uint64(img.Checked))
	return append(binary.LittleEndian.AppendUint32(to, uint32(packedHeader+len(text))), text...)
}

func (p packedImage) used() int64 { return int64(binary.LittleEndian.Uint64(p)) }

func (p packedImage) id() []byte {
	id, _, _ := bytes.Cut(p[packedHeader:], []byte{0})
	return id
}

func (p packedImage) unpack() Image {
	img := Image{Used: p.used(), Checked: int64(binary.LittleEndian.Uint64(p[8:]))}
	rest := string(p[packedHeader:])
	img.ID, rest, _ = strings.Cut(rest, "\x00")
	img.Team, rest, _ = strings.Cut(rest, "\x00")
	img.Content, img.Layer, _ = strings.Cut(rest, "\x00")
	return img
}

// images yields each image with its offset.
func (s bucket) images() iter.Seq2[int, packedImage] {
	return func(yield func(int, packedImage) bool) {
		for at := 0; at < len(s.packed); {
			end := at + int(binary.LittleEndian.Uint32(s.packed[at+16:]))
			if !yield(at, s.packed[at:end]) {
				return
			}
			at = end
		}
	}
}

// find returns where the image is or belongs, and nil if it is not there.
func (s bucket) find(id string) (int, packedImage) {
	for at, p := range s.images() {
		if other := p.id(); string(other) == id {
			return at, p
		} else if string(other) > id {
			return at, nil
		}
	}
	return len(s.packed), nil
}

func bucketFor(txn *txn, id string) bucket {
	prefix := id[:min(len(id), bucketPrefix)]
	s, _ := buckets.first(txn, byID, prefix)
	s.prefix = prefix
	return s
}

func putBucket(txn *txn, s bucket) {
	if len(s.packed) == 0 {
		buckets.delete(txn, s)
		return
	}
	s.oldest = math.MaxInt64
	for _, p := range s.images() {
		s.oldest = min(s.oldest, p.used())
	}
	buckets.put(txn, s)
}

// Get returns one image.
func (v ImageView) Get(id string) (Image, bool) {
	if _, p := bucketFor(v.txn, id).find(id); p != nil {
		return p.unpack(), true
	}
	return Image{}, false
}

func allImages(txn *txn) iter.Seq[Image] {
	return func(yield func(Image) bool) {
		for s := range buckets.under(txn, byID, "") {
			for _, p := range s.images() {
				if !yield(p.unpack()) {
					return
				}
			}
		}
	}
}

// ByUse yields all images, the least recently used first. Its cost follows the number taken.
func (v ImageView) ByUse() iter.Seq[Image] {
	return func(yield func(Image) bool) {
		// open holds what is left of the buckets that were reached. Both levels have the oldest last.
		var open [][]packedImage
		oldest := func(rest []packedImage) int64 { return rest[len(rest)-1].used() }
		keep := func(rest []packedImage) {
			if len(rest) > 0 {
				i, _ := slices.BinarySearchFunc(open, oldest(rest), func(other []packedImage, used int64) int {
					return cmp.Or(cmp.Compare(used, oldest(other)), -1)
				})
				open = slices.Insert(open, i, rest)
			}
		}
		yieldUpTo := func(used int64) bool {
			for len(open) > 0 && oldest(open[len(open)-1]) <= used {
				rest := open[len(open)-1]
				open = open[:len(open)-1]
				if keep(rest[:len(rest)-1]); !yield(rest[len(rest)-1].unpack()) {
					return false
				}
			}
			return true
		}
		for s := range buckets.under(v.txn, byUse, "") {
			if !yieldUpTo(s.oldest) {
				return
			}
			var all []packedImage
			for _, p := range s.images() {
				all = append(all, p)
			}
			slices.SortFunc(all, func(a, b packedImage) int { return cmp.Compare(b.used(), a.used()) })
			keep(all)
		}
		yieldUpTo(math.MaxInt64)
	}
}

const imageCounter = "images"

func contentCounter(content string) string { return key("content", content) }
func layerCounter(layer string) string     { return key("layer", layer) }

func (img Image) counterKeys() [3]string {
	return [3]string{imageCounter, contentCounter(img.Content), layerCounter(img.Layer)}
}

// Count says how many images there are.
func (v ImageView) Count() int { return View(v).counted(imageCounter) }

// replaceImage puts the packed image, or nothing, in the place of the one with that ID.
func (tx *tx) replaceImage(id string, with packedImage) {
	s := bucketFor(tx.txn, id)
	at, old := s.find(id)
	if old == nil && with == nil {
		return
	}
	if old != nil {
		img := old.unpack()
		for _, k := range img.counterKeys() {
			tx.count(k, -1)
		}
		for c := range captures.where(tx.txn, byContent, img.Content) {
			tx.dropped = append(tx.dropped, c.ID)
		}
	}
	if with != nil {
		for _, k := range with.unpack().counterKeys() {
			tx.count(k, 1)
		}
	}
	s.packed = slices.Concat(s.packed[:at], with, s.packed[at+len(old):])
	putBucket(tx.txn, s)
}

func (tx *tx) putImage(img Image)    { tx.replaceImage(img.ID, pack(nil, img)) }
func (tx *tx) deleteImage(id string) { tx.replaceImage(id, nil) }

// imageTable is the images as a snapshot has them: one record each.
type imageTable struct{}

func (imageTable) tableName() string { return "image" }

func (imageTable) dump(txn *txn) iter.Seq[any] {
	return func(yield func(any) bool) {
		var img Image
		for img = range allImages(txn) {
			if !yield(&img) {
				return
			}
		}
	}
}

// scanImage reads a record as this release writes it, unless it holds an escape. With millions of
// images, the JSON decoder would be most of the time that a node takes to start.
func scanImage(text string) (img Image, ok bool) {
	text, ok = strings.CutPrefix(text, `{"id":"`)
	upTo := func(next string) (value string) {
		var found bool
		value, text, found = strings.Cut(text, next)
		ok = ok && found && strings.IndexByte(value, '"') < 0 && strings.IndexByte(value, '\\') < 0
		return value
	}
	img.ID, img.Team, img.Content, img.Layer = upTo(`","team":"`), upTo(`","content":"`), upTo(`","layer":"`), upTo(`","checked":`)
	var badChecked, badUsed error
	img.Checked, badChecked = strconv.ParseInt(upTo(`,"used":`), 10, 64)
	img.Used, badUsed = strconv.ParseInt(upTo("}"), 10, 64)
	return img, ok && text == "" && badChecked == nil && badUsed == nil
}

// loader gathers a bucket's images before it writes the bucket, since a snapshot has them in order.
func (imageTable) loader(tx *tx) (load func(json.RawMessage) error, finish func()) {
	var s bucket
	var last string
	contents, layers, total := map[string]int{}, map[string]int{}, 0
	flush := func() {
		if len(s.packed) > 0 {
			putBucket(tx.txn, bucket{prefix: s.prefix, packed: bytes.Clone(s.packed)})
		}
	}
	load = func(data json.RawMessage) error {
		img, ok := scanImage(string(data))
		if !ok {
			var slow Image
			if err := json.Unmarshal(data, &slow); err != nil {
				return err
			}
			img = slow
		}
		if img.ID <= last {
			return fmt.Errorf("%q is out of order", img.ID)
		}
		if prefix := img.ID[:min(len(img.ID), bucketPrefix)]; prefix != s.prefix {
			flush()
			s.prefix, s.packed = prefix, s.packed[:0]
		}
		s.packed, last = pack(s.packed, img), img.ID
		contents[img.Content]++
		layers[img.Layer]++
		total++
		return nil
	}
	return load, func() {
		flush()
		for content, n := range contents {
			tx.count(contentCounter(content), n)
		}
		for layer, n := range layers {
			tx.count(layerCounter(layer), n)
		}
		if total > 0 {
			tx.count(imageCounter, total)
		}
	}
}
