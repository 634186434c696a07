package layer

import (
	"context"
	"errors"
	"os"
	"sort"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

var packBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Upload makes one attempt to put the layer in the store: its packs, and then its index. A later
// attempt skips the packs that are there. Only rpc.Damaged is final.
func (l *Layer) Upload(ctx context.Context) error {
	select {
	case l.uploading <- struct{}{}:
		defer func() { <-l.uploading }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if l.Stored() {
		return nil
	}
	if l.recovered {
		// The last process may have finished the upload. Do not overwrite it: other hosts may be reading it, and this
		// release might compress it differently.
		switch x, err := fetchIndex(ctx, l.lib.store, l.id); {
		case err == nil:
			l.becomeStored(x)
			return nil
		case !errors.Is(err, rpc.Damaged):
			return err
		}
		l.recovered = false
	}
	if l.draft == nil {
		l.draft = &index{id: l.id, extents: l.extents, dataBlocks: l.dataBlocks, chunks: make([]chunk, chunkCount(l.dataBlocks))}
		l.packsDone = make([]bool, l.draft.packs())
	}
	if !l.announced && l.lib.uploading != nil {
		l.announced = true
		l.lib.uploading(l.id, l.draft.packs())
	}
	g, packCtx := errgroup.WithContext(ctx)
	g.SetLimit(cap(l.lib.packing))
	for pack, done := range l.packsDone {
		if !done {
			g.Go(func() error { return l.uploadPack(packCtx, pack) })
		}
	}
	if err := g.Wait(); err != nil {
		return err
	}
	if err := l.checkWriteback(); err != nil {
		return err
	}
	if err := l.lib.store.Put(ctx, l.id.indexKey(), l.draft.encode()); err != nil {
		return err
	}
	crashpoint.Reach("volumes-upload-index")
	l.becomeStored(l.draft)
	return nil
}

// checkWriteback asks, without starting any write, whether the kernel has failed to write the file
// back. If so, what was read from it may be wrong.
func (l *Layer) checkWriteback() error {
	for _, f := range l.data {
		err := control(f, func(fd int) error { return unix.SyncFileRange(fd, 0, 1, unix.SYNC_FILE_RANGE_WAIT_BEFORE) })
		if errors.Is(err, unix.EIO) || errors.Is(err, unix.ENOSPC) {
			return l.noteLoss(err)
		}
	}
	return l.noteLoss(nil)
}

func (l *Layer) uploadPack(ctx context.Context, pack int) error {
	select {
	case l.lib.packing <- struct{}{}:
		defer func() { <-l.lib.packing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	x := l.draft
	first, end := x.packRange(pack)
	buf := packBuffers.Get().(*[]byte)
	if need := packHeaderBytes + (end-first+1)*cache.ChunkBytes; cap(*buf) < need {
		*buf = make([]byte, 0, need)
	}
	out := x.appendPackHeader((*buf)[:0], pack)
	data := make([]byte, cache.ChunkBytes)
	for i := first; i < end; i++ {
		if err := l.lib.pacer.Yield(ctx); err != nil {
			return err
		}
		data = data[:x.chunkBytes(i)]
		if err := l.gather(data, uint32(i*cache.ChunkBlocks)); err != nil {
			return err
		}
		out = x.appendChunk(out, i, data)
		if l.set.Fits() {
			l.set.Put(i, data)
		}
	}
	if err := l.lib.store.Put(ctx, l.id.packKey(pack), out); err != nil {
		return err // a failed request may still be reading the buffer, so it is not reused
	}
	packBuffers.Put(buf)
	crashpoint.Reach("volumes-upload-pack")
	l.packsDone[pack] = true
	return nil
}

// gather fills p with the local layer's data blocks from pos on.
func (l *Layer) gather(p []byte, pos uint32) error {
	// An extent of zeros has no Pos, so it is ordered by the next extent that has one.
	nextData := func(i int) int {
		for i < len(l.extents) && l.extents[i].Pos == Zeros {
			i++
		}
		return i
	}
	i := sort.Search(len(l.extents), func(i int) bool {
		i = nextData(i)
		return i == len(l.extents) || l.extents[i].Pos+l.extents[i].Count > pos
	})
	for ; len(p) > 0; i++ {
		i = nextData(i)
		e := l.extents[i]
		n := min(len(p), int(e.Pos+e.Count-pos)*BlockBytes)
		if err := l.readLocal(p[:n], e.Block+pos-e.Pos); err != nil {
			return err
		}
		p, pos = p[n:], pos+uint32(n/BlockBytes)
	}
	return nil
}

func (l *Layer) becomeStored(x *index) {
	l.files.Lock()
	l.packed.Store(newPacked(x, l))
	l.files.Unlock()
	l.draft, l.packsDone = nil, nil
	l.lib.pending.Add(-int64(l.dataBlocks) * BlockBytes)
	l.lib.removeFiles(l.id, l.data)
}

// Verify reads all of a layer from the store, past the cache, and calls report for each object
// that is missing or damaged. It returns the bytes read, and an error only if it could not tell.
func (lib *Library) Verify(ctx context.Context, id ID, report func(key string, err error)) (bytes int64, err error) {
	check := func(key string, maxBytes int, parse func([]byte) error) error {
		err := lib.store.Retry(ctx, func(ctx context.Context) error {
			data, err := lib.store.Get(ctx, key, int64(maxBytes))
			if err == nil {
				if err = parse(data); err == nil {
					bytes += int64(len(data))
				}
			}
			return err
		})
		if errors.Is(err, rpc.Damaged) {
			report(key, err)
			return nil
		}
		return err
	}
	var x *index
	err = check(id.indexKey(), maxIndexBytes, func(data []byte) (err error) {
		x, err = decodeIndex(id, data)
		return err
	})
	for pack := 0; err == nil && x != nil && pack < x.packs(); pack++ {
		err = check(id.packKey(pack), maxPackBytes, func(data []byte) error { return x.checkPack(pack, data) })
	}
	return bytes, err
}

// Objects makes one attempt to read a layer's index, and returns that object and the packs.
func (lib *Library) Objects(ctx context.Context, id ID) ([]store.Object, error) {
	data, err := lib.store.Get(ctx, id.indexKey(), maxIndexBytes)
	if err != nil {
		return nil, err
	}
	x, err := decodeIndex(id, data)
	if err != nil {
		return nil, err
	}
	objects := []store.Object{{Key: id.indexKey(), Bytes: int64(len(data))}}
	for pack := range x.packs() {
		objects = append(objects, store.Object{Key: id.packKey(pack), Bytes: int64(x.packBytes(pack))})
	}
	return objects, nil
}

// control calls f with a descriptor that stays open meanwhile.
func control(file *os.File, f func(fd int) error) error {
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if err := conn.Control(func(fd uintptr) { err = f(int(fd)) }); err != nil {
		return err
	}
	return err
}

// Offload is Upload, but does not put the layer in the cache. It is for when the host's disk is short of room.
func (l *Layer) Offload(ctx context.Context) error {
	defer l.set.Bypass()()
	return l.Upload(ctx)
}
