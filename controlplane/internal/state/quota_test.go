package state

import (
	"bytes"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

const diskMiB = hostrpc.BaseDiskMiB

func withDisk(id string, phase Phase) Sandbox {
	sb := sandbox(id, phase)
	sb.Machine.DiskMiB = diskMiB
	return sb
}

// wantDisks also checks that a node which starts from a snapshot counts the same.
func wantDisks(t *testing.T, s *Store, disks int) {
	t.Helper()
	restored := NewStore()
	ensure.NoError(t, restored.Restore(bytes.NewReader(save(s.View()))))
	if got, again := s.View().Teams().Usage("a").DiskMiB, restored.View().Teams().Usage("a").DiskMiB; got != disks*diskMiB || again != got {
		t.Fatalf("the team has %d MiB of disk, and %d after a restore; want %d", got, again, disks*diskMiB)
	}
}

func TestTheQuotaOfDiskCountsSandboxesSnapshotsBuildsAndVolumes(t *testing.T) {
	s, machine := NewStore(), hostrpc.Machine{DiskMiB: diskMiB}
	volume := func(id string, phase VolumePhase, disks int) Command {
		return PutVolume{Volume: Volume{ID: id, Team: "a", Name: id, Phase: phase, SizeMiB: disks * diskMiB}}
	}
	apply(t, s, PutTeam{Team: Team{Name: "a", Quota: Usage{DiskMiB: 4 * diskMiB}}},
		AddTemplate{Template{ID: "t", Team: "a", Name: "web", Attempt: Build{ID: "b"}}})
	wantDisks(t, s, 1)
	apply(t, s, FinishBuild{TemplateID: "t", BuildID: "b", Capture: Capture{ID: "built", Machine: machine}, Traits: &Traits{Machine: machine}, At: at(0)},
		PutPool{Pool: Pool{ID: "p", Team: "a", Name: "p", TemplateID: "t", Warm: 1}}, add(withDisk("w", Warm), withDisk("x", Running)),
		RecordCapture{VM: vm("x", 1), Capture: Capture{ID: "cs", Machine: machine}, Snapshot: Snapshot{ID: "s"}}, volume("v", VolumeCreating, 1))
	wantDisks(t, s, 4)

	rebuild := UpdateTemplate{Team: "a", ID: "t", Name: "web", Build: Build{ID: "b2"}}
	for _, more := range []Command{
		add(withDisk("y", Running)), ClaimSandbox{withDisk("w", Running)}, RecordCapture{VM: vm("x", 1), Snapshot: Snapshot{ID: "s2"}},
		rebuild, AssignTags{Team: "a", Source: "t", BuildID: "b", Tags: []string{"v1"}}, volume("v2", VolumeCreating, 1), volume("v", VolumeReady, 2),
	} {
		refuse(t, s, more, rpc.Busy) // the end of the running sandbox would make room
	}

	// What takes no more is never refused, even over a quota that has been lowered.
	apply(t, s, PutTeam{Team: Team{Name: "a", Quota: Usage{DiskMiB: 3 * diskMiB}}, Replace: true}, volume("v", VolumeReady, 1),
		RecordCapture{VM: vm("x", 1), Snapshot: Snapshot{ID: "checkpoint", PolicyID: "r"}},
		PauseSandbox{VM: vm("x", 1), Capture: Capture{ID: "cx", Machine: machine}}, RunSandbox{VM: vm("x", 1), Run: Run{Epoch: 2, Machine: machine}})
	wantDisks(t, s, 4)

	apply(t, s, volume("v", VolumeDeleted, 1), ForgetVolume{ID: "v"}, DeleteSandbox{"a", "x", at(1)}, rebuild)
	wantDisks(t, s, 3)
	larger := &Traits{Machine: hostrpc.Machine{DiskMiB: 3 * diskMiB}}
	refuse(t, s, FinishBuild{TemplateID: "t", BuildID: "b2", Capture: Capture{ID: "c2"}, Traits: larger, At: at(2)}, rpc.Denied)
	apply(t, s, FinishBuild{TemplateID: "t", BuildID: "b2", Failure: "over the quota", At: at(2)})
	wantDisks(t, s, 2)
	apply(t, s, DeleteSnapshots{IDs: []string{"s"}}, DeletePool{Team: "a", ID: "p"}, DeleteTemplate{Team: "a", ID: "t"})
	wantDisks(t, s, 0)
}

// The first release took such a command, so a log may have one.
func TestAVolumeThatArrivesAfterItsTeamsDeletionIsStillRecorded(t *testing.T) {
	s := NewStore()
	apply(t, s, PutTeam{Team: Team{Name: "a"}}, DeleteTeam{"a"}, PutVolume{Volume: Volume{ID: "v", Team: "a", Phase: VolumeCreating, SizeMiB: diskMiB}})
	wantDisks(t, s, 1)
}
