package state

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// These tests count what a command reads or takes, in a state with many records.
const many, few = 100, 20

func TestARefusalForDiskReadsFewRecords(t *testing.T) {
	s := withTemplate(t)
	for i := range many {
		apply(t, s, add(withDisk(fmt.Sprint(i), Running)))
	}
	apply(t, s, PutTeam{Team: Team{Name: "a", Quota: Usage{DiskMiB: many * diskMiB}}})
	var err error
	reads := s.CountReads(func() { err = s.Apply(add(withDisk("more", Running))) })
	if !errors.Is(err, rpc.Busy) || reads > few {
		t.Errorf("got %v after %d reads", err, reads)
	}
}

func TestPuttingADockerImageReadsFewRecords(t *testing.T) {
	s := NewStore()
	put := func(id string) Command {
		return PutDockerImage{DockerImage{Team: "a", ID: id, Tags: []string{"moves", "of " + id}}}
	}
	for i := range many {
		apply(t, s, put(fmt.Sprint(i)))
	}
	if reads := s.CountReads(func() { apply(t, s, put("7")) }); reads > few {
		t.Errorf("it read %d records", reads)
	}
	apply(t, s, RemoveDockerImage{Team: "a", ID: "3"}, RemoveDockerImage{Team: "a", Tag: "of 4"})
	ensure.NoError(t, checkInvariants(s.View()))
}

func TestAForksEntryHoldsItsSettingsOnce(t *testing.T) {
	const envBytes = 120 << 10
	env := map[string]string{"A": strings.Repeat("a", envBytes)}
	var children []Sandbox
	for i := range 100 {
		child := sandbox(fmt.Sprint(i), Running)
		child.Env, child.AccessToken, child.Lineage, child.ForkOf = env, child.ID, Lineage{{Template: "t"}}, "parent"
		children = append(children, child)
	}
	entry := ensure.Value(Encode(AddForks("parent", children)))
	if len(entry) > 2*envBytes {
		t.Errorf("the entry has %d bytes", len(entry))
	}
	t.Logf("the entry has %d bytes", len(entry))
	shared, whole := withTemplate(t), withTemplate(t)
	apply(t, shared, ensure.Value(Decode(entry)))
	apply(t, whole, AddSandboxes{Sandboxes: children, ForkOf: "parent"})
	if !bytes.Equal(save(shared.View()), save(whole.View())) {
		t.Error("the children differ from those of an entry that has each one whole")
	}
}
