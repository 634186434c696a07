package usage

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	// A VM's CPU time is sampled at these intervals. It is busy in one in which it uses busyShare of a CPU, and busyMillis.
	busyInterval = time.Second
	idleInterval = 5 * time.Second
	busyShare    = 0.05
	busyMillis   = 50
	// A guest is asked for its events readDelay after a request began or ended, and every readInterval while it is
	// busy. An idle guest is left asleep.
	readDelay    = time.Second
	readInterval = 5 * time.Second
	// lastReadTimeout is how long a guest that does not answer can delay its end, its pause or a request for its record.
	lastReadTimeout = 2 * time.Second
	// hungReadTimeout takes its place for the pause of a guest that has left a question unanswered for that long already.
	hungReadTimeout = 250 * time.Millisecond
	egressInterval  = time.Minute
	// A VM that has used less than minCPU tells of that only after quietInterval.
	minCPU        = time.Second
	quietInterval = time.Hour

	// A run keeps burstEvents events at once, and then eventsPerSecond.
	burstEvents     = 5000
	eventsPerSecond = 10
	// keptKills is the number of a run's first kills for memory that are kept whatever the rate.
	keptKills = 100
	// maxText bounds a text from the guest, in bytes, and maxCount a count.
	maxText  = 512
	maxCount = 1 << 20
)

// Guest is a running VM. Nothing that comes from inside it is trusted.
type Guest interface {
	CPUTime() (time.Duration, error)
	Activity(ctx context.Context, from uint64, began time.Time) (agentapi.Activity, error)
	EgressLog(ctx context.Context) ([]hostrpc.EgressLine, error)
}

// Run follows one VM. It is safe for concurrent use.
type Run struct {
	outbox *Outbox
	guest  Guest
	// called receives after Called.
	called chan struct{}
	// reading is a lock, which is held through each question to the guest.
	reading chan struct{}

	mu sync.Mutex
	checkpoint
	// next is the item that is being filled, but for its VM and totals.
	next       hostrpc.Activity
	toldAt     time.Time
	toldTotals hostrpc.Totals
	// settled is set between Settle and its release, if the guest has nothing more to tell.
	ended, settled bool
	// stale says that a request has begun or ended since the guest was last asked, and worked that the VM was busy.
	stale, worked bool
	// silentSince is when the guest was first asked, if it has kept hostd waiting ever since.
	silentSince time.Time
	// readAt and commandsAtRead are from when it last answered.
	readAt         time.Time
	commandsAtRead int
	allowance      float64
	egressAt       time.Time
	egress         map[hostrpc.EgressLine]hostrpc.EgressLine
}

// Track begins to follow a VM that has just started, or goes on where an earlier hostd left off. Watch must follow.
func (o *Outbox) Track(vm hostrpc.VM, guest Guest) *Run {
	now := time.Now()
	r := &Run{
		outbox: o, guest: guest, called: make(chan struct{}, 1), reading: make(chan struct{}, 1),
		toldAt: now, readAt: now, egressAt: now, allowance: burstEvents,
	}
	o.mu.Lock()
	r.checkpoint, r.stale = o.checkpoints[vm]
	o.mu.Unlock()
	if !r.stale {
		cpu, _ := guest.CPUTime() // fails only if the VM has ended
		r.checkpoint = checkpoint{VM: vm, Began: now, CPU: cpu, SampledAt: now}
		o.add(line{Run: new(r.checkpoint)})
	}
	r.toldTotals = r.Totals
	o.mu.Lock()
	defer o.mu.Unlock()
	o.runs[vm] = r
	return r
}

// Called says that a request for the guest has begun or ended.
func (r *Run) Called() {
	r.mu.Lock()
	r.stale = true
	r.mu.Unlock()
	await.Nudge(r.called)
}

// NoteMemory takes a sample of the memory that the guest uses.
func (r *Run) NoteMemory(bytes int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.noteMemory(bytes)
}

func (r *Run) noteMemory(bytes int64) {
	r.Totals.PeakMemoryMiB = max(r.Totals.PeakMemoryMiB, int(min(bytes>>20, 1<<30)))
}

// Watch follows the VM until life ends, as it also does when hostd leaves the VM to its successor.
func (r *Run) Watch(life context.Context) {
	defer r.tellIf(r.hasNews)
	for interval := busyInterval; ; {
		select {
		case <-r.called:
			r.sample() // a request is where the load is likely to change, as when a warm VM is claimed
			await.Sleep(life, readDelay)
		case <-time.After(interval):
		case <-life.Done():
		}
		if life.Err() != nil {
			return
		}
		if interval = idleInterval; r.sample() {
			interval = busyInterval
		}
		r.mu.Lock()
		read, egress := r.stale || r.worked && time.Since(r.readAt) >= readInterval, r.readAt.After(r.egressAt) && time.Since(r.egressAt) >= egressInterval
		r.mu.Unlock()
		if read && r.lock(life) {
			r.read(life)
			r.unlock()
		}
		if egress {
			r.readEgress(life)
		}
		r.tellIf(r.isDue)
	}
}

// sample notes the CPU time since the last sample, and reports whether the VM was busy.
func (r *Run) sample() (busy bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	cpu, err := r.guest.CPUTime()
	now := time.Now()
	if err != nil || r.ended {
		return false
	}
	span := hostrpc.CPUSpan{From: r.SampledAt.UnixMilli(), To: max(now.UnixMilli(), r.SampledAt.UnixMilli()+1), Millis: (cpu - r.CPU).Milliseconds()}
	if r.CPU, r.SampledAt = cpu, time.UnixMilli(span.To); span.Millis > 0 {
		r.next.CPU, r.Totals.CPUMillis = appendSpan(r.next.CPU, span, maxSpans), r.Totals.CPUMillis+span.Millis
	}
	busy = span.Millis >= busyMillis && float64(span.Millis) >= busyShare*float64(span.To-span.From)
	r.worked = r.worked || busy
	return busy
}

// mayHaveEvents reports whether asking the guest can bring anything.
func (r *Run) mayHaveEvents() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.ended && (r.stale || r.commandsAtRead > 0 || r.worked)
}

func (r *Run) lock(ctx context.Context) bool {
	select {
	case r.reading <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (r *Run) unlock() { <-r.reading }

// read asks the guest for its events, and reports whether it answered. The caller holds reading.
func (r *Run) read(ctx context.Context) bool {
	r.mu.Lock()
	from, began, asked := r.Next, r.Began, time.Now()
	r.stale, r.silentSince = false, cmp.Or(r.silentSince, asked)
	r.mu.Unlock()
	reply, err := r.guest.Activity(ctx, from, began)
	r.mu.Lock()
	defer r.mu.Unlock()
	// A quick failure, as of a connection that a capture has cut, is no sign of a hung guest.
	if err == nil || time.Since(asked) < lastReadTimeout/2 {
		r.silentSince = time.Time{}
	}
	if err != nil {
		r.stale = true
		return false
	}
	r.allowance = min(burstEvents, r.allowance+eventsPerSecond*time.Since(r.readAt).Seconds())
	r.Next, r.readAt, r.worked, r.commandsAtRead = reply.Next, time.Now(), false, reply.Running
	r.next.Omitted += min(max(reply.Omitted, 0), maxCount)
	r.noteMemory(reply.PeakMemoryBytes)
	for i, e := range reply.Events {
		r.noteEvent(e, i < reply.Earlier)
	}
	return true
}

// noteEvent counts an event, unless an earlier run may have, and keeps it if the rate allows.
func (r *Run) noteEvent(e hostrpc.Event, earlier bool) {
	clip := func(text string) string { return strings.ToValidUTF8(text[:min(len(text), maxText)], "") }
	if e.At, e.Command, e.Kills, e.Skipped = e.At.UTC(), clip(e.Command), min(max(e.Kills, 0), maxCount), false; e.Exit != nil {
		e.Exit.Error = clip(e.Exit.Error)
	}
	if year := e.At.Year(); year < 1970 || year > 2200 {
		e.At = time.Now().UTC()
	}
	switch {
	case earlier:
	case e.OutOfMemory:
		if r.Totals.OOMKills += e.Kills; e.Command != "" {
			r.Totals.OOMCommand = e.Command
		}
	case e.Exit == nil:
		r.Totals.Commands++
	}
	if r.allowance >= 1 {
		r.allowance--
	} else if earlier || !e.OutOfMemory || e.Kills == 0 || r.Totals.OOMKills > keptKills {
		r.next.Omitted++
		return
	}
	r.next.Events = append(r.next.Events, e)
}

// readEgress notes the lines of the egress log that have changed.
func (r *Run) readEgress(ctx context.Context) {
	lines, _ := r.guest.EgressLog(ctx) // the lines only grow, so the next read makes up for this one
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.egressAt = time.Now(); r.egress == nil && len(lines) > 0 {
		r.egress = map[hostrpc.EgressLine]hostrpc.EgressLine{}
	}
	for _, l := range lines {
		// The time of a line of the kernel's is worked out anew by each read.
		figures := l
		if figures.At = (time.Time{}); r.egress[l.Subject()] != figures {
			r.egress[l.Subject()], r.next.Egress = figures, append(r.next.Egress, l)
		}
	}
}

// refresh tells of all that there is to know now.
func (r *Run) refresh(ctx context.Context) {
	if r.sample(); r.mayHaveEvents() && r.lock(ctx) {
		r.read(ctx)
		r.unlock()
	}
	r.readEgress(ctx)
	r.tellIf(r.hasNews)
}

// Settle asks the guest for its last events, before the VM is paused or killed. The guest is asked nothing
// more until release, so that no capture holds an answer that hostd never got.
func (r *Run) Settle() (release func()) { return r.settle(lastReadTimeout) }

// SettleForPause is Settle, but counts the time for which the guest has been silent already.
func (r *Run) SettleForPause() (release func()) {
	r.mu.Lock()
	silence := time.Since(cmp.Or(r.silentSince, time.Now()))
	r.mu.Unlock()
	return r.settle(max(hungReadTimeout, lastReadTimeout-silence))
}

func (r *Run) settle(timeout time.Duration) (release func()) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if !r.lock(ctx) {
		r.Called()
		return func() {}
	}
	if r.sample(); r.mayHaveEvents() && !r.read(ctx) {
		return r.unlock
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.settled = true
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.settled = false
		r.unlock()
	}
}

// End tells of the rest, in the run's last item. The VM must not have been destroyed yet. Later calls do nothing.
func (r *Run) End() {
	r.mu.Lock()
	ended := r.ended
	r.mu.Unlock()
	if ended {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), lastReadTimeout)
	defer cancel()
	r.sample()
	r.readEgress(ctx)
	unread := r.mayHaveEvents()
	r.tellIf(func() bool {
		r.next.Final, r.next.Unread = true, unread && !r.settled
		return true
	})
}

func (r *Run) untoldMillis() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.Totals.CPUMillis - r.toldTotals.CPUMillis
}

// The conditions for tellIf, which holds mu.
func (r *Run) hasEvents() bool { return len(r.next.Events)+len(r.next.Egress)+r.next.Omitted > 0 }

func (r *Run) hasNews() bool {
	return r.hasEvents() || r.Totals.PeakMemoryMiB != r.toldTotals.PeakMemoryMiB || r.Totals.CPUMillis-r.toldTotals.CPUMillis > freeMillis
}

func (r *Run) isDue() bool {
	switch silence := time.Since(r.toldAt); {
	case r.hasEvents():
		return silence >= readInterval || r.Totals.OOMKills != r.toldTotals.OOMKills
	case r.Totals.CPUMillis-r.toldTotals.CPUMillis >= minCPU.Milliseconds():
		return silence >= hostrpc.CPUInterval
	default:
		return silence >= quietInterval && r.hasNews()
	}
}

// tellIf puts the next item into the outbox, if the run has not ended and the condition holds.
func (r *Run) tellIf(condition func() bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ended || !condition() {
		return
	}
	item := r.next
	item.VM, item.Totals = r.VM, r.Totals
	r.next, r.toldAt, r.toldTotals, r.ended = hostrpc.Activity{}, time.Now(), r.Totals, item.Final
	l := line{Item: &item}
	if !item.Final {
		l.Run = new(r.checkpoint)
	}
	r.outbox.add(l)
}
