// Package usage follows what each of a host's VMs does and uses, and keeps that until the control plane has taken it.
package usage

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	// Past half of maxBytes of waiting items, new ones lose their events and egress lines. Past all of it, each VM's are merged.
	maxBytes = 64 << 20
	// replyBytes bounds a reply, and so a command in Raft's log, beyond its first item.
	replyBytes = 512 << 10
	// slackBytes is how much the file may hold of what is needed no more.
	slackBytes = 4 << 20
	// parallelReads bounds the guests that one call asks at once.
	parallelReads = 32
)

// checkpoint is what a later hostd needs to go on with a run, as of the run's last item.
type checkpoint struct {
	VM     hostrpc.VM     `json:"vm"`
	Began  time.Time      `json:"began"`
	Totals hostrpc.Totals `json:"totals,omitzero"`
	// CPU is the VMM's CPU time at SampledAt.
	CPU       time.Duration `json:"cpu"`
	SampledAt time.Time     `json:"sampled_at"`
	// Next is that of the guest's last reply.
	Next uint64 `json:"next,omitempty"`
}

// line is one line of the file. It has an item, a checkpoint, both, or a new value of Outbox.offered.
type line struct {
	Item    *hostrpc.Activity `json:"item,omitempty"`
	Run     *checkpoint       `json:"run,omitempty"`
	Offered uint64            `json:"offered,omitempty"`
}

type waitingItem struct {
	hostrpc.Activity
	bytes int
}

// Outbox holds the items that the control plane has not taken yet. Its file is not synced: it has to outlive
// hostd, and a machine that crashes loses the last seconds. It is safe for concurrent use.
type Outbox struct {
	path     string
	logger   *slog.Logger
	maxBytes int

	mu sync.Mutex
	// file is nil after a failed write, until the next rewrite, and after Close.
	file         *os.File
	fileBytes    int
	closed       bool
	waiting      []waitingItem
	waitingBytes int
	// seq is the Seq of the last item, and offered that of the last one that was in a reply.
	seq, offered uint64
	runs         map[hostrpc.VM]*Run
	checkpoints  map[hostrpc.VM]checkpoint
}

// Open reads what an earlier hostd has left in the file. stillRuns tells which of its VMs Track will be called for.
func Open(path string, stillRuns func(hostrpc.VM) bool, logger *slog.Logger) (*Outbox, error) {
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// Numbers that begin with the time are new even if the file was lost.
	o := &Outbox{path: path, logger: logger, maxBytes: maxBytes, seq: uint64(time.Now().UnixMicro()), runs: map[hostrpc.VM]*Run{}, checkpoints: map[hostrpc.VM]checkpoint{}}
	for text := range bytes.Lines(data) {
		var l line
		if json.Unmarshal(text, &l) == nil { // a crash can tear the last
			o.remember(l, len(text))
		}
	}
	o.forgetEnded(stillRuns)
	o.rewrite()
	return o, nil
}

// forgetEnded gives an item to each VM that has ended unseen, as in a crash of the machine. It says that the VM's last
// CPU time is unknown.
func (o *Outbox) forgetEnded(stillRuns func(hostrpc.VM) bool) {
	var toldUntil time.Time
	if info, err := os.Stat(o.path); err == nil {
		toldUntil = info.ModTime().Add(-hostrpc.CPUInterval)
	}
	for vm, c := range o.checkpoints {
		if !stillRuns(vm) {
			from := max(c.SampledAt.UnixMilli(), toldUntil.UnixMilli())
			item := sized(hostrpc.Activity{Seq: o.seq + 1, VM: vm, Totals: c.Totals, Untold: hostrpc.Period{From: from, To: max(from+1, time.Now().UnixMilli())}})
			o.remember(line{Item: &item.Activity}, item.bytes)
			delete(o.checkpoints, vm)
		}
	}
}

// Close follows the end of every Watch.
func (o *Outbox) Close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.file == nil {
		o.rewrite()
	}
	o.closeFile()
	o.closed = true
}

func (o *Outbox) closeFile() {
	if o.file != nil {
		_ = o.file.Close() // each write has reported its own failure
	}
	o.file = nil
}

// remember takes a line of that size into memory.
func (o *Outbox) remember(l line, size int) {
	if o.offered = max(o.offered, l.Offered); l.Run != nil {
		o.checkpoints[l.Run.VM] = *l.Run
	}
	if l.Item == nil {
		return
	}
	if l.Item.Final {
		delete(o.checkpoints, l.Item.VM)
		delete(o.runs, l.Item.VM)
	}
	o.seq, o.waiting, o.waitingBytes = max(o.seq, l.Item.Seq), append(o.waiting, waitingItem{*l.Item, size}), o.waitingBytes+size
}

func (o *Outbox) dropFirst() {
	o.waitingBytes -= o.waiting[0].bytes
	o.waiting[0] = waitingItem{}
	o.waiting = o.waiting[1:]
}

func (l line) encode() []byte {
	text, _ := json.Marshal(l) // its times were read from JSON or from the clock
	return append(text, '\n')
}

// add numbers the line's item, if it has one, and keeps the line.
func (o *Outbox) add(l line) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if item := l.Item; item != nil {
		if item.Seq = o.seq + 1; o.waitingBytes > o.maxBytes/2 {
			dropDetail(item)
		}
	}
	if o.keep(l); l.Item != nil && o.waitingBytes > o.maxBytes {
		o.shrink()
	}
}

// keep takes a line into memory and into the file.
func (o *Outbox) keep(l line) {
	text := l.encode()
	if o.remember(l, len(text)); o.file == nil {
		return
	}
	if _, err := o.file.Write(text); err != nil {
		o.logger.Warn("cannot save what sandboxes have done; a restart of hostd would lose it", "error", err)
		o.closeFile()
	} else if o.fileBytes += len(text); o.fileBytes > 2*o.maxBytes {
		o.rewrite()
	}
}

// rewrite replaces the file by one that holds only what is still needed. After a failure, Take tries again.
func (o *Outbox) rewrite() {
	if o.closed {
		return
	}
	text := line{Offered: o.offered}.encode()
	for _, w := range o.waiting {
		text = append(text, line{Item: &w.Activity}.encode()...)
	}
	for _, c := range o.checkpoints {
		text = append(text, line{Run: &c}.encode()...)
	}
	o.closeFile()
	draft := o.path + ".tmp"
	if os.WriteFile(draft, text, 0o600) != nil || os.Rename(draft, o.path) != nil {
		_ = os.Remove(draft)
		return
	}
	if file, err := os.OpenFile(o.path, os.O_WRONLY|os.O_APPEND, 0); err == nil {
		o.file, o.fileBytes = file, len(text)
	}
}

// Take implements hostrpc.TakeActivity.
func (o *Outbox) Take(ctx context.Context, req hostrpc.ActivityRequest) (reply hostrpc.ActivityReply, _ error) {
	fresh, all := o.acknowledge(req)
	var g errgroup.Group
	g.SetLimit(parallelReads)
	ctx, cancel := context.WithTimeout(ctx, lastReadTimeout)
	defer cancel()
	for _, r := range fresh {
		g.Go(func() error {
			r.refresh(ctx)
			return nil
		})
	}
	_ = g.Wait() // no goroutine returns an error
	if req.Flush > 0 {
		reply.UntoldCPUMillis = flush(all, req.Flush)
	} else {
		for _, r := range all {
			r.tellIf(r.hasEvents)
		}
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	size := 0
	for _, w := range o.waiting {
		if reply.More = size > replyBytes; reply.More {
			break
		}
		reply.Items, size = append(reply.Items, w.Activity), size+w.bytes
	}
	if n := len(reply.Items); n > 0 && reply.Items[n-1].Seq > o.offered {
		o.keep(line{Offered: reply.Items[n-1].Seq})
	}
	reply.Idle, reply.Now = !reply.More && len(o.checkpoints) == 0, time.Now()
	return reply, nil
}

// acknowledge drops the items that Raft has. It returns the runs that the request names, and all.
func (o *Outbox) acknowledge(req hostrpc.ActivityRequest) (fresh, all []*Run) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.waiting) > 0 && o.waiting[0].Seq <= req.Recorded {
		o.dropFirst()
	}
	const checkpointBytes = 512
	if o.seq = max(o.seq, req.Recorded); o.file == nil || o.fileBytes > 2*o.waitingBytes+checkpointBytes*len(o.checkpoints)+slackBytes {
		o.rewrite()
	}
	for _, vm := range req.Fresh {
		if r := o.runs[vm]; r != nil {
			fresh = append(fresh, r)
		}
	}
	return fresh, slices.Collect(maps.Values(o.runs))
}

// flush has that many runs tell of their CPU time, and returns what the others have left to tell.
func flush(runs []*Run, most int) (untoldMillis int64) {
	untold := make(map[*Run]int64, len(runs))
	for _, r := range runs {
		r.sample()
		untold[r] = r.untoldMillis()
	}
	slices.SortFunc(runs, func(a, b *Run) int { return cmp.Compare(untold[b], untold[a]) })
	for i, r := range runs {
		if i < most {
			r.tellIf(r.hasNews)
		} else {
			untoldMillis += untold[r]
		}
	}
	return untoldMillis
}
