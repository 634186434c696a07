package state

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// fleetMaker adds records as a large cluster has them, with IDs, hashes and tokens of their real lengths.
type fleetMaker struct {
	*Store
	tb testing.TB
	r  *rand.Rand
}

var (
	fleetClass   = hostrpc.Class{VMM: "firecracker", Version: "1.14.1", Accelerator: "kvm", Arch: "amd64", CPU: "GenuineIntel-6-143-0123456789abcdef"}
	fleetMachine = hostrpc.Machine{CPUs: 2, MemoryMiB: 512, DiskMiB: 8192}
)

const fleetTemplate, fleetCapture, fleetBuild = "t234567abcdefghijklm", "b234567abcdefghijklm", "01234567-89ab-cdef-0123-456789abcdef"

func newFleetMaker(tb testing.TB) fleetMaker {
	m := fleetMaker{NewStore(), tb, rand.New(rand.NewPCG(7, 8))}
	m.do(AddTemplate{Template{ID: fleetTemplate, Team: "default", Name: "web", Attempt: Build{ID: fleetBuild}}})
	m.do(FinishBuild{TemplateID: fleetTemplate, BuildID: fleetBuild, Capture: Capture{ID: fleetCapture, Links: NoLinks}, At: at(0)})
	m.do(PutImageLayer{Key: strings.Repeat("e", 32), Capture: Capture{ID: "empty"}})
	return m
}

func (m fleetMaker) do(c Command) { ensure.NoError(m.tb, m.Apply(c)) }

func (m fleetMaker) text(prefix string, length int) string {
	text := []byte(prefix)
	for len(text) < length {
		text = append(text, "abcdefghijklmnopqrstuvwxyz234567"[m.r.IntN(32)])
	}
	return string(text)
}

func (m fleetMaker) now() time.Time { return origin.Add(time.Duration(m.r.Int64N(int64(time.Hour)))) }

func (m fleetMaker) running() Sandbox {
	now, epoch := m.now(), 3<<40+m.r.Uint64N(1<<20)
	sb := Sandbox{
		ID: m.text("i", 20), Team: "default", Phase: Running, Capture: fleetCapture, AccessToken: m.text("", 40),
		Run:       Run{Host: fmt.Sprintf("h%019d", m.r.IntN(500)), Epoch: epoch, Class: fleetClass, Machine: fleetMachine, Lease: 15 * time.Second},
		Origin:    Origin{fleetTemplate, "web", fleetTemplate, fleetBuild, Lineage{{Template: fleetTemplate, Since: epoch}}},
		Settings:  Settings{Metadata: map[string]string{"task": m.text("", 24)}, Timeout: time.Hour},
		CreatedAt: now, Deadline: now.Add(time.Hour), RunningSince: now, CheckpointedAt: now,
	}
	m.do(AddSandboxes{Sandboxes: []Sandbox{sb}})
	return sb
}

func (m fleetMaker) paused() {
	sb := m.running()
	m.do(PauseSandbox{VM: sb.VM(), Capture: Capture{
		ID: m.text("c"+sb.ID, 40), Team: sb.Team, Class: sb.Class, Machine: sb.Machine, Parent: sb.Capture, Links: NoLinks, KeepsFallback: true, CreatedAt: m.now(),
	}})
}

// image adds an image with a layer and a disk of its own, which has been booted.
func (m fleetMaker) image() {
	disk := Capture{ID: m.text("b", 20), Team: SystemTeam, Class: hostrpc.Class{Arch: "amd64"}, Machine: hostrpc.Machine{DiskMiB: 8192}, DiskOnly: true, CreatedAt: m.now()}
	img := Image{ID: m.text("m", 26), Team: "default", Content: m.text("", 32), Layer: m.text("", 32), Checked: m.now().UnixMilli(), Used: m.now().Unix()}
	m.do(PutImageLayer{Key: img.Layer, Parent: strings.Repeat("e", 32), Proof: m.text("", 32), Capture: disk})
	disk.ID, disk.Team, disk.Image, disk.Links = m.text("b", 20), img.Team, img.Content, NoLinks
	m.do(PutImage{Images: []Image{img}, Disk: disk})
	m.do(AddSizedCapture{Capture: Capture{
		ID: m.text("b", 20), Team: img.Team, Class: fleetClass, Machine: fleetMachine, SizeOf: disk.ID, Parent: disk.ID, Used: img.Used, Links: NoLinks, CreatedAt: m.now(),
	}})
}

func liveBytes() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // which empties the pools
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	ensure.Value(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkRecords measures the memory that each of a large cluster's records takes, with its indexes,
// and the CPU time to write it to a snapshot and to load it.
func BenchmarkRecords(b *testing.B) {
	const n = 10_000
	for _, kind := range []struct {
		name string
		add  func(fleetMaker)
	}{{"running", func(m fleetMaker) { m.running() }}, {"paused", fleetMaker.paused}, {"image", fleetMaker.image}} {
		b.Run(kind.name, func(b *testing.B) {
			m := newFleetMaker(b)
			before := liveBytes()
			for range n {
				kind.add(m)
			}
			live, snapshot := liveBytes()-before, save(m.View())
			var saving, loading time.Duration
			for b.Loop() {
				began := cpuTime()
				ensure.NoError(b, m.View().Save(io.Discard))
				saved := cpuTime()
				ensure.NoError(b, m.Restore(bytes.NewReader(snapshot)))
				saving, loading = saving+saved-began, loading+cpuTime()-saved
			}
			b.ReportMetric(float64(live)/n, "live-B")
			b.ReportMetric(float64(len(snapshot))/n, "snapshot-B")
			b.ReportMetric(float64(saving)/float64(b.N*n), "save-ns")
			b.ReportMetric(float64(loading)/float64(b.N*n), "load-ns")
		})
	}
}

func TestALargeClustersRecordsFitIn2500MiB(t *testing.T) {
	// Each round is 4 running sandboxes, 6 paused ones and 15 images. The cluster has 100,000 times that.
	const rounds, cluster = 100, 100_000
	m := newFleetMaker(t)
	for range rounds {
		for i := range 15 {
			if m.image(); i < 4 {
				m.running()
			} else if i < 10 {
				m.paused()
			}
		}
	}
	// A follower that is sent a snapshot has its earlier state until it has loaded that.
	earlier := m.View()
	m.running()
	ensure.NoError(t, m.Restore(bytes.NewReader(save(m.View()))))
	with := liveBytes()
	runtime.KeepAlive(earlier)
	m.db.Store(newTxn())
	if mib := (with - liveBytes()) * (cluster / rounds) >> 20; mib > 2500 {
		t.Errorf("they take %d MiB", mib)
	}
}

func TestASnapshotHasAForksSettingsOnce(t *testing.T) {
	s, large := withTemplate(t), strings.Repeat("x", 4000)
	var children []Sandbox
	for i := range 20 {
		sb := sandbox(fmt.Sprint("child", i), Running)
		sb.Env, sb.Metadata = map[string]string{"A": large}, map[string]string{"b": "c"}
		children = append(children, sb)
	}
	apply(t, s, AddForks("", children), SetEgress{children[3].VM(), Egress{NoInternet: true}})
	snapshot, restored := save(s.View()), NewStore()
	if n := bytes.Count(snapshot, []byte(large)); n != 2 {
		t.Errorf("the snapshot has the variable %d times, for two different settings", n)
	}
	ensure.NoError(t, restored.Restore(bytes.NewReader(snapshot)))
	got := slices.Collect(restored.View().SandboxesIn(Running))
	if !reflect.DeepEqual(got, slices.Collect(s.View().SandboxesIn(Running))) {
		t.Errorf("the restored sandboxes are %+v", got)
	}
	if reflect.ValueOf(got[0].Env).Pointer() != reflect.ValueOf(got[1].Env).Pointer() {
		t.Error("each restored child has its own copy")
	}
	if err := NewStore().Restore(bytes.NewReader(bytes.ReplaceAll(snapshot, []byte(`,"shares_settings":true`), nil))); err == nil {
		t.Error("a snapshot without the shared settings was accepted")
	}
}

func TestASnapshotsCapturesMayComeInAnyOrder(t *testing.T) {
	m := newFleetMaker(t)
	for range 20 {
		m.paused()
		m.image()
	}
	want := save(m.View())
	lines := slices.Collect(bytes.Lines(want))
	first := slices.IndexFunc(lines, func(line []byte) bool { return bytes.HasPrefix(line, []byte(`{"table":"capture"`)) })
	slices.Reverse(lines[first : first+10])
	records := lines[first+10 : len(lines)-1]
	m.r.Shuffle(len(records), func(i, j int) { records[i], records[j] = records[j], records[i] })
	ensure.NoError(t, m.Restore(bytes.NewReader(slices.Concat(lines...))))
	if ensure.NoError(t, checkInvariants(m.View())); !bytes.Equal(save(m.View()), want) {
		t.Error("the state differs")
	}
}

func TestTimeKeysAreTheDigitsOfTheTime(t *testing.T) {
	for _, when := range []time.Time{{}, origin, origin.Add(999_999_993), origin.In(time.FixedZone("", 7200))} {
		if got, want := timeKey(when), when.UTC().Format("20060102150405.000000000"); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestFindingUnusedFormerPoolsReadsFewSandboxes(t *testing.T) {
	m := newFleetMaker(t)
	for range 200 {
		m.paused()
	}
	newest := m.running()
	for _, c := range []struct {
		of     string
		epoch  uint64
		unused int
	}{{"another", 4 << 40, 1}, {fleetTemplate, 3 << 40, 1}, {fleetTemplate, newest.Epoch + 1, 0}} {
		next := m.db.Load().next()
		formerPools.put(next, FormerPool{Team: "default", Template: "a deleted tag", Of: c.of, Epoch: c.epoch})
		m.db.Store(next.seal())
		var unused int
		if reads := m.CountReads(func() { unused = length(m.View().Pools().UnusedFormerPools()) }); unused != c.unused || reads > 10 {
			t.Errorf("%+v: %d are unused, after %d reads", c, unused, reads)
		}
	}
}
