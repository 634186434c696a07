package leader

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Defaults of ImageLimits' fields.
const (
	DefaultTrustTags  = 5 * time.Minute
	DefaultKeepImages = 7 * 24 * time.Hour
	DefaultMaxImages  = 2_000_000
)

const (
	// evictionBatch bounds one command.
	evictionBatch = 1024
	// strayInterval is the time between searches for layers that an interrupted pull has left.
	strayInterval = time.Hour
)

// ImageLimits say how long images are trusted and kept. A zero field has its default.
type ImageLimits struct {
	// TrustTags is how long a create uses what a tag last resolved to.
	TrustTags time.Duration
	// Keep is how long an unused image stays.
	Keep time.Duration
	// Max is the number of images past which the least recently used go.
	Max int
}

// imageWork is what a term knows about images beyond Raft.
type imageWork struct {
	limits ImageLimits

	// evicting is held from the choice of victims until their removal, and excludes new pins.
	evicting sync.RWMutex
	mu       sync.Mutex
	// pins counts the users of images and layers, by ID or key.
	pins      map[string]int
	preparing map[string]*preparation // by image ID
	loans     map[string]loan         // by build ID
}

func (w *imageWork) init(limits ImageLimits) {
	w.limits = ImageLimits{
		cmp.Or(max(0, limits.TrustTags), DefaultTrustTags), cmp.Or(max(0, limits.Keep), DefaultKeepImages), cmp.Or(max(0, limits.Max), DefaultMaxImages),
	}
	w.pins, w.preparing, w.loans = map[string]int{}, map[string]*preparation{}, map[string]loan{}
}

// pin keeps images and layers from being evicted, whether or not they exist yet.
func (w *imageWork) pin(names ...string) (unpin func()) {
	add := func(n int) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, name := range names {
			if w.pins[name] += n; w.pins[name] == 0 {
				delete(w.pins, name)
			}
		}
	}
	w.evicting.RLock()
	defer w.evicting.RUnlock()
	add(1)
	return sync.OnceFunc(func() { add(-1) })
}

func (w *imageWork) pinned(name string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.pins[name] > 0
}

// touchInterval keeps most creates from writing the image's record.
func (w *imageWork) touchInterval() time.Duration { return min(time.Hour, w.limits.Keep/4) }

func (l *Leader) touchImage(img state.Image) {
	if time.Since(time.Unix(img.Used, 0)) > l.images.touchInterval() {
		l.jobs.start("touch "+img.ID, func() error { return l.log.Apply(state.TouchImage{ID: img.ID, At: now().Unix()}) })
	}
}

// evictRegularly is the duty that evicts unused images and their layers.
func (l *Leader) evictRegularly() {
	for searched := time.Now(); ; {
		if !await.Sleep(l.ctx, min(time.Minute, max(l.images.touchInterval(), 10*time.Millisecond))) {
			return
		}
		l.images.endLoans(l.store.View())
		for victims := l.unusedImages(); len(victims) > 0; victims = l.unusedImages() {
			if err := l.evictImages(victims, false); err != nil {
				l.logger.Warn("cannot evict images", "error", err)
				break
			}
		}
		if time.Since(searched) > min(strayInterval, l.images.limits.Keep) {
			var keys []string
			view := l.store.View()
			for layer := range view.ImageLayers() {
				if !view.ImageLayerInUse(layer.Key) {
					keys = append(keys, layer.Key)
				}
			}
			for batch := range slices.Chunk(keys, evictionBatch) {
				l.evictLayers(batch)
			}
			searched = time.Now()
		}
	}
}

func (l *Leader) unusedImages() (victims []string) {
	view, limits := l.store.View(), l.images.limits
	for img := range view.ImagesByUse() {
		expired := time.Since(time.Unix(img.Used+1, 0)) > limits.Keep+l.images.touchInterval()
		if !expired && view.ImageCount()-len(victims) <= limits.Max || len(victims) == evictionBatch {
			break
		}
		if !l.images.pinned(img.ID) {
			victims = append(victims, img.ID)
		}
	}
	return victims
}

// evictImages removes images, pinned ones only if forced, and the layers that only they lie on.
func (l *Leader) evictImages(victims []string, force bool) error {
	var layers []string
	l.images.evicting.Lock()
	victims = slices.DeleteFunc(victims, func(id string) bool { return !force && l.images.pinned(id) })
	for _, id := range victims {
		img, _ := l.store.View().Image(id)
		layers = append(layers, img.Layer)
	}
	err := l.log.Apply(state.EvictImages{IDs: victims})
	l.images.evicting.Unlock()
	if err == nil {
		l.evictLayers(layers)
	}
	return err
}

// evictLayers removes those of the layers that nothing needs, and then those of their parents.
// What it fails to remove is found by the next search.
func (l *Leader) evictLayers(keys []string) {
	for len(keys) > 0 {
		var victims []string
		parents := map[string]bool{}
		l.images.evicting.Lock()
		view := l.store.View()
		for _, key := range keys {
			if layer, ok := view.ImageLayer(key); ok && !view.ImageLayerInUse(key) && !l.images.pinned(key) {
				victims, parents[layer.Parent] = append(victims, key), true
			}
		}
		removed := len(victims) > 0 && l.log.Apply(state.EvictImageLayers{Keys: victims}) == nil
		if l.images.evicting.Unlock(); !removed {
			return
		}
		keys = slices.Collect(maps.Keys(parents))
	}
}

// EvictImage forgets what a reference resolved to, so that its next use asks the registry.
func (l *Leader) EvictImage(team string, ref imageref.Ref) error {
	id := imageref.RecordID(team, ref)
	if _, ok := l.store.View().Image(id); !ok {
		return rpc.Errorf(rpc.NotFound, "image %s is not kept", ref)
	}
	if err := l.evictImages([]string{id}, false); err != nil {
		return err
	}
	if _, ok := l.store.View().Image(id); ok {
		return rpc.Errorf(rpc.Conflict, "image %s is in use by a build or a create", ref)
	}
	return nil
}
