package microvm

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// observeTimeout bounds a question to the agent that nothing depends on.
	observeTimeout  = 10 * time.Second
	maxJournalReply = 2 << 20
	// clockTick is the unit of times in /proc, on every architecture that Warren runs on.
	clockTick = 10 * time.Millisecond
)

// CPUTime returns how long the VMM's threads have run. It does not wake the guest.
func (v *VM) CPUTime() (time.Duration, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", v.process.PID))
	if err != nil {
		return 0, err
	}
	const utime, stime = 11, 12 // counted from the field after the program's name
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= stime {
		return 0, fmt.Errorf("the status of process %d is too short", v.process.PID)
	}
	user, _ := strconv.ParseInt(string(fields[utime]), 10, 64)
	system, _ := strconv.ParseInt(string(fields[stime]), 10, 64)
	return time.Duration(user+system) * clockTick, nil
}

// Metrics asks the guest for its use of memory and disk.
func (v *VM) Metrics(ctx context.Context) (agentapi.Metrics, error) {
	return ask(ctx, v, agentapi.GetMetrics, rpc.Empty{}, maxAgentReply)
}

// Journal asks the guest about its last commands.
func (v *VM) Journal(ctx context.Context) ([]hostrpc.Event, error) {
	events, err := ask(ctx, v, agentapi.GetJournal, rpc.Empty{}, maxJournalReply)
	return events[max(0, len(events)-agentapi.MaxEvents):], err
}

func ask[Req, Resp any](ctx context.Context, v *VM, m rpc.Method[Req, Resp], req Req, maxReply int64) (resp Resp, err error) {
	ctx, cancel := context.WithTimeout(ctx, observeTimeout)
	defer cancel()
	defer context.AfterFunc(v.life, cancel)()
	client := Control(v.transport)
	client.MaxReplyBytes = maxReply
	if resp, err = m.Call(ctx, client, req); err != nil {
		err = rpc.Errorf(rpc.Unavailable, "the guest's agent: %v", err)
	}
	return resp, err
}
