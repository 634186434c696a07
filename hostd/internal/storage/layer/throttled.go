package layer

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// A store limits requests, not bytes. When many hosts want the same layer at once, as for a new template, it refuses some
// of their reads. They then fetch whole packs, which takes a small part of the requests. A lone host never does.
const (
	// A layer is read in whole packs for throttledFor after two refusals within that time. S3 refuses a single request now
	// and then for reasons of its own.
	throttledFor = 30 * time.Second
	// parallelPacks bounds the whole packs that a host fetches at once.
	parallelPacks = 8
)

// throttling is what the store has lately said to the reads of one layer.
type throttling struct {
	mu                  sync.Mutex
	lastRefusal, endsAt time.Time
	packs               singleflight.Group
}

// note takes the outcome of a read, and returns it.
func (t *throttling) note(err error) error {
	if store.IsThrottled(err) {
		t.mu.Lock()
		defer t.mu.Unlock()
		now := time.Now()
		if now.Sub(t.lastRefusal) < throttledFor {
			t.endsAt = now.Add(throttledFor)
		}
		t.lastRefusal = now
	}
	return err
}

func (t *throttling) active() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Now().Before(t.endsAt)
}

// fetchChunks fills data with the chunks from first up to end, which are in one pack.
func (p *packed) fetchChunks(ctx context.Context, data []byte, first, end int) error {
	if p.throttling.active() && p.lib.MaxAheadBytes() >= packChunks*cache.ChunkBytes {
		// The chunks may have come with a pack while this fetch waited for its turn.
		cached := func() bool { return p.set.ReadCached(p, data, first) }
		if cached() {
			return nil
		}
		pack := first / packChunks
		_, err, _ := p.throttling.packs.Do(strconv.Itoa(pack), func() (any, error) { return nil, p.throttling.note(p.cachePack(ctx, pack)) })
		// Damage may be in chunks that this fetch does not need.
		if err != nil && !errors.Is(err, rpc.Damaged) {
			return err
		} else if cached() {
			return nil
		}
	}
	return p.throttling.note(p.fetchFromPack(ctx, data, first, end))
}

// cachePack puts the intact chunks of a pack in the cache, with one request.
func (p *packed) cachePack(ctx context.Context, pack int) error {
	select {
	case p.lib.wholePacks <- struct{}{}:
		defer func() { <-p.lib.wholePacks }()
	case <-ctx.Done():
		return ctx.Err()
	}
	first, end := p.packRange(pack)
	stored := make([]byte, p.packBytes(pack))
	if err := p.lib.store.ReadAt(ctx, p.id.packKey(pack), stored, 0); err != nil {
		return err
	}
	buf := make([]byte, cache.ChunkBytes)
	for i := first; i < end; i++ {
		if c := p.chunks[i]; !p.set.Has(i) && p.decodeChunk(buf, i, stored[c.offset:][:c.length]) == nil {
			p.set.Put(i, buf[:p.chunkBytes(i)])
		}
	}
	return nil
}
