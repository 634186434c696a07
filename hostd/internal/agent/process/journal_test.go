package process

import (
	"syscall"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
)

func TestActivityGivesEachEventOnceAndNamesWhatWasKilled(t *testing.T) {
	var kills int64
	s := &Service{}
	s.Journal.memoryKills = func() int64 { return kills }
	start := func(pid int, name string) *command {
		c := &command{result: &result{pid: pid}, config: envd.ProcessConfig{Cmd: name}, child: &child{}, before: shortages{memoryKills: kills}}
		s.Journal.started(pid, c.config)
		s.running = append(s.running, c)
		return c
	}
	s.Journal.Claim("parent")
	bystander, hog := start(1, "bystander"), start(2, "hog")

	// hostd asks between the kill and the command's end.
	kills++
	first := s.Activity(agentapi.ActivityRequest{})
	if len(first.Events) != 3 || first.Events[2].Kills != 1 || first.Events[2].Command != "" || first.Running != 2 {
		t.Fatalf("the first reply is %+v", first)
	}
	hog.child.status = syscall.WaitStatus(syscall.SIGKILL)
	s.noteEnd(bystander)
	s.noteEnd(hog)

	// The sandbox is paused and resumed before hostd asks again.
	s.Journal.Claim("parent")
	second := s.Activity(agentapi.ActivityRequest{})
	if len(second.Events) != 3 || second.Earlier != 3 || !second.Events[1].OutOfMemory || second.Events[1].Command != "hog" || second.Events[1].Kills != 0 {
		t.Fatalf("the second reply is %+v", second)
	}
	for pid := range agentapi.MaxEvents + 5 {
		s.Journal.started(pid, hog.config)
	}
	if third := s.Activity(agentapi.ActivityRequest{From: second.Next}); third.Omitted != 5 || len(third.Events) != agentapi.MaxEvents {
		t.Errorf("the third reply has %d events, and omits %d", len(third.Events), third.Omitted)
	}

	kills++
	start(3, "unread")
	s.Journal.Claim("fork")
	if fork := s.Activity(agentapi.ActivityRequest{}); len(fork.Events)+fork.Omitted > 0 {
		t.Errorf("a fork gets its parent's events: %+v", fork)
	}
}
