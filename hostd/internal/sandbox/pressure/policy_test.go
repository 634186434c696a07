package pressure

import (
	"cmp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const mib = 1 << 20

// left is a host of 2,000 MiB, whose step is 100.
func left(available int64) Reading {
	return Reading{Limit: 2000 * mib, Used: (2000 - available) * mib, Available: available * mib}
}

func orders(p Plan) string {
	var words []string
	for _, o := range p.Orders {
		word := string(o.Evict)
		if o.Freeze {
			word = strings.TrimSuffix("freeze+"+word, "+")
		}
		words = append(words, cmp.Or(word, "-"))
	}
	return strings.Join(words, " ")
}

func TestTheMeasuresComeInOrder(t *testing.T) {
	guests := []Guest{
		{Private: 100 * mib, Idle: time.Minute},
		{Private: 150 * mib, Idle: time.Hour},
		{Private: 500 * mib, Configured: 500 * mib, Growing: true},
		{Private: 300 * mib, Growing: true},
		{Private: 600 * mib, Called: true},
	}
	for _, c := range []struct {
		available      int64
		level          Level
		create, resume bool
		orders         string
	}{
		{500, Normal, true, true, "- - - - -"},
		{450, Reclaiming, true, true, "- - - - -"},
		{350, Refusing, false, true, "- - - - -"},
		{260, Pausing, false, false, "- idle - - -"},
		{150, Freezing, false, false, "idle idle - freeze -"},
		{50, Freezing, false, false, "idle idle freeze freeze -"},
		{10, Freezing, false, false, "idle idle freeze+busy freeze -"},
	} {
		p := Decide(left(c.available), guests)
		if p.Level != c.level || p.Admits(0, false) != c.create || p.Admits(0, true) != c.resume || orders(p) != c.orders {
			t.Errorf("%d MiB left: got %s, create %v, resume %v, %q; want %+v", c.available, p.Level, p.Admits(0, false), p.Admits(0, true), orders(p), c)
		}
	}
	if Decide(left(500), nil).Admits(4, false) {
		t.Error("VMs that are starting take no room")
	}
}

func TestPausingGoesOnUntilSandboxesAreAdmitted(t *testing.T) {
	guests := []Guest{{Private: 90 * mib, Idle: time.Hour}, {Private: 90 * mib, Idle: time.Minute, Order: Order{Evict: hostrpc.EvictIdle}}}
	for available, want := range map[int64]string{350: "- idle", 400: "- -"} {
		if got := orders(Decide(left(available), guests)); got != want {
			t.Errorf("%d MiB left: got %q, want %q", available, got, want)
		}
	}
}

func TestOtherProgramsShrinkTheSteps(t *testing.T) {
	if p := Decide(Reading{Limit: 64 << 30, Available: 2 << 30}, nil); p.Level != Normal || !p.Admits(0, false) {
		t.Errorf("a machine with 2 GiB to spare is %s", p.Level)
	}
}

// Each simulated guest grows to its size, works for a while and frees it all. A pause takes a second.
func TestGuestsThatWantTwiceTheLimitAllFinishWithinIt(t *testing.T) {
	const tick = 50 * time.Millisecond
	for name, c := range map[string]struct {
		work   time.Duration
		paused bool
	}{
		"brief work is not interrupted": {5 * time.Second, false},
		"long work takes turns":         {5 * time.Minute, true},
	} {
		type guest struct {
			Guest
			toGrow        int64
			work, pausing time.Duration
			paused        bool
		}
		var all []*guest
		for range 4 {
			all = append(all, &guest{Guest: Guest{Configured: 1024 * mib, Called: true}, toGrow: 1000 * mib, work: c.work})
		}
		pauses := 0
		for elapsed := time.Duration(0); len(all) > 0; elapsed += tick {
			var running []Guest
			r := left(2000)
			for _, g := range all {
				if !g.paused {
					running, r.Used = append(running, g.Guest), r.Used+g.Private
				}
			}
			if r.Available, r.Rise = r.Limit-r.Used, r.Used; r.Available < 0 || elapsed > time.Hour {
				t.Fatalf("%s: after %s, %d MiB are used by %+v", name, elapsed, r.Used/mib, running)
			}
			p := Decide(r, running)
			for _, g := range all {
				if g.paused {
					g.paused = !p.Admits(0, true)
					continue
				}
				g.Order, p.Orders = p.Orders[0], p.Orders[1:]
				switch {
				case g.Evict != "" && g.pausing >= time.Second:
					g.Guest, g.paused, g.pausing = Guest{Configured: g.Configured}, true, 0
					pauses++
				case g.Evict != "":
					g.pausing += tick
				case g.Freeze:
					g.FrozenFor += tick
				case g.toGrow > 0:
					g.Private, g.toGrow, g.Growing, g.FrozenFor = g.Private+10*mib, g.toGrow-10*mib, true, 0
				default:
					g.work, g.Growing, g.FrozenFor = g.work-tick, false, 0
				}
			}
			all = slices.DeleteFunc(all, func(g *guest) bool { return g.work <= 0 })
		}
		if pauses > 0 != c.paused {
			t.Errorf("%s: %d pauses", name, pauses)
		}
	}
}
