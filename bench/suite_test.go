package bench

import (
	"encoding/json"
	"encoding/xml"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

var kvm = Environment{Warren: "1.2.3", VMM: "firecracker", VMMVersion: "1.16.1", Accelerator: "kvm", CPU: "Fast <CPU> | 9", CPUCount: 8}

// saveStart writes what `warren bench start` would print, for a floor of 30 ms.
func saveStart(t *testing.T, e Environment, ms float64) string {
	t.Helper()
	r := &Report{Benchmark: "start", Samples: 1, Environment: e}
	r.add("start", unitMilliseconds, ms)
	r.add("floor_start", unitMilliseconds, 30)
	r.compare("overhead_ms", medianDifference, "start", "floor_start")
	data, err := json.Marshal(r)
	if err != nil {
		t.Fatal(err)
	}
	return write(t, string(data))
}

func write(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

func read(t *testing.T, paths ...string) *Results {
	t.Helper()
	results, err := ReadResults(paths)
	if err != nil {
		t.Fatal(err)
	}
	return results
}

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

// It is not parallel, since a program cannot be run while another goroutine's fork has it open for writing.
func TestAFailedBenchmarkLosesNoOtherResult(t *testing.T) {
	program := write(t, `#!/bin/sh
case $2 in
start) echo 'warren: the guest fell over' >&2; echo 'its log' >&2; exit 1 ;;
pause) kill -KILL $$ ;;
*) sed s/start/fork/g `+saveStart(t, kvm, 40)+` ;;
esac`)
	saved := filepath.Join(t.TempDir(), "run.json")
	_, err := RunSuite(t.Context(), SuiteConfig{Config: Config{Progress: io.Discard}, Only: []string{"start", "pause", "fork"}, Save: saved, Program: program})
	if err == nil {
		t.Error("the suite reports no failure")
	}
	wantAll(t, read(t, saved).Markdown(), "| fork | 1 | `overhead_ms` | 10.0 |", "- start: the guest fell over\n", "- pause: signal: killed")
}

func TestAReportJudgesEachRunAndGivesGoalsOnlyOnFirecracker(t *testing.T) {
	t.Parallel()
	wantAll(t, read(t, saveStart(t, kvm, 40), saveStart(t, kvm, 45), saveStart(t, kvm, 60)).Markdown(),
		"| 10.0; 15.0; 30.0 | ≤ 15 | missed in 1 of 3 |", "| 45.0 | 59.7 | 30.0 | ≤ 50 | met |", `Fast &lt;CPU> \| 9`, "firecracker 1.16.1", "1.2.3")

	lab, qemu := kvm, kvm
	lab.Emulated, qemu.VMM, qemu.Accelerator = true, "qemu", "tcg"
	wantAll(t, read(t, saveStart(t, lab, 40)).Markdown(), "not figures on KVM", "| ≤ 50 | not judged |")
	wantAll(t, read(t, saveStart(t, qemu, 40)).Markdown(), "not figures on KVM", "| ≤ 15 | met |", "| Bare VMM, p50 |\n")

	for want, paths := range map[string][]string{
		"one machine and one VMM": {saveStart(t, kvm, 40), saveStart(t, qemu, 40)},
		"not the output":          {write(t, `{}`)},
		"later release":           {write(t, `{"benchmark":"all","format":2}`)},
		"invalid character":       {write(t, "FIGURE VALUE")},
	} {
		if _, err := ReadResults(paths); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTheChartIsWellFormedAndHasTheFigures(t *testing.T) {
	t.Parallel()
	svg, err := read(t, saveStart(t, kvm, 60)).Chart()
	if err != nil {
		t.Fatal(err)
	}
	var chart struct {
		Texts []string `xml:"text"`
	}
	if err := xml.Unmarshal([]byte(svg), &chart); err != nil {
		t.Fatal(err)
	}
	wantAll(t, strings.Join(chart.Texts, "\n"), "60.0 ms", "30.0 ms", "+30.0 ms", "≤ 15 ms: missed", kvm.CPU)
}

func TestASampleThatLacksAPhaseCountsAsZero(t *testing.T) {
	t.Parallel()
	var r Report
	for range 3 {
		r.add("start", unitMilliseconds, 10)
	}
	r.addTime("start/attach", 6*time.Millisecond)
	if got := r.series("start").Summary().Phases; len(got) != 1 || got[0] != (Phase{"attach", 0, 2}) {
		t.Errorf("got %v", got)
	}
}
