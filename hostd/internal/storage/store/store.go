// Package store keeps named, immutable objects in S3 or in a shared directory.
//
// Every error wraps rpc.Damaged, if the store answered and the object is missing or of the wrong
// length, or rpc.Unavailable, if the store did not answer or is not the cluster's.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ErrNotFound means that the store answered, and has no such object.
var ErrNotFound = rpc.Errorf(rpc.Damaged, "the object is missing from the store")

var errLength = rpc.Errorf(rpc.Damaged, "the object in the store has the wrong length")

const (
	// transferTimeout bounds one request for a whole object or for a page of a listing.
	transferTimeout = 2 * time.Minute
	parallelDeletes = 16
	// DeleteBatch is how many objects are deleted after each CheckMayDelete. It is the most that S3 takes in one request.
	DeleteBatch = 1000
)

// Object is an entry of a listing.
type Object = ledger.Object

// backend is one kind of store. A key is a name, or a folder, a slash and a name.
type backend interface {
	put(ctx context.Context, key string, data []byte) error
	// create stores one of the store's own records, unless it is there.
	create(ctx context.Context, key string, data []byte) error
	get(ctx context.Context, key string, maxBytes int64) ([]byte, error)
	readAt(ctx context.Context, key string, p []byte, off int64) error
	// listPage continues a listing from a token that it gave, or from "". It gives no token after the last page.
	listPage(ctx context.Context, prefix, token string) (_ []Object, next string, _ error)
	remove(ctx context.Context, key string) error
	// removeMany deletes as many as it can with one request, and returns the others. It fails only if the store asks for patience.
	removeMany(ctx context.Context, objects []Object) (left []Object, _ error)
	// location is the store's address, by which hosts compare their stores.
	location() string
	nearlyFull(ctx context.Context) bool
}

// list returns all pages of a listing.
func list(ctx context.Context, b backend, prefix string) (all []Object, _ error) {
	for token := ""; ; {
		page, next, err := b.listPage(ctx, prefix, token)
		if all, token = append(all, page...), next; err != nil || next == "" {
			return all, err
		}
	}
}

// Store is an open store. Each method makes one attempt; see Retry.
type Store struct {
	backend           backend
	url               string
	outageLimit       time.Duration
	fetched, uploaded atomic.Int64
	known             knownStatus
}

// Open prepares the store at an absolute directory or at s3://bucket/prefix, without reaching it.
// Retry gives up on an outage after outageLimit.
func Open(ctx context.Context, url string, outageLimit time.Duration) (*Store, error) {
	s := &Store{url: url, outageLimit: outageLimit}
	switch location, isS3 := strings.CutPrefix(url, "s3://"); {
	case isS3:
		b, err := openBucket(ctx, location)
		if err != nil {
			return nil, rpc.Errorf(rpc.Invalid, "store %q: %v", url, err)
		}
		s.backend = b
	case filepath.IsAbs(url):
		s.backend = newMount(filepath.Clean(url), max(outageLimit, recordTimeout))
	default:
		return nil, rpc.Errorf(rpc.Invalid, "store %q is neither an absolute directory nor s3://bucket/prefix", url)
	}
	s.known.status.Location = s.backend.location()
	return s, nil
}

// Put stores an object whole or not at all. Once it returns, the object survives a power loss.
func (s *Store) Put(ctx context.Context, key string, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	if err := s.CheckAgain(ctx); err != nil {
		return err
	}
	// Checking alongside the write adds nothing to its time.
	var check errgroup.Group
	check.Go(func() error { return s.checkIdentity(ctx) })
	err := s.backend.put(ctx, key, data)
	s.noteWrite(err)
	if err := cmp.Or(check.Wait(), s.wrap("write", key, err)); err != nil {
		return err
	}
	s.uploaded.Add(int64(len(data)))
	return nil
}

// Get reads a whole object of at most maxBytes.
func (s *Store) Get(ctx context.Context, key string, maxBytes int64) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	data, err := s.backend.get(ctx, key, maxBytes)
	s.fetched.Add(int64(len(data)))
	return data, s.readError(ctx, key, err)
}

// ReadAt fills p from an object.
func (s *Store) ReadAt(ctx context.Context, key string, p []byte, off int64) error {
	ctx, cancel := context.WithTimeout(ctx, s.attemptTimeout())
	defer cancel()
	if err := s.backend.readAt(ctx, key, p, off); err != nil {
		return s.readError(ctx, key, err)
	}
	s.fetched.Add(int64(len(p)))
	return nil
}

// readError wraps a read's error. A missing object counts as missing only if this is the cluster's store, and otherwise as
// an outage.
func (s *Store) readError(ctx context.Context, key string, err error) error {
	if errors.Is(err, ErrNotFound) {
		if err := s.checkIdentity(ctx); err != nil {
			return err
		}
	}
	return s.wrap("read", key, err)
}

// List returns the objects of one folder whose keys start with prefix, partial ones included.
func (s *Store) List(ctx context.Context, prefix string) ([]Object, error) {
	objects, err := s.ListUnchecked(ctx, prefix)
	if err != nil {
		return nil, err
	} else if len(objects) == 0 {
		return nil, s.checkIdentity(ctx)
	}
	return objects, s.CheckAgain(ctx)
}

// ListUnchecked is List for a store that need not be the cluster's.
func (s *Store) ListUnchecked(ctx context.Context, prefix string) ([]Object, error) {
	objects, err := list(ctx, s.backend, prefix)
	return objects, s.wrap("list", prefix, err)
}

// Walk is ListUnchecked for a folder that may be very large. It waits out an outage at each page.
func (s *Store) Walk(ctx context.Context, prefix string, visit func([]Object)) error {
	for token := ""; ; {
		if err := s.Persist(ctx, func() error {
			page, next, err := s.backend.listPage(ctx, prefix, token)
			if err == nil {
				token = next
				visit(page)
			}
			return s.wrap("list", prefix, err)
		}); err != nil || token == "" {
			return err
		}
	}
}

// Delete removes objects, in any order. Missing ones are ignored. It fails as CheckMayDelete does.
func (s *Store) Delete(ctx context.Context, objects []Object) error {
	for batch := range slices.Chunk(objects, DeleteBatch) {
		if err := s.CheckMayDelete(ctx); err != nil {
			return err
		}
		if err := s.remove(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) remove(ctx context.Context, objects []Object) error {
	if err := s.Persist(ctx, func() (err error) {
		objects, err = s.backend.removeMany(ctx, objects)
		return s.wrap("delete", "objects", err)
	}); err != nil {
		return err
	}
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelDeletes)
	for _, o := range objects {
		g.Go(func() error {
			return s.Retry(ctx, func(ctx context.Context) error {
				return s.wrap("delete", o.Key, s.backend.remove(ctx, o.Key))
			})
		})
	}
	return g.Wait()
}

// SharesFileSystem reports whether the store is a directory on the file system of dir. It fails if the store does not answer.
func (s *Store) SharesFileSystem(ctx context.Context, dir string) (bool, error) {
	m, ok := s.backend.(*mount)
	if !ok {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	same, err := call(ctx, m, ".", func() (bool, error) {
		var own, other unix.Stat_t
		return unix.Stat(m.location(), &own) == nil && unix.Stat(dir, &other) == nil && own.Dev == other.Dev, nil
	})
	return same, s.wrap("look at", "the directory", err)
}

// FetchedBytes counts the bytes read since Open.
func (s *Store) FetchedBytes() int64 { return s.fetched.Load() }

// UploadedBytes counts the bytes written since Open.
func (s *Store) UploadedBytes() int64 { return s.uploaded.Load() }

// OutageLimit is how long Retry waits out an outage.
func (s *Store) OutageLimit() time.Duration { return s.outageLimit }

func (s *Store) wrap(action, key string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, rpc.Damaged):
		return fmt.Errorf("%s %s: %w", action, key, err)
	case errors.Is(err, rpc.Conflict):
		return rpc.Errorf(rpc.Conflict, "the store %s is refused: %v", s.url, err)
	}
	outage := rpc.Errorf(rpc.Unavailable, "%s %s in the store %s: %v", action, key, s.url, err)
	if throttled(err) {
		return throttledError{outage}
	}
	return outage
}

type throttledError struct{ error }

func (e throttledError) Unwrap() error { return e.error }

// IsThrottled reports whether the store has refused a request because it gets too many. Such an error is rpc.Unavailable too.
func IsThrottled(err error) bool { return errors.As(err, new(throttledError)) }

// fullFor is how long a store counts as full after it has refused a write for lack of room.
const fullFor = time.Minute

// fullBelow is the free space under which a directory on a file system of that size counts as full.
func fullBelow(totalBytes uint64) uint64 { return min(totalBytes/10, 16<<30) }

func (d directory) nearlyFull() bool {
	var fs unix.Statfs_t
	if unix.Statfs(string(d), &fs) != nil {
		return false
	}
	return fs.Bavail*uint64(fs.Bsize) < fullBelow(fs.Blocks*uint64(fs.Bsize))
}

// S3 has no way to ask for the room that is left.
func (*bucket) nearlyFull(context.Context) bool { return false }

// noRoomCodes are how MinIO and Ceph refuse a write to a full disk or past a quota.
var noRoomCodes = []string{"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"}

// noteWrite remembers a write that failed for lack of room.
func (s *Store) noteWrite(err error) {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || slices.Contains(noRoomCodes, errorCode(err)) {
		s.known.mu.Lock()
		defer s.known.mu.Unlock()
		s.known.refusedAt = time.Now()
	}
}
