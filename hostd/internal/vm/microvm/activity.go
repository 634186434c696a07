package microvm

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Activity asks the guest for the events since the reply whose Next was from, in a run that began at that time.
func (v *VM) Activity(ctx context.Context, from uint64, began time.Time) (agentapi.Activity, error) {
	reply, err := ask(ctx, v, agentapi.GetActivity, agentapi.ActivityRequest{From: from}, maxJournalReply)
	if err == nil || !strings.Contains(err.Error(), "status 404") {
		return reply, err
	}
	journal, err := v.Journal(ctx)
	return activityOf(journal, max(from, uint64(began.UnixNano()))), err
}

// activityOf makes the reply that an agent of the first release cannot give. Its Next is the time of the last event.
func activityOf(journal []hostrpc.Event, after uint64) agentapi.Activity {
	reply := agentapi.Activity{Next: after}
	running := map[int]string{}
	for _, e := range journal {
		command := running[e.PID]
		if e.Exit != nil {
			delete(running, e.PID)
		} else if !e.Skipped {
			running[e.PID] = e.Command
		}
		if e.Skipped || uint64(e.At.UnixNano()) <= after {
			continue
		}
		if e.Exit != nil {
			kill := hostrpc.Event{At: e.At, PID: e.PID, Command: command, OutOfMemory: true}
			_, count, _ := strings.Cut(e.Exit.Error, "(processes killed: ")
			if _, err := fmt.Sscanf(count, "%d)", &kill.Kills); err == nil {
				reply.Events = append(reply.Events, kill)
			}
		}
		reply.Events, reply.Next = append(reply.Events, e), max(reply.Next, uint64(e.At.UnixNano()))
	}
	reply.Running = len(running)
	return reply
}
