package images

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/sizes"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// evictionBatch bounds one command.
	evictionBatch = 1024
	// strayInterval is the time between searches for layers that an interrupted pull has left.
	strayInterval = time.Hour
)

// pin keeps images and layers from being evicted, whether or not they exist yet.
func (o *Owner) pin(names ...string) (unpin func()) {
	add := func(n int) {
		o.mu.Lock()
		defer o.mu.Unlock()
		for _, name := range names {
			if o.pins[name] += n; o.pins[name] == 0 {
				delete(o.pins, name)
			}
		}
	}
	o.evicting.RLock()
	defer o.evicting.RUnlock()
	add(1)
	return sync.OnceFunc(func() { add(-1) })
}

func (o *Owner) pinned(name string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.pins[name] > 0
}

func (o *Owner) touchInterval() time.Duration { return sizes.TouchInterval(o.limits.Keep) }

func (o *Owner) touch(img state.Image) {
	if time.Since(time.Unix(img.Used, 0)) > o.touchInterval() {
		o.term.Jobs.Start("touch "+img.ID, func() error { return o.term.Log.Apply(state.TouchImage{ID: img.ID, At: term.Now().Unix()}) })
	}
}

// evictRegularly is the duty that evicts unused images and their layers.
func (o *Owner) evictRegularly() {
	for searched := time.Now(); ; {
		if !await.Sleep(o.term.Ctx, min(time.Minute, max(o.touchInterval(), 10*time.Millisecond))) {
			return
		}
		for victims := o.unusedImages(); len(victims) > 0; victims = o.unusedImages() {
			if err := o.evictImages(victims, false); err != nil {
				o.term.Logger.Warn("cannot evict images", "error", err)
				break
			}
		}
		if time.Since(searched) > min(strayInterval, o.limits.Keep) {
			var keys []string
			view := o.term.View()
			for layer := range view.Images().Layers() {
				if !view.Images().LayerInUse(layer.Key) {
					keys = append(keys, layer.Key)
				}
			}
			for batch := range slices.Chunk(keys, evictionBatch) {
				o.evictLayers(batch)
			}
			searched = time.Now()
		}
	}
}

func (o *Owner) unusedImages() (victims []string) {
	view, limits := o.term.View(), o.limits
	for img := range view.Images().ByUse() {
		expired := time.Since(time.Unix(img.Used+1, 0)) > limits.Keep+o.touchInterval()
		if !expired && view.Images().Count()-len(victims) <= limits.Max || len(victims) == evictionBatch {
			break
		}
		if !o.pinned(img.ID) {
			victims = append(victims, img.ID)
		}
	}
	return victims
}

// evictImages removes images, pinned ones only if forced, and the layers that only they use.
func (o *Owner) evictImages(victims []string, force bool) error {
	var layers []string
	o.evicting.Lock()
	victims = slices.DeleteFunc(victims, func(id string) bool { return !force && o.pinned(id) })
	for _, id := range victims {
		img, _ := o.term.View().Images().Get(id)
		layers = append(layers, img.Layer)
	}
	err := o.term.Log.Apply(state.EvictImages{IDs: victims})
	o.evicting.Unlock()
	if err == nil {
		o.evictLayers(layers)
	}
	return err
}

// evictLayers removes those of the layers that nothing needs, and then those of their parents.
// What it fails to remove is found by the next search.
func (o *Owner) evictLayers(keys []string) {
	for len(keys) > 0 {
		var victims []string
		parents := map[string]bool{}
		o.evicting.Lock()
		view := o.term.View()
		for _, key := range keys {
			if layer, ok := view.Images().Layer(key); ok && !view.Images().LayerInUse(key) && !o.pinned(key) {
				victims, parents[layer.Parent] = append(victims, key), true
			}
		}
		removed := len(victims) > 0 && o.term.Log.Apply(state.EvictImageLayers{Keys: victims}) == nil
		if o.evicting.Unlock(); !removed {
			return
		}
		keys = slices.Collect(maps.Keys(parents))
	}
}

// Evict forgets what a reference resolved to, so that its next use asks the registry.
func (o *Owner) Evict(team string, ref imageref.Ref) error {
	id := imageref.RecordID(team, ref)
	if _, ok := o.term.View().Images().Get(id); !ok {
		return rpc.Errorf(rpc.NotFound, "image %s is not kept", ref)
	}
	if err := o.evictImages([]string{id}, false); err != nil {
		return err
	}
	if _, ok := o.term.View().Images().Get(id); ok {
		return rpc.Errorf(rpc.Conflict, "image %s is in use by a build or a create", ref)
	}
	return nil
}
