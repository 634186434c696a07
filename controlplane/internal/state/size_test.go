package state

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func sized(id, source, team string, memoryMiB, used int) Capture {
	return Capture{ID: id, Team: team, SizeOf: source, Machine: hostrpc.Machine{MemoryMiB: memoryMiB}, Used: int64(used)}
}

func TestASizedCaptureGoesWithTheLastTagOfItsBuild(t *testing.T) {
	s := withTemplate(t)
	large := sandbox("x", Running)
	large.Capture = "large"
	for _, step := range []struct {
		command Command
		want    string
	}{
		{AddSizedCapture{sized("large", "built", "a", 2048, 1)}, "built large"},
		{AddSizedCapture{sized("small", "built", "a", 256, 1)}, "built large small"},
		{add(large, sandbox("y", Running)), "built large small"},
		{AssignTags{Team: "a", Source: "t", BuildID: "b", Tags: []string{"v1"}}, "built large small"},
		{UpdateTemplate{Team: "a", ID: "t", Name: "web", Build: Build{ID: "b2"}}, "built large small"},
		{FinishBuild{TemplateID: "t", BuildID: "b2", Capture: Capture{ID: "rebuilt"}, At: at(1)}, "built large rebuilt small"},
		{RemoveTags{Team: "a", TemplateID: "t", Tags: []string{"v1"}}, "built large rebuilt"},
		{DeleteSandbox{"a", "x", at(2)}, "built rebuilt"},
	} {
		if apply(t, s, step.command); captureIDs(s.View()) != step.want {
			t.Fatalf("after %T the captures are %q, want %q", step.command, captureIDs(s.View()), step.want)
		}
	}
	refuse(t, s, AddSizedCapture{sized("late", "built", "a", 256, 2)}, ErrSourceGone)
}

func TestEachTeamKeepsItsMostRecentlyUsedSizes(t *testing.T) {
	s := withTemplate(t)
	apply(t, s, PutTeam{Team: Team{Name: "b"}}, AddSizedCapture{sized("of b", "built", "b", 1, 0)})
	for i := range MaxSizes {
		apply(t, s, AddSizedCapture{sized(fmt.Sprint(i), "built", "a", i, i)})
	}
	kept := func(ids ...string) []string {
		return slices.DeleteFunc(ids, func(id string) bool { _, ok := s.View().Capture(id); return !ok })
	}
	apply(t, s, AddSizedCapture{sized("another class", "built", "a", 5, 50)}, TouchSizedCaptures{[]string{"0", "built"}, 60},
		AddSizedCapture{sized("new", "built", "a", 100, 70)})
	if got := kept("0", "1", "2", "5", "new", "of b"); !slices.Equal(got, []string{"0", "2", "5", "new", "of b"}) {
		t.Errorf("these are kept: %q", got)
	}
	apply(t, s, DeleteTeam{Name: "b"}, EvictSizedCaptures{[]string{"2", "built", "unknown"}})
	if got := kept("built", "2", "new", "of b"); !slices.Equal(got, []string{"built", "new"}) {
		t.Errorf("these are kept: %q", got)
	}
	refuse(t, s, AddSizedCapture{sized("late", "built", "b", 1, 0)}, rpc.NotFound)
}

func TestAnImageOfVersion1LosesItsBootedMachineToItsFirstSize(t *testing.T) {
	s := NewStore()
	ensure.NoError(t, s.Restore(bytes.NewReader(ensure.Value(os.ReadFile("testdata/v1-images-snapshot.jsonl")))))
	img := slices.Collect(s.View().Images().ByUse())[0]
	disk, booted := s.View().Images().Captures(img.Content)
	apply(t, s, AddSizedCapture{sized("sized", disk.ID, img.Team, 4096, 1)})
	if _, kept := s.View().Capture(booted[0].ID); kept {
		t.Error("the machine that nothing starts from is kept")
	}
	ensure.NoError(t, checkInvariants(s.View()))
	for img := range s.View().Images().ByUse() {
		apply(t, s, EvictImages{[]string{img.ID}})
	}
	if _, kept := s.View().Capture("sized"); kept {
		t.Error("the size has outlived its image")
	}
}
