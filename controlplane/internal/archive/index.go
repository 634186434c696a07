package archive

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"sort"

	"github.com/warren-vm/warren/internal/atomicfile"
)

// A sealed segment's index is a line of JSON, the indexHeader, and then its rows in order.
const (
	indexVersion = 1
	rowBytes     = 24
	// fenceRows is the number of rows that a search reads at once.
	fenceRows = 512
)

// row leads from a key to an entry, by the offset of its block in the log and of its line in the block.
type row struct {
	key         key
	order       int64
	block, line uint32
}

// compareRows puts a key's rows in falling order, and the later of two equals first.
func compareRows(a, b row) int {
	if a.key != b.key {
		return cmp.Compare(a.key, b.key)
	}
	return cmp.Or(cmp.Compare(b.order, a.order), cmp.Compare(b.block, a.block), cmp.Compare(b.line, a.line))
}

func (r row) appendTo(b []byte) []byte {
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(le.AppendUint64(b, uint64(r.key)), uint64(r.order)), r.block), r.line)
}

func decodeRow(b []byte) row {
	return row{key(le.Uint64(b)), int64(le.Uint64(b[8:])), le.Uint32(b[16:]), le.Uint32(b[20:])}
}

// openIndex is the index of a segment that is not sealed. It holds no pointers, so the collector passes over it.
type openIndex struct {
	rows []row
	// latest gives, for a key, one more than the place of its last row. earlier does so for the row before each.
	latest  map[key]int32
	earlier []int32
}

func (x *openIndex) add(r row) {
	x.rows, x.earlier = append(x.rows, r), append(x.earlier, x.latest[r.key])
	x.latest[r.key] = int32(len(x.rows))
}

// find returns the key's rows whose order is no higher than most, in no order.
func (x *openIndex) find(k key, most int64) (found []row) {
	for i := x.latest[k]; i > 0; i = x.earlier[i-1] {
		if r := x.rows[i-1]; r.order <= most {
			found = append(found, r)
		}
	}
	return found
}

type indexHeader struct {
	Version int `json:"version"`
	extent
	Rows int `json:"rows"`
	// Fences holds every fenceRows'th row.
	Fences []byte `json:"fences"`
}

// sealedIndex is the little that stays in memory of an index on disk.
type sealedIndex struct {
	path   string
	start  int64
	rows   int
	fences []byte
}

func (x *sealedIndex) bytes() int64 { return x.start + int64(x.rows)*rowBytes }

// writeIndex sorts the rows, and returns once they are on disk.
func writeIndex(path string, e extent, rows []row) (*sealedIndex, error) {
	slices.SortFunc(rows, compareRows)
	h := indexHeader{Version: indexVersion, extent: e, Rows: len(rows)}
	for i := 0; i < len(rows); i += fenceRows {
		h.Fences = rows[i].appendTo(h.Fences)
	}
	header, err := json.Marshal(h)
	if err != nil {
		return nil, err
	}
	return &sealedIndex{path, int64(len(header)) + 1, len(rows), h.Fences}, atomicfile.Fill(path, 0o600, func(w io.Writer) error {
		out := bufio.NewWriterSize(w, 256<<10)
		_, _ = out.Write(append(header, '\n')) // Flush returns any error
		for _, r := range rows {
			_, _ = out.Write(r.appendTo(out.AvailableBuffer()))
		}
		return out.Flush()
	})
}

func readIndex(path string) (*sealedIndex, extent, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, extent{}, err
	}
	defer f.Close()
	var h indexHeader
	header, err := bufio.NewReader(f).ReadBytes('\n')
	if err == nil {
		err = json.Unmarshal(header, &h)
	}
	x := &sealedIndex{path, int64(len(header)), h.Rows, h.Fences}
	if info, statErr := f.Stat(); err != nil || statErr != nil || h.Version != indexVersion || info.Size() != x.bytes() {
		return nil, extent{}, fmt.Errorf("read %s: %w", path, errDamaged)
	}
	return x, h.extent, nil
}

// find returns the key's first rows whose order is no higher than most, up to the limit.
func (x *sealedIndex) find(k key, most int64, limit int) (found []row, _ error) {
	first := row{k, most, math.MaxUint32, math.MaxUint32}
	firstIn := func(rows []byte) int {
		return sort.Search(len(rows)/rowBytes, func(i int) bool { return compareRows(decodeRow(rows[i*rowBytes:]), first) >= 0 })
	}
	f, err := os.Open(x.path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var buffer [fenceRows * rowBytes]byte
	for at := max(0, firstIn(x.fences)-1) * fenceRows; at < x.rows; at += fenceRows {
		rows := buffer[:min(fenceRows, x.rows-at)*rowBytes]
		if _, err := f.ReadAt(rows, x.start+int64(at)*rowBytes); err != nil {
			return nil, fmt.Errorf("read %s: %w", x.path, err)
		}
		for rows = rows[firstIn(rows)*rowBytes:]; len(rows) > 0; rows = rows[rowBytes:] {
			r := decodeRow(rows)
			if r.key != k || len(found) == limit {
				return found, nil
			}
			found = append(found, r)
		}
	}
	return found, nil
}
