package microvm

import (
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestAnOldAgentsJournalTellsOfKillsForMemory(t *testing.T) {
	const killed = "signal: killed; the sandbox ran out of memory while the command ran (processes killed: 2)"
	journal := []hostrpc.Event{
		{At: time.Unix(1, 0), PID: 4, Command: "hog"},
		{At: time.Unix(3, 0), PID: 5, Command: "server"},
		{At: time.Unix(4, 0), PID: 4, Exit: &hostrpc.Exit{Code: -1, Error: killed}},
	}
	reply := activityOf(journal, 2e9)
	if len(reply.Events) != 3 || reply.Events[1].Command != "hog" || reply.Events[1].Kills != 2 || reply.Running != 1 {
		t.Errorf("the reply is %+v", reply)
	}
	if again := activityOf(journal, reply.Next); len(again.Events) > 0 {
		t.Errorf("the next reply is %+v", again)
	}
}
