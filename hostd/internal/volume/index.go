package volume

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"syscall"

	"go.etcd.io/bbolt"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// The stored format. Numbers in keys are big-endian, so that they sort.
var (
	settingsBucket    = []byte("settings")
	nodesBucket       = []byte("nodes")    // number: fileop.Attr, parent, target
	namesBucket       = []byte("names")    // directory and name: number, type
	orphansBucket     = []byte("orphans")  // number: nothing
	lastResultsBucket = []byte("receipts") // session: time, fileop.Result
	blocksBucket      = []byte("blocks")   // number and block: pieces
	segmentsBucket    = []byte("segments") // position: segmentUse
	lossesBucket      = []byte("losses")   // a generation's start: the last position that it took over
	locksBucket       = []byte("locks")    // session: ticket, fileop.Locks

	// storedBuckets are in the store too. There a record's key begins with its bucket's place in this list.
	storedBuckets = [][]byte{settingsBucket, nodesBucket, namesBucket, orphansBucket, lastResultsBucket, blocksBucket, segmentsBucket, lossesBucket, locksBucket}

	maxBytesKey = []byte("max_bytes")
	ticketKey   = []byte("ticket") // the last one that was given out
)

// These buckets are only the home's.
var (
	changedBucket   = []byte("changed")   // the key of each record that has changed in the open segment: nothing
	sealedBucket    = []byte("sealed")    // position: the records of a segment that is not stored yet
	progressBucket  = []byte("progress")  // one of the keys below: a number
	condemnedBucket = []byte("condemned") // the key of an object: since when it is garbage, and its size

	storedKey          = []byte("stored")
	checkpointKey      = []byte("checkpoint")
	checkpointBytesKey = []byte("checkpoint_bytes")
	logBytesKey        = []byte("log_bytes") // the size of the segments since the checkpoint
	condemnedKey       = []byte("condemned") // the checkpoint plus the newest position, when garbage was last looked for
)

const permissions = 0o7777

// node is the record of a file.
type node struct {
	fileop.Attr
	parent uint64 // of a directory
	target string // of a symbolic link
}

// index is one transaction on a volume's records.
type index struct {
	*bbolt.Tx
	now int64
	// err is the first failure to write, which fails the transaction.
	err error
	// These say how to update the volume's counters once the transaction is committed.
	changed           bool
	added, grown      int64
	orphaned, adopted []uint64
}

func number(n uint64) []byte { return binary.BigEndian.AppendUint64(nil, n) }

func nameKey(dir uint64, name string) []byte { return append(number(dir), name...) }

func (x *index) makeRoot() {
	root := x.newNode(syscall.S_IFDIR|0o777, 0, 0)
	root.Links, root.parent = 2, fileop.Root
	x.putNode(root)
}

// write changes a record, or deletes it if value is nil. The change does not go to the store.
func (x *index) write(bucket, key, value []byte) {
	if value == nil {
		x.err = cmp.Or(x.err, x.Bucket(bucket).Delete(key))
	} else {
		x.err = cmp.Or(x.err, x.Bucket(bucket).Put(key, value))
	}
}

// put is write for a record that goes to the store with the open segment.
func (x *index) put(bucket, key, value []byte) {
	place := slices.IndexFunc(storedBuckets, func(name []byte) bool { return bytes.Equal(name, bucket) })
	x.write(bucket, key, value)
	x.write(changedBucket, append([]byte{byte(place)}, key...), []byte{})
	x.changed = true
}

func (x *index) delete(bucket, key []byte) { x.put(bucket, key, nil) }

// get returns a record that is one number, or 0.
func (x *index) get(bucket, key []byte) uint64 {
	if value := x.Bucket(bucket).Get(key); len(value) == 8 {
		return binary.BigEndian.Uint64(value)
	}
	return 0
}

func (x *index) newNode(mode, uid, gid uint32) node {
	id, err := x.Bucket(nodesBucket).NextSequence()
	x.err = cmp.Or(x.err, err)
	return node{Attr: fileop.Attr{Node: id, Mode: mode, UID: uid, GID: gid, Atime: x.now, Mtime: x.now, Ctime: x.now}}
}

// putNode stores a file's record, with Ctime set to now.
func (x *index) putNode(n node) node {
	n.Ctime = x.now
	x.put(nodesBucket, number(n.Node), n.encode())
	return n
}

func (n node) encode() []byte {
	return slices.Concat(fileop.AppendFixed(nil, n.Attr), number(n.parent), []byte(n.target))
}

func (x *index) node(id uint64) (node, error) {
	value := x.Bucket(nodesBucket).Get(number(id))
	if value == nil {
		return node{}, syscall.ESTALE
	}
	return decodeNode(value)
}

func decodeNode(value []byte) (node, error) {
	attr, rest, err := fileop.CutFixed[fileop.Attr](value)
	if err != nil || len(rest) < 8 {
		return node{}, errors.New("the record of a file is damaged")
	}
	return node{attr, binary.BigEndian.Uint64(rest), string(rest[8:])}, nil
}

func (x *index) directory(id uint64) (node, error) {
	n, err := x.node(id)
	if err == nil && !n.Is(syscall.S_IFDIR) {
		err = syscall.ENOTDIR
	}
	return n, err
}

// regular returns a file that can hold bytes.
func (x *index) regular(id uint64) (node, error) {
	n, err := x.node(id)
	if err == nil && n.Is(syscall.S_IFDIR) {
		err = syscall.EISDIR
	} else if err == nil && !n.Is(syscall.S_IFREG) {
		err = syscall.EINVAL
	}
	return n, err
}

func (x *index) lookup(dir uint64, name string) (node, error) {
	switch _, err := x.directory(dir); {
	case err != nil:
		return node{}, err
	case len(name) > fileop.MaxName:
		return node{}, syscall.ENAMETOOLONG
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return node{}, syscall.EINVAL
	}
	value := x.Bucket(namesBucket).Get(nameKey(dir, name))
	if value == nil {
		return node{}, syscall.ENOENT
	}
	return x.node(binary.BigEndian.Uint64(value))
}

// list returns up to limit entries whose names sort after the given one.
func (x *index) list(dir uint64, after string, limit int) (entries []fileop.Entry) {
	c, prefix := x.Bucket(namesBucket).Cursor(), number(dir)
	for k, value := c.Seek(nameKey(dir, after+"\x00")); len(entries) < limit && bytes.HasPrefix(k, prefix); k, value = c.Next() {
		entries = append(entries, fileop.Entry{Node: binary.BigEndian.Uint64(value), Kind: binary.BigEndian.Uint32(value[8:]), Name: string(k[len(prefix):])})
	}
	return entries
}

func (x *index) orphans() (ids []uint64) {
	c := x.Bucket(orphansBucket).Cursor()
	for k, _ := c.First(); k != nil; k, _ = c.Next() {
		ids = append(ids, binary.BigEndian.Uint64(k))
	}
	return ids
}

// touch notes that a directory has gained (1) or lost (-1) a name for the file.
func (x *index) touch(dir uint64, n node, delta int) {
	d, err := x.node(dir)
	x.err = cmp.Or(x.err, err)
	if d.Mtime = x.now; n.Is(syscall.S_IFDIR) {
		d.Links = uint32(int(d.Links) + delta)
	}
	x.putNode(d)
	x.added += int64(delta)
}

func (x *index) addName(dir uint64, name string, n node) node {
	x.put(namesBucket, nameKey(dir, name), binary.BigEndian.AppendUint32(number(n.Node), n.Mode&syscall.S_IFMT))
	x.touch(dir, n, 1)
	if n.Links++; n.Is(syscall.S_IFDIR) {
		n.parent = dir
	}
	return x.putNode(n)
}

func (x *index) dropName(dir uint64, name string, n node) node {
	x.delete(namesBucket, nameKey(dir, name))
	x.touch(dir, n, -1)
	n.Links--
	return n
}

func (x *index) checkFree(dir uint64, name string) error {
	switch _, err := x.lookup(dir, name); {
	case err == nil:
		return syscall.EEXIST
	case errors.Is(err, syscall.ENOENT):
		return nil
	default:
		return err
	}
}

func (x *index) make(dir uint64, name string, mode, uid, gid uint32, target string) (node, error) {
	if err := x.checkFree(dir, name); err != nil {
		return node{}, err
	}
	n := x.newNode(mode&(syscall.S_IFMT|permissions), uid, gid)
	switch mode & syscall.S_IFMT {
	case syscall.S_IFDIR:
		n.Links = 1 // its "."
	case syscall.S_IFLNK:
		if target == "" || len(target) > fileop.MaxTarget || strings.Contains(target, "\x00") {
			return n, syscall.EINVAL
		}
		n.target, n.Size = target, int64(len(target))
	case syscall.S_IFREG, syscall.S_IFIFO, syscall.S_IFSOCK:
	default:
		return n, syscall.EPERM
	}
	if d, _ := x.node(dir); d.Mode&syscall.S_ISGID != 0 {
		if n.GID = d.GID; n.Is(syscall.S_IFDIR) {
			n.Mode |= syscall.S_ISGID
		}
	}
	return x.addName(dir, name, n), nil
}

func (x *index) link(dir uint64, name string, id uint64) (node, error) {
	n, err := x.node(id)
	switch err = cmp.Or(err, x.checkFree(dir, name)); {
	case err != nil:
		return n, err
	case n.Is(syscall.S_IFDIR):
		return n, syscall.EPERM
	case n.Links == 0:
		x.delete(orphansBucket, number(id))
		x.adopted, x.added = append(x.adopted, id), x.added-1
	}
	return x.addName(dir, name, n), nil
}

// orphan stores a regular file that has no name.
func (x *index) orphan(n node) {
	x.putNode(n)
	x.put(orphansBucket, number(n.Node), []byte{})
	x.orphaned, x.added = append(x.orphaned, n.Node), x.added+1
}

func (x *index) remove(dir uint64, name string, directory bool) error {
	n, err := x.lookup(dir, name)
	switch {
	case err != nil:
		return err
	case directory && !n.Is(syscall.S_IFDIR):
		return syscall.ENOTDIR
	case !directory && n.Is(syscall.S_IFDIR):
		return syscall.EISDIR
	case directory && len(x.list(n.Node, "", 1)) > 0:
		return syscall.ENOTEMPTY
	}
	switch n = x.dropName(dir, name, n); {
	case n.Links > 0 && !directory:
		x.putNode(n)
	case n.Is(syscall.S_IFREG):
		x.orphan(n)
	default:
		x.delete(nodesBucket, number(n.Node))
	}
	return nil
}

func (x *index) rename(dir uint64, name string, newDir uint64, newName string, replace bool) error {
	n, err := x.lookup(dir, name)
	if err != nil {
		return err
	}
	for id := newDir; n.Is(syscall.S_IFDIR) && id != fileop.Root; {
		d, err := x.directory(id)
		if err != nil {
			return err
		} else if id == n.Node {
			return syscall.EINVAL
		}
		id = d.parent
	}
	switch old, err := x.lookup(newDir, newName); {
	case errors.Is(err, syscall.ENOENT):
	case err != nil:
		return err
	case !replace:
		return syscall.EEXIST
	case old.Node == n.Node:
		return nil
	default:
		if err := x.remove(newDir, newName, n.Is(syscall.S_IFDIR)); err != nil {
			return err
		}
	}
	x.addName(newDir, newName, x.dropName(dir, name, n))
	return nil
}

func (x *index) setAttr(a fileop.Args) (node, error) {
	n, err := x.node(a.Node)
	if err != nil {
		return n, err
	}
	if a.Flags&fileop.SetMode != 0 {
		n.Mode = n.Mode&syscall.S_IFMT | a.Mode&permissions
	}
	if a.Flags&fileop.SetUID != 0 {
		n.UID = a.UID
	}
	if a.Flags&fileop.SetGID != 0 {
		n.GID = a.GID
	}
	if a.Flags&fileop.SetAtime != 0 {
		n.Atime = a.Atime
	}
	if a.Flags&fileop.SetMtime != 0 {
		n.Mtime = a.Mtime
	}
	return x.putNode(n), nil
}
