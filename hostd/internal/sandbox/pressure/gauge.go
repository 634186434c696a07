package pressure

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/cgroup"
)

// riseTime is how long growth counts as recent.
const riseTime = time.Minute

// Gauge reads the memory of the cgroup that holds the sandboxes, and of all that bounds it: the
// given limit, the cgroups above and the machine. It is for one goroutine.
type Gauge struct {
	parent *cgroup.Parent
	limit  int64

	settled int64 // what was used before the recent growth
	readAt  time.Time
}

// NewGauge takes a limit in bytes, or 0 for none but those of the cgroups and the machine. Where
// the kernel can, it is also told to slow the sandboxes down just short of the limit.
func NewGauge(parent *cgroup.Parent, limit int64) (*Gauge, error) {
	g := &Gauge{parent: parent, limit: cmp.Or(limit, math.MaxInt64)}
	r, err := g.Read()
	if err != nil {
		return nil, err
	}
	return g, parent.ThrottleAt(r.Limit - min(r.Limit/100, maxStepBytes/8))
}

// Read takes a reading.
func (g *Gauge) Read() (Reading, error) {
	total, available, err := machine()
	if err != nil {
		return Reading{}, err
	}
	m, err := g.parent.Memory()
	if err != nil {
		return Reading{}, err
	}
	r := Reading{Limit: min(g.limit, m.Limit, total), Used: m.Used}
	r.Available = max(0, min(r.Limit-r.Used, m.Available, available))

	aged := min(1, float64(time.Since(g.readAt))/float64(riseTime))
	g.settled, g.readAt = min(r.Used, g.settled+int64(aged*float64(r.Used-g.settled))), time.Now()
	r.Rise = r.Used - g.settled
	return r, nil
}

func machine() (total, available int64, err error) {
	info, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return 0, 0, err
	}
	for line := range strings.Lines(string(info)) {
		var kib int64
		if _, err := fmt.Sscanf(line, "MemTotal: %d", &kib); err == nil {
			total = kib << 10
		} else if _, err := fmt.Sscanf(line, "MemAvailable: %d", &kib); err == nil {
			return total, kib << 10, nil
		}
	}
	return 0, 0, fmt.Errorf("/proc/meminfo has no MemAvailable: %.100q", info)
}
