package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

const (
	// maxFileBytes keeps sums of offsets and sizes far from overflowing.
	maxFileBytes = 1 << 50
	// maxPieces is how many pieces a block may have before a write joins them. Writes of whole pages never pass it.
	maxPieces = blockBytes / 4096
	// parallelPieces bounds the segments that one read fetches at a time.
	parallelPieces = 4
	fetchTimeout   = time.Minute
)

// run is a piece that is to be read, and where its bytes go.
type run struct {
	block
	piece
	into []byte
}

// runs returns what must be read to fill p, which it clears, from a file at offset.
func (x *index) runs(id uint64, p []byte, offset int64) (runs []run) {
	clear(p)
	eachBlock(id, offset, len(p), func(b block, from, to uint32, done int) {
		for _, whole := range x.pieces(b) {
			if part := whole.within(from, to); part.Length > 0 {
				runs = append(runs, run{b, part, p[done+int(part.Start-from):][:part.Length]})
			}
		}
	})
	return runs
}

// readRuns reads the runs' bytes. It needs no lock, since a segment's bytes never change.
func (v *volume) readRuns(ctx context.Context, runs []run) error {
	if len(runs) == 1 {
		return v.readRun(ctx, runs[0])
	}
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(parallelPieces)
	for _, r := range runs {
		reads.Go(func() error { return v.readRun(ctx, r) })
	}
	return reads.Wait()
}

func (v *volume) readRun(ctx context.Context, r run) error {
	if r.Segment == legacySegment {
		return readFileAt(legacyDataPath(v.legacyDir, r.node), r.into, int64(r.index)*blockBytes+int64(r.Offset))
	}
	path := v.segmentPath(r.Segment)
	if r.Segment > v.stored.Load() {
		if err := readFileAt(path, r.into, int64(r.Offset)); err == nil || r.Segment > v.stored.Load() {
			return err
		}
	}
	return v.cache.read(path, r.into, int64(r.Offset), func() ([]byte, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), fetchTimeout) // other readers wait for it too
		defer cancel()
		return v.log.Data(ctx, r.Segment)
	})
}

func readFileAt(path string, p []byte, offset int64) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err := f.ReadAt(p, offset); err != nil {
		return fmt.Errorf("read %s: %w", path, err)
	}
	return nil
}

// readData fills p, or as much of it as the file has. The caller must not hold mu.
func (v *volume) readData(ctx context.Context, id uint64, p []byte, offset int64) (file node, n int, err error) {
	if offset < 0 {
		return file, 0, syscall.EINVAL
	}
	// Try twice: compaction can move the bytes, and delete their segment, between the lookup and the read.
	for range 2 {
		var runs []run
		err = v.view(func(x *index) (err error) {
			if file, err = x.regular(id); err == nil {
				n = int(min(max(file.Size-offset, 0), int64(len(p))))
				runs = x.runs(id, p[:n], offset)
			}
			return err
		})
		if err != nil {
			return file, 0, err
		}
		v.use(file)
		if err = v.readRuns(ctx, runs); err == nil {
			return file, n, nil
		}
	}
	return file, 0, err
}

// use notes an access to a file, so that it is not purged if it is an orphan.
func (v *volume) use(n node) {
	if n.Links == 0 {
		v.orphans.use(n.Node)
	}
}

// roomFor returns where a write begins, once there is room for what it or a truncation adds. The caller holds mu for writing.
func (v *volume) roomFor(req fileop.Request) (offset int64, _ error) {
	var file node
	if err := v.read(func(x *index) (err error) { file, err = x.regular(req.Node); return err }); err != nil {
		return 0, err
	}
	end := req.Size
	if req.Op == fileop.Write {
		if offset = req.Offset; req.Flags&fileop.Append != 0 {
			offset = file.Size
		}
		if offset < 0 || offset > maxFileBytes {
			return 0, syscall.EINVAL
		}
		end = offset + int64(len(req.Data))
	}
	if end < 0 {
		return 0, syscall.EINVAL
	} else if end > maxFileBytes {
		return 0, syscall.EFBIG
	}
	return offset, v.makeRoom(max(end-file.Size, 0), 0, file.Node)
}

// writeData appends bytes to the open segment, and makes them the file's at offset. The caller holds mu for writing.
func (v *volume) writeData(x *index, id uint64, offset int64, data []byte) error {
	at, err := v.appendToSegment(data)
	if err == nil {
		eachBlock(id, offset, len(data), func(b block, from, to uint32, done int) {
			x.overlay(b, from, to, piece{from, to - from, v.open.position, at + uint32(done)})
		})
	}
	return err
}

// rewrite copies parts of a block to the open segment, which changes none of the file's bytes.
// choose picks those parts from the block's pieces; only their Start and Length count.
func (v *volume) rewrite(ctx context.Context, b block, choose func([]piece) []piece) error {
	var parts []piece
	var runs []run
	var buffer []byte
	start := int64(b.index) * blockBytes
	plan := func(x *index) error {
		parts, runs = choose(x.pieces(b)), nil
		for _, p := range parts {
			if buffer == nil {
				buffer = make([]byte, blockBytes)
			}
			runs = append(runs, x.runs(b.node, buffer[p.Start:p.end()], start+int64(p.Start))...)
		}
		return nil
	}
	if err := v.view(plan); err != nil || len(parts) == 0 {
		return err
	}
	// This brings the segments to the host, so that the volume's lock need not wait for the store.
	if err := v.readRuns(ctx, runs); err != nil {
		return err
	}
	return v.exclusive(func() error {
		if err := errors.Join(v.read(plan), v.readRuns(ctx, runs)); err != nil {
			return err
		}
		return v.update(func(x *index) error {
			for _, p := range parts {
				if err := v.writeData(x, b.node, start+int64(p.Start), buffer[p.Start:p.end()]); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

// joinPieces merges the pieces of blocks that have too many, so that small writes cannot grow a record without bound. The
// caller must not hold mu.
func (v *volume) joinPieces(ctx context.Context, write fileop.Request) error {
	var crowded []block
	err := v.view(func(x *index) error {
		offset := write.Offset
		if n, _ := x.node(write.Node); write.Flags&fileop.Append != 0 { // the write itself refuses a bad file
			offset = n.Size
		}
		if offset >= 0 && offset <= maxFileBytes {
			eachBlock(write.Node, offset, len(write.Data), func(b block, _, _ uint32, _ int) {
				if len(x.Bucket(blocksBucket).Get(b.key())) > maxPieces*pieceBytes {
					crowded = append(crowded, b)
				}
			})
		}
		return nil
	})
	for _, b := range crowded {
		if err == nil {
			err = v.rewrite(ctx, b, func(pieces []piece) []piece {
				if len(pieces) <= maxPieces {
					return nil
				}
				return []piece{{Start: pieces[0].Start, Length: pieces[len(pieces)-1].end() - pieces[0].Start}}
			})
		}
	}
	return err
}

// reservedBytes is the room that volumes leave free on their disk, for the host's sandboxes and for deleting.
const reservedBytes = 256 << 20

// freeSpace measures the disk. A file system that cannot be measured counts as huge and empty.
func freeSpace(dir string) (free, total uint64) {
	var st unix.Statfs_t
	if unix.Statfs(dir, &st) != nil || st.Blocks == 0 {
		return maxFileBytes, maxFileBytes
	}
	return st.Bavail * uint64(st.Bsize), st.Blocks * uint64(st.Bsize)
}
