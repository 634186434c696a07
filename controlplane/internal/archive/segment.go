package archive

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
)

// The files of a segment have its After as their name, and these suffixes.
const (
	logSuffix     = ".log"
	indexSuffix   = ".index"
	summarySuffix = ".usage"
)

// extent says what a segment covers.
type extent struct {
	// The segment has all that the commands with an index above After, up to Through, have left.
	After   uint64 `json:"after"`
	Through uint64 `json:"through"`
	// Began and Last are the times that go with them, in milliseconds since 1970. Began is 0 until it is known.
	Began int64 `json:"began"`
	Last  int64 `json:"last"`
	// First is the time of its first entry, or 0.
	First int64 `json:"first"`
	// Oldest and Newest bound the times of creation in its rows, in nanoseconds.
	Oldest int64 `json:"oldest"`
	Newest int64 `json:"newest"`
	// LogBytes is the size of the log, and so the offset of the next block.
	LogBytes int64 `json:"log_bytes"`
}

// segment holds the entries of one stretch of Raft's log. It is first written to, then closed, and then sealed,
// which moves its index from memory to disk. It is safe for concurrent use.
type segment struct {
	path string // without a suffix

	mu sync.Mutex
	extent
	// written is the extent as of the last block, and pending holds the lines of the next.
	written extent
	pending []byte
	// lineBytes counts all its lines.
	lineBytes int
	// Exactly one of these is set.
	open   *openIndex
	sealed *sealedIndex
	// summaryBytes is 0 until it has a summary.
	summaryBytes int64
}

func newSegment(dir string, after uint64, began int64) *segment {
	e := extent{After: after, Through: after, Began: began, Last: began, LogBytes: int64(logHeaderBytes)}
	return &segment{path: filepath.Join(dir, fmt.Sprintf("%016x", after)), extent: e, written: e, open: &openIndex{latest: map[key]int32{}}}
}

// loadSegment opens a segment's files. Without a good index it reads the log, and cuts off what a crash has torn.
func loadSegment(path string) (*segment, error) {
	log, err := os.OpenFile(path+logSuffix, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	info, err := log.Stat()
	if err != nil {
		return nil, err
	}
	if index, e, err := readIndex(path + indexSuffix); err == nil && e.LogBytes == info.Size() {
		s := &segment{path: path, extent: e, written: e, sealed: index}
		if summary, err := os.Stat(path + summarySuffix); err == nil {
			s.summaryBytes = summary.Size()
		}
		return s, nil
	}
	header := make([]byte, logHeaderBytes)
	if _, err := log.ReadAt(header, 0); err != nil || !bytes.HasPrefix(header, []byte(logMagic)) {
		return nil, errDamaged
	}
	s := newSegment(filepath.Dir(path), le.Uint64(header[len(logMagic):]), int64(le.Uint64(header[len(logMagic)+8:])))
	for s.LogBytes < info.Size() {
		b, next, err := readBlock(log, s.LogBytes, info.Size())
		if errors.Is(err, errDamaged) {
			break
		} else if err != nil {
			return nil, err
		}
		if err := eachEntry(b.lines, func(e entry, line []byte) error { s.add(e, line); return nil }); err != nil {
			return nil, err
		}
		s.Through, s.Last, s.LogBytes, s.pending = b.through, b.last, next, s.pending[:0]
	}
	if s.written = s.extent; s.Through == s.After {
		return nil, errDamaged
	}
	return s, errors.Join(removeFiles(path, indexSuffix, summarySuffix), log.Truncate(s.LogBytes))
}

func removeFiles(path string, suffixes ...string) (all error) {
	for _, suffix := range suffixes {
		if err := os.Remove(path + suffix); !errors.Is(err, fs.ErrNotExist) {
			all = errors.Join(all, err)
		}
	}
	return all
}

// remove deletes the log last, by which Open finds the rest.
func (s *segment) remove() error { return removeFiles(s.path, summarySuffix, indexSuffix, logSuffix) }

// add puts an entry, whose line ends in a newline, into the next block.
func (s *segment) add(e entry, line []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	created := e.index(func(k key, order int64) { s.open.add(row{k, order, uint32(s.LogBytes), uint32(len(s.pending))}) })
	if created != 0 {
		s.Oldest, s.Newest = min(cmp.Or(s.Oldest, created), created), max(s.Newest, created)
	}
	s.First, s.pending, s.lineBytes = cmp.Or(s.First, e.At), append(s.pending, line...), s.lineBytes+len(line)
}

// advance says that the segment has all of the command with that index and time. It reports whether a block is due.
func (s *segment) advance(index uint64, at int64) (due bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Through, s.Began, s.Last = index, cmp.Or(s.Began, at), max(s.Last, at)
	return len(s.pending) >= blockBytes
}

// flush writes the next block. If that fails, the block is dropped, and the segment must take no more.
func (s *segment) flush() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Through == s.written.Through {
		return nil
	}
	var data []byte
	offset := s.LogBytes
	if offset == int64(logHeaderBytes) {
		data, offset = le.AppendUint64(le.AppendUint64([]byte(logMagic), s.After), uint64(s.Began)), 0
	}
	data = block{s.Through, s.Last, s.pending}.appendTo(data)
	log, err := os.OpenFile(s.path+logSuffix, os.O_WRONLY|os.O_CREATE, 0o600)
	if err == nil {
		if _, err = log.WriteAt(data, offset); err != nil {
			_ = log.Truncate(offset) // or else the next start cuts it off
		}
		err = errors.Join(err, log.Close())
	}
	if err != nil {
		s.dropPending()
		return err
	}
	s.LogBytes, s.pending = offset+int64(len(data)), s.pending[:0]
	s.written = s.extent
	return nil
}

// dropPending forgets what is not written yet. The caller holds mu.
func (s *segment) dropPending() {
	rows := s.open.rows
	s.Through, s.Last, s.pending, s.open = s.written.Through, s.written.Last, nil, &openIndex{latest: map[key]int32{}}
	for _, r := range rows {
		if int64(r.block) < s.LogBytes {
			s.open.add(r)
		}
	}
}

// sync returns once the blocks written so far are on disk.
func (s *segment) sync() error {
	log, err := os.Open(s.path + logSuffix)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(log.Sync(), log.Close())
}

// seal is for a segment that takes no more entries, and has written its last block.
func (s *segment) seal() error {
	s.mu.Lock()
	e, rows := s.extent, s.open.rows
	s.mu.Unlock()
	if err := s.sync(); err != nil {
		return err
	}
	index, err := writeIndex(s.path+indexSuffix, e, slices.Clone(rows))
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open, s.sealed, s.pending = nil, index, nil
	return nil
}

// status is a segment at one instant.
type status struct {
	*segment
	extent
	isSealed, hasSummary bool
	// bytes is what it takes on disk, or will once it is sealed. work is what it takes to read or copy it whole.
	bytes, work int64
}

func (s *segment) status() status {
	s.mu.Lock()
	defer s.mu.Unlock()
	st := status{segment: s, extent: s.extent, isSealed: s.sealed != nil, hasSummary: s.summaryBytes > 0}
	if st.bytes = s.LogBytes + s.summaryBytes; st.isSealed {
		st.bytes += s.sealed.bytes()
	} else {
		st.bytes += int64(len(s.open.rows)) * rowBytes
		st.work = int64(s.lineBytes)
	}
	return st
}

// find returns the key's first rows whose order is no higher than most, up to the limit.
func (s *segment) find(k key, most int64, limit int) ([]row, error) {
	s.mu.Lock()
	if sealed := s.sealed; sealed != nil {
		s.mu.Unlock()
		return sealed.find(k, most, limit)
	}
	rows := s.open.find(k, most)
	s.mu.Unlock()
	slices.SortFunc(rows, compareRows)
	return rows[:min(len(rows), limit)], nil
}

// lines returns those of the block at an offset, and the offset of the next. After the last block that is 0.
func (s *segment) lines(offset int64) (_ []byte, next int64, _ error) {
	s.mu.Lock()
	size := s.LogBytes
	if offset >= size {
		defer s.mu.Unlock()
		return slices.Clone(s.pending), 0, nil
	}
	s.mu.Unlock()
	log, err := os.Open(s.path + logSuffix)
	if err != nil {
		return nil, 0, err
	}
	defer log.Close()
	b, next, err := readBlock(log, offset, size)
	if err != nil {
		return nil, 0, fmt.Errorf("read %s: %w", log.Name(), err)
	}
	return b.lines, next, nil
}

// each calls f with each entry and its line, oldest first.
func (s *segment) each(f func(e entry, line []byte) error) error {
	for offset := int64(logHeaderBytes); offset != 0; {
		lines, next, err := s.lines(offset)
		if err == nil {
			err = eachEntry(lines, f)
		}
		if offset = next; err != nil {
			return err
		}
	}
	return nil
}
