package bench

import (
	"errors"
	"fmt"
	"html"
	"strings"
)

// charted are the chart's rows. Each sets a series against its floor, and key is the figure that they give.
var charted = []struct{ title, detail, benchmark, series, floor, key string }{
	{"Pause", "tiny guest, 64 MiB scattered", VMMName, "pause", "floor_pause", "pause_ratio"},
	{"Checkpoint", "tiny guest, its stop", VMMName, "checkpoint", "floor_checkpoint", "checkpoint_ratio"},
	{"Resume", "tiny guest, writing 64 MiB", VMMName, "resume", "floor_resume", "resume_ratio"},
	{"Start", "tiny guest, writing 64 MiB", VMMName, "start", "floor_start", "start_ratio"},
	{"Start", "to the first output", "start", "start", "floor_start", "overhead_ms"},
	{"Start from a pool", "to the first output", "start", "pool_start", "floor_pool_start", "pool_overhead_ms"},
	{"Resume", "to the first output", "pause", "resume", "floor_resume", "resume_overhead_ms"},
	{"Pause", "64 MiB changed", "pause", "pause", "floor_snapshot", "ratio"},
	{"Checkpoint", "the guest's stop", "pause", "checkpoint_stop", "floor_snapshot", "checkpoint_ratio"},
	{"Fork 16", "until all have answered", "fork", "fork", "floor_fork", "ratio"},
	{"Resume 16", "until all have answered", "resume", "resumes", "floor_resumes", "ratio"},
}

// The chart's layout, in pixels, and its colours.
const (
	chartWidth, chartMargin = 840, 20
	chartTop, rowHeight     = 100, 52
	barLeft, barWidth       = 190, 370
	barHeight               = 16
	verdictLeft             = 650

	ink, faint              = "#1f2328", "#59636e"
	warrenColor, floorColor = "#0969da", "#afb8c1"
	metColor, missedColor   = "#1a7f37", "#cf222e"
)

type canvas struct{ strings.Builder }

func (c *canvas) text(x, y, size int, color, weight, s string) {
	_, _ = fmt.Fprintf(c, `<text x="%d" y="%d" font-size="%d" fill="%s" font-weight="%s">%s</text>`+"\n", x, y, size, color, weight, html.EscapeString(s))
}

func (c *canvas) box(x, y, width, height int, color string) {
	_, _ = fmt.Fprintf(c, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/>`+"\n", x, y, width, height, color)
}

func (c *canvas) bar(y int, ms, longest float64, color string) {
	width := max(1, int(barWidth*ms/max(longest, 0.001)))
	c.box(barLeft, y, width, barHeight, color)
	c.text(barLeft+width+6, y+barHeight-4, 12, ink, "normal", number(ms)+" ms")
}

// Chart returns an SVG of Warren's times beside the bare VMM's: the medians of all runs' samples.
func (all *Results) Chart() (string, error) {
	var c canvas
	y := chartTop
	for _, row := range charted {
		own, bare := all.samples(row.benchmark, row.series), all.samples(row.benchmark, row.floor)
		if len(own) == 0 || len(bare) == 0 || len(all.values(row.benchmark, row.key)) == 0 {
			continue
		}
		warren, floor := median(own), median(bare)
		c.box(chartMargin, y, chartWidth-2*chartMargin, 1, "#e6eaef")
		c.text(chartMargin, y+23, 14, ink, "bold", row.title)
		c.text(chartMargin, y+40, 12, faint, "normal", row.detail)
		c.bar(y+9, warren, max(warren, floor), warrenColor)
		c.bar(y+11+barHeight, floor, max(warren, floor), floorColor)

		target, _ := TargetOf(row.benchmark, row.key)
		figure, unit := fmt.Sprintf("%.2f", warren/floor), "×"
		if strings.HasSuffix(row.key, "_ms") {
			figure, unit = fmt.Sprintf("%+.1f", warren-floor), " ms"
		}
		verdict, color := all.verdict(target), faint
		if strings.HasPrefix(verdict, "met") {
			color = metColor
		} else if strings.HasPrefix(verdict, "missed") {
			color = missedColor
		}
		c.text(verdictLeft, y+23, 14, color, "bold", figure+unit)
		c.text(verdictLeft, y+40, 12, faint, "normal", target.String()+unit+": "+verdict)
		y += rowHeight
	}
	if y == chartTop {
		return "", errors.New("a chart needs results of vmm, start, pause, fork or resume")
	}

	machine := all.machine
	if machine.VMM == "" {
		machine = all.tiny
	}
	title := "Warren against the bare VMM"
	if all.machine.underEmulation() {
		title += ", under emulation: not figures on KVM"
	}
	c.text(chartMargin, 32, 17, ink, "bold", title)
	c.text(chartMargin, 53, 12, faint, "normal", machine.String())
	c.text(chartMargin, 87, 12, faint, "normal", "Medians; a scale per row")
	c.box(barLeft, 77, 12, 12, warrenColor)
	c.text(barLeft+18, 87, 12, ink, "normal", "Warren")
	c.box(barLeft+180, 77, 12, 12, floorColor)
	c.text(barLeft+198, 87, 12, ink, "normal", "The VMM alone")
	c.text(verdictLeft, 87, 12, faint, "normal", "Figure, and its target")
	// The background makes it legible on a dark page too.
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="Helvetica, Arial, sans-serif" role="img">
<title>%s</title>
<rect width="%[1]d" height="%[2]d" fill="#ffffff"/>
%[4]s</svg>`, chartWidth, y+8, title, c.String()), nil
}
