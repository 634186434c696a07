package volume

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// In format version 1, a volume was a directory on its home: an index with fewer buckets, a file for
// the bytes of each file, and a note of each session's last append.
//
// Importing one copies only its index. Its files then count as one segment, which is read where it is
// and which compaction empties. So the volume is served while it is uploaded.
const (
	legacySegment = 0
	// legacyImported is the version that an import gives the directory, so that no earlier release changes it again.
	legacyImported = 2
	// legacyLockWait outlasts the time that a home of an earlier release takes to let go of a shared directory.
	legacyLockWait = 6 * time.Second
)

var legacyVersionKey = []byte("version")

func legacyDataPath(dir string, id uint64) string {
	return filepath.Join(dir, "data", strconv.FormatUint(id, 10))
}

func hasLegacy(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, indexFile))
	return err == nil
}

// removeLegacy removes the index first, so that a part of the directory never passes for the whole.
func removeLegacy(dir string) error {
	if err := removeFile(filepath.Join(dir, indexFile)); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(dir), os.RemoveAll(dir+".deleted"))
}

func (x *index) importing() bool { return x.segmentUse(legacySegment).Live > 0 }

// importLegacy fills an empty index.
func (v *volume) importLegacy() error {
	if err := atomicfile.Write(filepath.Join(v.legacyDir, "home"), []byte(v.claim.Host), 0o600); err != nil {
		return err
	}
	db, err := bbolt.Open(filepath.Join(v.legacyDir, indexFile), 0o600, &bbolt.Options{Timeout: legacyLockWait})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return rpc.Errorf(rpc.Unavailable, "another host still has the volume open")
	} else if err != nil {
		return err
	}
	defer db.Close()
	err = db.Update(func(tx *bbolt.Tx) error {
		old := &index{Tx: tx}
		if tx.Bucket(settingsBucket) == nil {
			return rpc.Errorf(rpc.Damaged, "the index in %s is empty", v.legacyDir)
		} else if version := old.get(settingsBucket, legacyVersionKey); version != 1 && version != legacyImported {
			return rpc.Errorf(rpc.Damaged, "the volume has format version %d, and this release reads 1", version)
		}
		return tx.Bucket(settingsBucket).Put(legacyVersionKey, number(legacyImported))
	})
	if err != nil {
		return err
	}
	return db.View(func(tx *bbolt.Tx) error {
		for _, name := range [][]byte{settingsBucket, nodesBucket, namesBucket, orphansBucket, lastResultsBucket} {
			if err := v.importBucket(tx, name); err != nil {
				return err
			}
		}
		_, err := v.transact(func(x *index) error {
			return errors.Join(x.Bucket(nodesBucket).SetSequence(tx.Bucket(nodesBucket).Sequence()), importAppends(x, v.legacyDir))
		})
		return errors.Join(err, syncFileSystem(v.legacyDir))
	})
}

func (v *volume) importBucket(from *bbolt.Tx, name []byte) (err error) {
	c := from.Bucket(name).Cursor()
	for k, value := c.First(); k != nil && err == nil; {
		_, err = v.transact(func(x *index) error {
			for n := 0; k != nil && n < scanPage; n++ {
				x.write(name, k, append([]byte{}, value...))
				if string(name) == string(nodesBucket) {
					if err := importFile(x, v.legacyDir, value); err != nil {
						return err
					}
				}
				k, value = c.Next()
			}
			return nil
		})
	}
	return err
}

// importFile completes a record from the file with its bytes, which has its size and times.
func importFile(x *index, legacyDir string, record []byte) error {
	n, err := decodeNode(record)
	if err != nil || !n.Is(syscall.S_IFREG) {
		return err
	}
	f, err := os.Open(legacyDataPath(legacyDir, n.Node))
	if errors.Is(err, os.ErrNotExist) {
		return nil // it never had bytes
	} else if err != nil {
		return err
	}
	defer f.Close()
	var st unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &st); err != nil {
		return os.NewSyscallError("stat", err)
	}
	n.Size, n.Mtime, n.Ctime = st.Size, st.Mtim.Nano(), max(n.Ctime, st.Ctim.Nano())
	x.write(nodesBucket, number(n.Node), n.encode())
	use := x.segmentUse(legacySegment)
	for at := int64(0); at < n.Size; {
		if at, err = f.Seek(at, unix.SEEK_DATA); errors.Is(err, syscall.ENXIO) {
			break // the rest is a hole
		} else if err != nil {
			return err
		}
		from := uint32(at % blockBytes)
		p := piece{Start: from, Length: uint32(min(blockBytes-int64(from), n.Size-at)), Segment: legacySegment, Offset: from}
		x.write(blocksBucket, block{n.Node, uint64(at / blockBytes)}.key(), encodePieces([]piece{p}))
		use.Live, at = use.Live+int64(p.Length), at+int64(p.Length)
	}
	x.write(segmentsBucket, number(legacySegment), use.encode())
	return nil
}

// importAppends records each session's last append as its last result. One that a crash interrupted was the volume's last
// change, so the file's size tells how much of it happened.
func importAppends(x *index, legacyDir string) error {
	dir := filepath.Join(legacyDir, "appends")
	files, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, f := range files {
		text, err := os.ReadFile(filepath.Join(dir, f.Name()))
		if err != nil {
			return err
		}
		var note struct {
			ID, Node      uint64
			Offset, Bytes int64
			Done          bool
		}
		if json.Unmarshal(text, &note) == nil && !note.Done {
			n, _ := x.node(note.Node) // a file that is gone has no bytes
			note.Bytes = min(max(n.Size-note.Offset, 0), note.Bytes)
		}
		if last, _ := x.lastResult(f.Name()); note.Bytes > 0 && note.ID > last.ID {
			x.write(lastResultsBucket, []byte(f.Name()), encodeLastResult(x.now, fileop.Result{ID: note.ID, N: note.Bytes}))
		}
	}
	return nil
}

// syncFileSystem makes the sizes that an import has recorded survive a loss of power.
func syncFileSystem(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(f.Fd())))
}

// finishImport removes the directory of version 1 once the store has all that was in it.
func (v *volume) finishImport(ctx context.Context) error {
	if _, err := os.Stat(v.legacyDir); err != nil {
		return nil //nolint:nilerr // there is none
	}
	var importing bool
	if err := v.view(func(x *index) error { importing = x.importing(); return nil }); err != nil || importing {
		return err
	}
	if err := v.sync(ctx); err != nil {
		return err
	}
	if err := v.log.MarkWhole(ctx); err != nil {
		return err
	}
	if err := v.log.Objects.CheckMayDelete(ctx); err != nil {
		return err
	}
	return removeLegacy(v.legacyDir)
}
