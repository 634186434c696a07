package launch

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

const (
	// loadFailureKeptFor is how long a host is not asked again for a capture that it failed to load,
	// and how long it waits between two new captures of one template or image.
	loadFailureKeptFor = time.Hour
	// maxCapturesOfAClass bounds the captures that one build or image has for one class of host.
	maxCapturesOfAClass = 4
)

// LoadFailures remembers which captures of templates and images each host's VMM has refused.
// Placement passes such a host over as if it were of another class, so that it gets a capture of its
// own. A new leader learns the same again, from one failed load each.
type LoadFailures struct {
	mu     sync.Mutex
	failed map[captureOnHost]loadFailure
	// swept is when old failures were last deleted.
	swept time.Time
	// recaptured holds when a host made a capture because it could load none.
	recaptured map[captureOnHost]time.Time
}

type captureOnHost struct{ capture, host string }

type loadFailure struct {
	err error
	at  time.Time
}

func isRecent(at time.Time) bool { return time.Since(at) < loadFailureKeptFor }

// Add records that the host failed to load the capture.
func (f *LoadFailures) Add(capture, host string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.failed == nil {
		f.failed = map[captureOnHost]loadFailure{}
	}
	if !isRecent(f.swept) {
		maps.DeleteFunc(f.failed, func(_ captureOnHost, old loadFailure) bool { return !isRecent(old.at) })
		f.swept = time.Now()
	}
	f.failed[captureOnHost{capture, host}] = loadFailure{err, time.Now()}
}

// Has reports whether the host has lately failed to load the capture.
func (f *LoadFailures) Has(capture, host string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	failure, ok := f.failed[captureOnHost{capture, host}]
	return ok && isRecent(failure.at)
}

// MayCapture reports whether a host that can restore none of the captures may make one more.
func (f *LoadFailures) MayCapture(captures []state.Capture, h fleet.Status) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	ofClass := 0
	for _, c := range captures {
		if isRecent(f.recaptured[captureOnHost{c.ID, h.ID}]) {
			return false // it cannot load its own, so another would not help
		}
		if c.Class == h.Class {
			ofClass++
		}
	}
	return ofClass < maxCapturesOfAClass
}

// NoteCapture records that the host has added a capture to earlier ones.
func (f *LoadFailures) NoteCapture(earlier []state.Capture, c state.Capture, host string) {
	if !slices.ContainsFunc(earlier, func(e state.Capture) bool { return e.Class == c.Class }) {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.recaptured == nil {
		f.recaptured = map[captureOnHost]time.Time{}
	}
	maps.DeleteFunc(f.recaptured, func(_ captureOnHost, at time.Time) bool { return !isRecent(at) })
	f.recaptured[captureOnHost{c.ID, host}] = time.Now()
}

// GiveUp is for captures that no host can load or add to. It returns the error of one failed load,
// or nil if there was none. It forgets the failures, so that later starts ask the hosts again.
func (f *LoadFailures) GiveUp(captures []state.Capture) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for key, failure := range f.failed {
		if slices.ContainsFunc(captures, func(c state.Capture) bool { return c.ID == key.capture }) {
			err = failure.err
			delete(f.failed, key)
		}
	}
	return err
}
