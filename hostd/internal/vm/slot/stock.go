package slot

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// Auto leaves one of NewPool's numbers to the machine's size and to recent demand.
const Auto = -1

const (
	// memoryPerExtraSlot is how much memory a host must have for each slot that demand adds. An idle
	// slot uses a few MiB, so all of them together use about a hundredth.
	memoryPerExtraSlot = 512 << 20
	extraSlotsPerCore  = 4
	// addressesPerExtraSlot leaves most of a small sandbox network to sandboxes.
	addressesPerExtraSlot = 8

	// The least that Auto gives.
	minSpare   = 4
	minResumes = 16
	// minCaptures is the fewest shared captures that can have slots waiting.
	minCaptures = 8
)

// hostSize is what bounds a pool.
type hostSize struct {
	cores       int
	memoryBytes int64
	addresses   int
}

func (m *Maker) hostSize() hostSize {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // it fails only for a bad pointer
	size := hostSize{cores: runtime.NumCPU(), memoryBytes: int64(info.Totalram) * int64(info.Unit), addresses: m.Network.Slots()}
	if memory, err := m.Cgroups.Memory(); err == nil {
		size.memoryBytes = min(size.memoryBytes, memory.Limit)
	}
	return size
}

// limits are the sizes of a pool.
type limits struct {
	spare      int  // empty slots that are always kept
	fixedSpare bool // demand adds no empty slots
	extra      int  // slots that demand may add, to all stocks together
	captures   int  // shared ones that have slots waiting
	resumes    int  // slots for Expect
	parallel   int  // slots that are made at once
}

func (h hostSize) limits(spare, resumes int) limits {
	l := limits{
		spare: spare, fixedSpare: spare != Auto, resumes: resumes, parallel: (h.cores + 3) / 4,
		extra: min(extraSlotsPerCore*h.cores, int(h.memoryBytes/memoryPerExtraSlot), h.addresses/addressesPerExtraSlot),
	}
	l.captures = max(minCaptures, l.extra/16)
	if spare == Auto {
		l.spare = max(minSpare, l.extra/16)
	}
	if resumes == Auto {
		l.resumes = max(minResumes, l.extra/2)
	}
	return l
}

// stock holds the ready slots for one load. The pool's lock guards it.
type stock struct {
	load  Load // zero for empty slots
	ready []*Slot
	// making is the number of slots that are being made for it.
	making int
	// made is nil, or is closed once the slot that was begun last is made.
	made chan struct{}

	// base slots are kept whatever the demand, and extra ones because starts have found none ready.
	base, extra int
	// unused is the fewest that were ready at any time since the last review.
	unused int

	firstUse, expires time.Time
}

func (st *stock) want() int { return st.base + st.extra }

// fullness is the part of the wanted slots that are ready or being made.
func (st *stock) fullness() float64 {
	if st.want() == 0 {
		return 1
	}
	return float64(len(st.ready)+st.making) / float64(st.want())
}

// trim takes out the ready slots that are no longer wanted, and returns them.
func (st *stock) trim() []*Slot {
	n := max(0, len(st.ready)-st.want())
	surplus := st.ready[:n]
	st.ready = st.ready[n:]
	st.unused = min(st.unused, len(st.ready))
	return surplus
}

// retire makes the stock want no more slots, and returns those that it had.
func (st *stock) retire() []*Slot {
	st.base, st.extra = 0, 0
	return st.trim()
}

// review shrinks the stock by the extra slots that no start has needed since the last review, and returns them.
func (st *stock) review() []*Slot {
	st.extra = max(0, st.extra-st.unused)
	surplus := st.trim()
	st.unused = len(st.ready)
	return surplus
}
