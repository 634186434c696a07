package state

import (
	"bytes"
	"slices"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestQuotasHoldAtTheCommit(t *testing.T) {
	s := withTemplate(t)
	sized := func(id string, phase Phase, cpus int) Sandbox {
		sb := sandbox(id, phase)
		sb.Machine = hostrpc.Machine{CPUs: cpus}
		return sb
	}
	apply(t, s, PutTeam{Team: Team{Name: "a", Quota: Usage{Sandboxes: 2, CPUs: 4, Paused: 1, Snapshots: 1, Templates: 1}}},
		PutPool{Pool: Pool{ID: "p", Team: "a", Name: "p", TemplateID: "t", Warm: 2}}, add(sized("w", Warm, 1), sized("x", Running, 2)))
	refuse(t, s, PutPool{Pool: Pool{ID: "p", Team: "a", Name: "p", TemplateID: "t", Warm: 3}, Replace: true}, rpc.Denied)
	refuse(t, s, add(sized("y", Running, 1), sized("z", Running, 1)), rpc.Busy)
	refuse(t, s, add(sized("y", Running, 3)), rpc.Busy)
	refuse(t, s, add(sized("y", Running, 5)), rpc.Denied)
	apply(t, s, add(sized("y", Running, 1)), RecordCapture{VM: vm("x", 1), Snapshot: Snapshot{ID: "s"}},
		RecordCapture{VM: vm("x", 1), Snapshot: Snapshot{ID: "checkpoint", PolicyID: "r"}})
	refuse(t, s, ClaimSandbox{sized("w", Running, 1)}, rpc.Busy)
	refuse(t, s, RunSandbox{VM: vm("x", 1), Run: Run{Epoch: 2, Machine: hostrpc.Machine{CPUs: 4}}, Snapshot: "s"}, rpc.Busy)
	refuse(t, s, RecordCapture{VM: vm("x", 1), Snapshot: Snapshot{ID: "s2"}}, rpc.Denied)
	refuse(t, s, AddTemplate{Template{ID: "t2", Team: "a", Name: "other"}}, rpc.Denied)
	refuse(t, s, ReserveBuild{Team: "a", Name: "other", NewID: "t2"}, rpc.Denied)

	// A pause is a fact. Past the quota it stops new sandboxes, and not resumes.
	apply(t, s, PauseSandbox{VM: vm("x", 1), Capture: Capture{ID: "cx"}}, PauseSandbox{VM: vm("y", 1), Capture: Capture{ID: "cy"}})
	refuse(t, s, add(sized("z", Running, 1)), rpc.Denied)
	apply(t, s, RunSandbox{VM: vm("x", 1), Run: Run{Epoch: 2}}, add(sized("z", Running, 1)))
	refuse(t, s, RunSandbox{VM: vm("y", 1), Run: Run{Epoch: 2}}, rpc.Busy)
}

func TestADeletedTeamLeavesNothingToItsNamesake(t *testing.T) {
	s := withTemplate(t)
	apply(t, s, PutTeam{Team: Team{Name: "a"}}, AddKey{Key{ID: "k", Team: "a", Hash: "h"}}, add(sandbox("x", Running)),
		PutRegistryLogin{RegistryLogin{Team: "a", Registry: "r"}}, AddUpload{Name: "u", Capture: Capture{ID: "upload", Team: "a"}},
		PutImageLayer{Key: "l", Capture: Capture{ID: "layer"}},
		PutImage{Images: []Image{{ID: "m", Team: "a", Content: "c", Layer: "l"}}, Disk: Capture{ID: "disk", DiskOnly: true, Image: "c"}})
	for _, release := range []Command{DeleteSandbox{"a", "x", at(1)}, DeleteTemplate{Team: "a", ID: "t"}} {
		refuse(t, s, DeleteTeam{"a"}, rpc.Conflict)
		apply(t, s, release)
	}
	apply(t, s, DeleteTeam{"a"})
	refuse(t, s, AddTemplate{Template{ID: "late", Team: "a", Name: "late"}}, rpc.NotFound)
	refuse(t, s, AddKey{Key{ID: "late", Team: "a"}}, rpc.NotFound)
	apply(t, s, PutRegistryLogin{RegistryLogin{Team: "a", Registry: "late"}}, PutTeam{Team: Team{Name: "a"}})
	v := s.View()
	if left := length(v.Teams().Keys("a")) + length(v.Images().Logins("a")) + length(v.Sandboxes("a", Position{}, true)) + v.Images().Count(); left != 0 || captureIDs(v) != "layer" {
		t.Errorf("%d records are left, and the captures %q", left, captureIDs(v))
	}
	refuse(t, s, DeleteTeam{DefaultTeam}, rpc.Conflict)
	refuse(t, s, PutTeam{Team: Team{Name: SystemTeam}}, rpc.Conflict)
}

func TestTheLongestStreamOfTheAuditLogMakesRoom(t *testing.T) {
	s := NewStore()
	run := func(team string, routine bool, n int) Command {
		return RecordAudit{[]AuditRun{{team, routine, make([]AuditEntry, n)}}}
	}
	apply(t, s, run("a", false, 2), run("b", true, 3), run("a", true, 1), run("a", false, 1))
	ensure.NoError(t, s.Restore(bytes.NewReader(save(s.View()))))
	apply(t, s, run("a", true, 2))
	for before, want := range map[uint64][]uint64{0: {9, 8, 7, 6, 2, 1}, 9: {8, 7, 6, 2, 1}, 6: {2, 1}, 1: nil} {
		var got []uint64
		for e := range s.View().Teams().Audit("a", before) {
			got = append(got, e.Seq)
		}
		if !slices.Equal(got, want) {
			t.Errorf("before %d: got %v, want %v", before, got, want)
		}
	}
	for range 12 {
		apply(t, s, run("a", true, MaxAudited/10))
	}
	v := s.View()
	if all, other, old := length(v.Teams().Audit("a", 0)), length(v.Teams().Audit("b", 0)), length(v.Teams().Audit("a", 10)); all > MaxAudited || other != 3 || old != 3 {
		t.Errorf("the team has %d entries, %d of them old, and the other team %d", all, old, other)
	}
	if err := checkInvariants(v); err != nil {
		t.Error(err)
	}
}
