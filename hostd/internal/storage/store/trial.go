package store

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/await"
)

// ErrUnconditional is Try's finding for a server that says that it has no conditional writes. Warren uses it all the same.
var ErrUnconditional = errors.New("the server has no conditional writes")

// Outcome is what came of one kind of operation in Try.
type Outcome struct {
	Operation string
	// Detail says what worked, if Err is nil.
	Detail string
	Err    error
}

const (
	trialFolder = "objects/"
	trialLarge  = trialFolder + "large"
	// trialBytes is about the size of a layer's pack.
	trialBytes = 8 << 20
	// trialPageSize makes a listing of a few objects take several pages.
	trialPageSize = 2
)

var trialSmall = []string{trialFolder + "small-1", trialFolder + "small-2", trialFolder + "small-3"}

// trial is a store of its own, in a new folder of the store that is being tried.
type trial struct {
	backend
	large []byte
	// mayHaveData is set once a write has not been refused.
	mayHaveData bool
}

// Try makes every kind of request that Warren needs of the store at url. It works in a new folder there, which it removes, and
// neither reads nor writes anything else. It leaves out the operations that an earlier failure makes pointless.
func Try(ctx context.Context, url string) []Outcome {
	if _, err := Open(ctx, url, 0); err != nil {
		return []Outcome{{Operation: "open", Err: err}}
	}
	s, err := Open(ctx, strings.TrimRight(url, "/")+"/warren-doctor-"+strings.ToLower(rand.Text()), 0)
	if err != nil {
		return []Outcome{{Operation: "open", Err: err}}
	}
	return try(ctx, s.backend)
}

func try(ctx context.Context, b backend) []Outcome {
	t := &trial{backend: b, large: make([]byte, trialBytes)}
	_, _ = rand.Read(t.large)
	_, isDirectory := b.(*mount)
	if b, ok := b.(*bucket); ok {
		b.pageSize = trialPageSize
	}
	// The first request fails for the same reasons as all others would, unless it lacks a permission of its own.
	first := Outcome{Operation: "reach", Err: attempt(ctx, recordTimeout, t.reach)}
	first.Detail = t.describe()
	outcomes := []Outcome{first}
	if first.Err != nil && errorCode(first.Err) != "AccessDenied" {
		return outcomes
	}
	for _, step := range []struct {
		operation, detail string
		run               func(context.Context) error
		neededLater       bool
	}{
		{"create", "a conditional write does not replace an object", t.createTwice, isDirectory},
		{"write", "an object of 8 MiB, and small ones", t.write, true},
		{"read", "an object comes back as it was written", t.read, false},
		{"read range", "a range comes back alone, and one past the end is noticed", t.readRanges, false},
		{"list", "new objects are listed at once, with their sizes", t.listAll, false},
		{"overwrite", "a read sees the new content at once", t.overwrite, false},
		{"delete", "reads and listings see a delete at once", t.deleteOne, false},
	} {
		err := attempt(ctx, transferTimeout, step.run)
		outcomes = append(outcomes, Outcome{step.operation, step.detail, err})
		if err != nil && (step.neededLater || ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded)) {
			break
		}
	}
	if !t.mayHaveData {
		return outcomes
	}
	err := attempt(context.WithoutCancel(ctx), 3*recordTimeout, t.cleanUp)
	if err != nil {
		err = fmt.Errorf("objects may be left in %s: %w", t.location(), err)
	}
	return append(outcomes, Outcome{"clean up", "nothing is left", err})
}

// attempt runs a step, and repeats it while the server asks for patience. Google does if an object is written twice in a second.
func attempt(ctx context.Context, limit time.Duration, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for {
		if err := step(ctx); errorCode(err) != "SlowDown" || !await.Sleep(ctx, time.Second) {
			return err
		}
	}
}

func (t *trial) describe() string {
	b, ok := t.backend.(*bucket)
	if !ok {
		return t.location()
	}
	r, style := b.currentRoute(), "virtual-host"
	if r.pathStyle {
		style = "path-style"
	}
	return fmt.Sprintf("%s, in region %s, with %s addresses", t.location(), r.region, style)
}

func (t *trial) reach(ctx context.Context) error {
	if m, ok := t.backend.(*mount); ok {
		// Making the store's own directory would leave something behind, and hide a share that is not mounted.
		if _, err := call(ctx, m, "..", func() (os.FileInfo, error) { return os.Stat(filepath.Dir(m.location())) }); err != nil {
			return err
		}
	}
	return t.wantMissing(ctx, OwnerKey)
}

func (t *trial) wantMissing(ctx context.Context, key string) error {
	switch _, err := t.get(ctx, key, trialBytes); {
	case err == nil:
		return errors.New("an object that should be missing can be read")
	case !errors.Is(err, ErrNotFound):
		return fmt.Errorf("read a missing object: %w", err)
	}
	return nil
}

func (t *trial) want(ctx context.Context, key string, data []byte) error {
	got, err := t.get(ctx, key, 2*trialBytes)
	if err == nil && !bytes.Equal(got, data) {
		return errors.New("a read returned other bytes than were last written")
	}
	return err
}

// wrote notes the outcome of a write, and returns it.
func (t *trial) wrote(err error) error {
	t.mayHaveData = t.mayHaveData || errorCode(err) == ""
	return err
}

func (t *trial) createTwice(ctx context.Context) error {
	for _, content := range []string{"first", "second"} {
		if err := t.wrote(t.create(ctx, OwnerKey, []byte(content))); err != nil {
			return err
		}
	}
	got, err := t.get(ctx, OwnerKey, maxRecordBytes)
	if err == nil && string(got) == "second" {
		return ErrUnconditional
	}
	return err
}

func (t *trial) write(ctx context.Context) error {
	for _, key := range trialSmall {
		if err := t.wrote(t.put(ctx, key, []byte(key))); err != nil {
			return err
		}
	}
	return t.put(ctx, trialLarge, t.large)
}

func (t *trial) read(ctx context.Context) error { return t.want(ctx, trialLarge, t.large) }

func (t *trial) readRanges(ctx context.Context) error {
	const off = trialBytes/2 + 1
	p := make([]byte, 64<<10)
	if err := t.readAt(ctx, trialLarge, p, off); errors.Is(err, errLength) || err == nil && !bytes.HasPrefix(t.large[off:], p) {
		return errors.New("the reply is not the range that was asked for")
	} else if err != nil {
		return err
	}
	if err := t.readAt(ctx, trialLarge, p, trialBytes); err == nil {
		return errors.New("a range past an object's end returned data")
	} else if !errors.Is(err, errLength) {
		return err
	}
	return nil
}

func (t *trial) wantListing(ctx context.Context, prefix string, small []string, want ...Object) error {
	for _, key := range small {
		want = append(want, Object{Key: key, Bytes: int64(len(key))})
	}
	got, err := list(ctx, t.backend, prefix)
	slices.SortFunc(got, func(a, b Object) int { return strings.Compare(a.Key, b.Key) })
	if err == nil && !slices.Equal(got, want) {
		return fmt.Errorf("the listing has %v, and should have %v", got, want)
	}
	return err
}

func (t *trial) listAll(ctx context.Context) error {
	return t.wantListing(ctx, trialFolder, trialSmall, Object{Key: trialLarge, Bytes: trialBytes})
}

func (t *trial) overwrite(ctx context.Context) error {
	data := []byte("replaced")
	if err := t.put(ctx, trialLarge, data); err != nil {
		return err
	}
	return t.want(ctx, trialLarge, data)
}

func (t *trial) deleteOne(ctx context.Context) error {
	for range 2 { // deleting what is missing must succeed too
		if err := t.remove(ctx, trialSmall[0]); err != nil {
			return err
		}
	}
	if err := t.wantMissing(ctx, trialSmall[0]); err != nil {
		return err
	}
	return t.wantListing(ctx, trialFolder+"small", trialSmall[1:])
}

func (t *trial) cleanUp(ctx context.Context) error {
	if m, ok := t.backend.(*mount); ok {
		return m.do(ctx, ".", func() error { return os.RemoveAll(m.location()) })
	}
	keys := append([]string{OwnerKey, trialLarge}, trialSmall...)
	probes, _ := list(ctx, t.backend, probeKey) // an interrupted create leaves one
	for _, o := range probes {
		if IsRecord(o.Key) {
			keys = append(keys, o.Key)
		}
	}
	for _, key := range keys {
		if err := t.remove(ctx, key); err != nil {
			return err
		}
	}
	return nil
}
