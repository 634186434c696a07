package sizes

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// maxPreparations bounds the sizes, of all images and templates, that are being prepared for creates.
	maxPreparations = 1024
	// failureKeptFor is how long a preparation that failed with no create waiting keeps its error for the next.
	failureKeptFor = 5 * time.Minute
)

// Subject tells one preparation from another.
type Subject struct {
	Team string
	// Source stands for an image or a build.
	Source string
	Size   hostrpc.Machine
}

// preparation is the work for all creates that need one size at once. It outlives their requests.
type preparation struct {
	// done is closed once err and ended are set.
	done    chan struct{}
	err     error
	ended   time.Time
	waiters int
}

// Await waits for the preparation of the subject, which it first starts with work if there is none. It is
// rpc.Busy if queue ends first. name is for errors.
func (o *Owner) Await(queue context.Context, s Subject, name string, work func() error) error {
	p, err := o.join(s, name, work)
	if err != nil {
		return err
	}
	select {
	case <-p.done:
	case <-queue.Done():
	case <-o.term.Ctx.Done():
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	switch p.waiters--; {
	case o.term.Ctx.Err() != nil:
		return term.ErrSteppedDown
	case p.ended.IsZero():
		return rpc.Errorf(rpc.Busy, "%s is being prepared, and that goes on without this request", name)
	case o.preparing[s] == p:
		delete(o.preparing, s)
	}
	return p.err
}

// join counts the caller among the waiters of the subject's preparation.
func (o *Owner) join(s Subject, name string, work func() error) (*preparation, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	maps.DeleteFunc(o.preparing, func(_ Subject, p *preparation) bool { return p.err != nil && time.Since(p.ended) > failureKeptFor })
	if p := o.preparing[s]; p != nil {
		p.waiters++
		return p, nil
	}
	ofSource := 0
	for other, p := range o.preparing {
		if other.Team == s.Team && other.Source == s.Source && p.ended.IsZero() {
			ofSource++
		}
	}
	switch {
	case len(o.preparing) >= maxPreparations:
		return nil, rpc.Errorf(rpc.Busy, "%d images and sizes are being prepared", maxPreparations)
	case ofSource >= state.MaxSizes: // more would evict each other
		return nil, rpc.Errorf(rpc.Busy, "%s must wait: %d other sizes of it are being prepared", name, ofSource)
	}
	p := &preparation{done: make(chan struct{}), waiters: 1}
	o.preparing[s] = p
	// The preparation keeps its own error, so the job neither fails nor backs off.
	o.term.Jobs.Start("prepare "+ids.NewToken(), func() error {
		err := work()
		if err != nil && o.term.Ctx.Err() == nil {
			o.term.Logger.Info("cannot prepare for a create", "team", s.Team, "error", err)
		}
		o.mu.Lock()
		defer o.mu.Unlock()
		if p.err, p.ended = err, time.Now(); err == nil || p.waiters > 0 || errors.Is(err, state.ErrSourceGone) {
			delete(o.preparing, s)
		}
		close(p.done)
		return nil
	})
	return p, nil
}

// ForgetFailures drops the errors that are kept for the team's next creates.
func (o *Owner) ForgetFailures(team string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	maps.DeleteFunc(o.preparing, func(s Subject, p *preparation) bool { return p.err != nil && s.Team == team })
}
