package bench

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// headlines are the times that a report gives in milliseconds. A goal is for Firecracker on KVM.
var headlines = []struct {
	title, benchmark, series, floor string
	goalMs                          float64
}{
	{"Start, until the call returns", "start", "start_call", "", 50},
	{"Start, until a login shell's first output", "start", "start", "floor_start", 50},
	{"Start from a pool, until that output", "start", "pool_start", "floor_pool_start", 50},
	{"Resume, until the call returns", "pause", "resume_call", "", 50},
	{"Resume, until that output", "pause", "resume", "floor_resume", 50},
	{"Pause, with 64 MiB of changed memory", "pause", "pause", "floor_snapshot", 100},
	{"Pause, after 1 GiB of disk writes as well", "pause", "heavy_disk_pause", "", 100},
}

// page builds a Markdown document.
type page struct{ strings.Builder }

func (p *page) paragraph(format string, args ...any) { _, _ = fmt.Fprintf(p, format+"\n\n", args...) }

// table writes nothing if there are no rows. An empty title makes no heading.
func (p *page) table(title string, header []string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	if title != "" {
		p.paragraph("## %s", title)
	}
	for _, row := range append([][]string{header, slices.Repeat([]string{"---"}, len(header))}, rows...) {
		for _, cell := range row {
			p.WriteString("| " + plain(cell) + " ")
		}
		p.WriteString("|\n")
	}
	p.WriteString("\n")
}

// plain escapes text from a saved file, so that it cannot end a table's cell or become HTML.
var plain = strings.NewReplacer("|", `\|`, "\n", " ", "<", "&lt;").Replace

// number formats v with three significant digits, or with all the digits before the point if those are more.
func number(v float64) string {
	decimals := 0
	for size := math.Abs(v); size > 0 && size < 100 && decimals < 3; size *= 10 {
		decimals++
	}
	return strconv.FormatFloat(v, 'f', decimals, 64)
}

// Markdown returns a report to publish.
func (all *Results) Markdown() string {
	var p page
	p.paragraph("# Warren's benchmarks")
	if len(all.runs) > 0 {
		all.describeMachine(&p)
		all.listFigures(&p)
	}
	if len(all.failures) > 0 {
		p.paragraph("## Failed")
		p.paragraph("- %s", strings.Join(mapped(all.failures, plain), "\n- "))
	}
	return strings.TrimSpace(p.String())
}

func mapped[T any](items []T, f func(T) string) (out []string) {
	for _, item := range items {
		out = append(out, f(item))
	}
	return out
}

func (all *Results) describeMachine(p *page) {
	m := all.machine
	if m.underEmulation() && !m.Emulated && all.tiny.VMM != "" {
		p.paragraph("**But for those of `vmm`, these figures were taken under emulation, and are not figures on KVM.**")
	} else if m.underEmulation() {
		p.paragraph("**These figures were taken under emulation, and are not figures on KVM.**")
	}
	rows := [][]string{{"Warren", strings.Join(all.versions, ", ")}, {"Hardware", m.hardware()}, {"Kernel", "Linux " + m.Kernel}}
	if m.VMM != "" {
		rows = append(rows, []string{"VMM", m.VMM + " " + m.VMMVersion}, []string{"Accelerator", m.Accelerator},
			[]string{"Guests", fmt.Sprintf("%d vCPUs and %d MiB, unless a benchmark says otherwise", m.GuestCPUCount, m.GuestMemoryMB)})
	}
	if all.tiny.VMM != "" {
		rows = append(rows, []string{"VMM of `vmm`", all.tiny.vmm() + ", with a tiny guest that has no Linux"})
	}
	p.table("", []string{"Part", "Is"}, rows)
	var busy, small []string
	for _, name := range inOrder(all.runs) {
		steps := 0
		for _, res := range all.runs[name] {
			steps += res.Environment.BusyStarts
		}
		if all.small(name) {
			small = append(small, name)
		}
		if steps > 0 {
			busy = append(busy, fmt.Sprintf("%s (%d)", name, steps))
		}
	}
	if len(small) > 0 {
		p.paragraph("**Run at the smallest sizes, whose figures mean nothing:** %s.", plain(strings.Join(small, ", ")))
	}
	if len(busy) > 0 {
		p.paragraph("Other work is in these figures: the machine was not quiet before some timed steps of %s.", plain(strings.Join(busy, ", ")))
	}
}

func (all *Results) listFigures(p *page) {
	var judged, others, phases [][]string
	for _, t := range targets {
		if len(all.values(t.benchmark, t.key)) > 0 {
			judged = append(judged, append(all.figureRow(t.benchmark, t.key), t.String(), all.verdict(t)))
		}
	}
	for _, name := range inOrder(all.runs) {
		last := all.runs[name][len(all.runs[name])-1]
		for _, key := range slices.Sorted(maps.Keys(last.figures)) {
			if _, ok := TargetOf(name, key); !ok {
				others = append(others, all.figureRow(name, key))
			}
		}
		for _, series := range slices.Sorted(maps.Keys(last.Series)) {
			longer := slices.DeleteFunc(slices.Clone(last.Series[series].Phases), func(p Phase) bool { return p.P50 < 0.1 })
			if len(longer) > 0 {
				phases = append(phases, []string{name, series, strings.Join(mapped(longer, func(p Phase) string { return p.Name + " " + number(p.P50) }), ", ")})
			}
		}
	}
	columns := []string{"Benchmark", "Samples", "Key", "Each run (95% interval)"}
	p.table("Targets", append(slices.Clip(columns), "Target", "Result"), judged)
	all.listLatencies(p)
	p.table("Other figures", columns, others)
	p.table("Phases", []string{"Benchmark", "Series", "Medians of the last run, from 0.1 ms"}, phases)
}

func (all *Results) figureRow(benchmark, key string) []string {
	var samples, figures []string
	for _, res := range all.runs[benchmark] {
		if f, ok := res.figures[key]; ok {
			text := number(f.Value)
			if f.Low != f.High {
				text += fmt.Sprintf(" (%s to %s)", number(f.Low), number(f.High))
			}
			samples, figures = append(samples, strconv.Itoa(res.Samples)), append(figures, text)
		}
	}
	return []string{benchmark, strings.Join(slices.Compact(samples), ", "), "`" + key + "`", strings.Join(figures, "; ")}
}

func (all *Results) listLatencies(p *page) {
	header, withGoals := []string{"Operation", "p50", "p99", "Bare VMM, p50"}, all.machine.VMM == "firecracker"
	if withGoals {
		header = append(header, "Goal", "Result")
	}
	var rows [][]string
	for _, l := range headlines {
		values, floor := all.samples(l.benchmark, l.series), ""
		if len(values) == 0 {
			continue
		}
		if bare := all.samples(l.benchmark, l.floor); len(bare) > 0 {
			floor = number(median(bare))
		}
		row := []string{l.title, number(median(values)), number(quantile(values, 0.99)), floor}
		if withGoals {
			goal := Target{limit: l.goalMs}
			verdict := goal.Verdict(median(values))
			if all.machine.underEmulation() || all.small(l.benchmark) {
				verdict = "not judged"
			}
			row = append(row, goal.String(), verdict)
		}
		rows = append(rows, row)
	}
	p.table("Milliseconds", header, rows)
}
