package state

import (
	"encoding/json"
	"fmt"
	"iter"

	"github.com/warren-vm/warren/controlplane/internal/state/packed"
)

// This file keeps the images' records, and counts which contents and layers are in use.

var (
	images = table[Image]{name: "image", codec: newCodec[Image](), id: func(img *Image) string { return img.ID }, indexes: map[string]func(*Image) []string{
		byUse: func(img *Image) []string { return []string{fmt.Sprintf("%012d", img.Used)} },
	}}

	// imageCounters follow from the images, and are not stored. There can be millions, so they are apart
	// from the counters that every create changes.
	imageCounters = table[counter]{name: "image_counter", codec: counterCodec{}, id: counters.id}
)

// Get returns one image.
func (v ImageView) Get(id string) (Image, bool) { return images.first(v.txn, byID, id) }

func allImages(txn *txn) iter.Seq[Image] { return images.under(txn, byID, "") }

// ByUse yields all images, the least recently used first.
func (v ImageView) ByUse() iter.Seq[Image] { return images.under(v.txn, byUse, "") }

const imageCounter = "images"

func contentCounter(content string) string { return key("content", content) }
func layerCounter(layer string) string     { return key("layer", layer) }

func (img Image) counterKeys() [3]string {
	return [3]string{imageCounter, contentCounter(img.Content), layerCounter(img.Layer)}
}

func (v ImageView) counted(key string) int {
	c, _ := imageCounters.first(v.txn, byID, key)
	return c.n
}

// Count says how many images there are.
func (v ImageView) Count() int { return v.counted(imageCounter) }

func (tx *tx) countImage(img Image, n int) {
	for _, k := range img.counterKeys() {
		tx.countIn(imageCounters, k, n)
	}
}

// uncountImage precedes the change or removal of the image with that ID, if there is one.
func (tx *tx) uncountImage(id string) {
	if img, ok := tx.view().Images().Get(id); ok {
		tx.countImage(img, -1)
		for c := range captures.where(tx.txn, byContent, img.Content) {
			tx.dropped = append(tx.dropped, c.ID)
		}
	}
}

func (tx *tx) putImage(img Image) {
	tx.uncountImage(img.ID)
	tx.countImage(img, 1)
	images.put(tx.txn, img)
}

func (tx *tx) deleteImage(id string) {
	tx.uncountImage(id)
	images.delete(tx.txn, Image{ID: id})
}

// imageTable is the images as a snapshot has them. Loading them also counts them.
type imageTable struct{}

func (imageTable) tableName() string           { return images.name }
func (imageTable) dump(txn *txn) iter.Seq[any] { return images.dump(txn) }

func (imageTable) loader(tx *tx) (load func(json.RawMessage) error, finish func()) {
	add, finishImages := images.filler(tx)
	var keys packed.Sorter
	last, again := "", images.has(tx.txn, byID+asPrefix, "")
	load = reading(func(img *Image) error {
		if again || img.ID <= last {
			return fmt.Errorf("%q is out of order", img.ID)
		}
		last = img.ID
		for _, k := range img.counterKeys() {
			keys.Add(k)
		}
		return add(img)
	})
	return load, func() {
		finishImages()
		b := imageCounters.builder(tx, byID)
		for k, n := range keys.Drain() {
			b.Add(imageCounters.codec.Pack(k, &counter{k, n}))
		}
		tx.txn.write(indexName{imageCounters.name, byID}, b.Tree())
	}
}
