package vms

import (
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// reports remembers the VMs that each host has reported, and which of them must be compared with their
// records: those for which either side has changed, and those that differed last time.
type reports struct {
	// comparing is a slot for the comparison of a whole host, so that a new leader spends one core on that.
	comparing chan struct{}

	// mu is taken after a host's.
	mu sync.Mutex
	// seen is the view up to which the changes of records have been noted.
	seen  state.View
	hosts map[string]*hostVMs
}

// hostVMs is what one host has reported.
type hostVMs struct {
	// changed holds the VMs whose records have changed since the last report. It needs the mutex of reports.
	changed map[hostrpc.VM]bool

	mu sync.Mutex
	// session and number are those of the last report that was taken.
	session string
	number  uint64
	// vms is nil until the host has listed them all.
	vms map[hostrpc.VM]*reportedVM
	// unsettled holds the VMs to compare at each report, until they agree with their records. It has all
	// that are reported and not wanted.
	unsettled map[hostrpc.VM]bool
	// idle has the team of each VM that is to be paused for idleness, until the VM or its record changes.
	idle   map[hostrpc.VM]string
	leased int
	// idleLimits counts the VMs that have each idleLimit but 0.
	idleLimits map[time.Duration]int
}

type reportedVM struct {
	hostrpc.VMStatus
	// idleLimit is its policy's, as of the last comparison.
	idleLimit time.Duration
	// digestChecked says that Digest has been compared with the record's.
	digestChecked bool
}

func (rs *reports) of(host string) *hostVMs {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.hosts[host] == nil {
		rs.hosts[host] = &hostVMs{unsettled: map[hostrpc.VM]bool{}, idle: map[hostrpc.VM]string{}, idleLimits: map[time.Duration]int{}}
	}
	return rs.hosts[host]
}

// noteChange needs rs.mu. A host that has not reported yet will be compared whole.
func (rs *reports) noteChange(sb state.Sandbox) {
	if h := rs.hosts[sb.Host]; h != nil && sb.HasVM() {
		if h.changed == nil {
			h.changed = map[hostrpc.VM]bool{}
		}
		h.changed[sb.VM()] = true
	}
}

// catchUp returns the present view, and adds the VMs whose records have changed to those of the locked
// host that are unsettled.
func (o *Owner) catchUp(h *hostVMs) state.View {
	rs := &o.reports
	rs.mu.Lock()
	defer rs.mu.Unlock()
	view := o.term.View()
	for was, is := range view.SandboxesChangedSince(rs.seen) {
		rs.noteChange(was)
		rs.noteChange(is)
	}
	done := map[[2]string]bool{}
	for p := range view.Pools().ChangedSince(rs.seen) {
		was, is := rs.seen.Pools().PolicyOf(p.Team, p.TemplateID), view.Pools().PolicyOf(p.Team, p.TemplateID)
		if of := [2]string{p.Team, p.TemplateID}; !done[of] && (was.OnHostLoss != is.OnHostLoss || was.PauseAfterIdle != is.PauseAfterIdle) {
			done[of] = true
			for _, phase := range []state.Phase{state.Warm, state.Running} {
				for sb := range view.SandboxesOf(p, phase) {
					rs.noteChange(sb)
				}
			}
		}
	}
	for id := range h.changed {
		h.unsettled[id] = true
	}
	rs.seen, h.changed = view, nil
	return view
}

// compareAgain has the sandbox's VM compared with its record at its host's next report.
func (o *Owner) compareAgain(id string) {
	sb, _ := o.term.View().SandboxByID(id)
	o.reports.mu.Lock()
	defer o.reports.mu.Unlock()
	o.reports.noteChange(sb)
}

// ForgetHost drops what a host has reported that was removed from the cluster.
func (o *Owner) ForgetHost(host string) {
	o.reports.mu.Lock()
	defer o.reports.mu.Unlock()
	delete(o.reports.hosts, host)
}

// CountKept counts the host's VMs that run, and are KeptUntilConfirmed. That is not known until it has listed them.
func (o *Owner) CountKept(view state.View, host string) (n int, known bool) {
	h := o.reports.of(host)
	h.mu.Lock()
	defer h.mu.Unlock()
	for id := range h.unsettled {
		if sb, _ := view.SandboxByID(id.Sandbox); h.vms[id] != nil && h.vms[id].End == nil && KeptUntilConfirmed(view, sb, id) {
			n++
		}
	}
	return n, h.vms != nil
}

// The methods below need the host's mutex.

// follows reports whether the host's VMs are known after the report. That is not so for one that a later
// one has overtaken, or that lists the changes since a report which this leader has not taken.
func (h *hostVMs) follows(r hostrpc.Report) bool {
	if r.Session == "" || r.Session != h.session {
		return r.Since == 0
	}
	return r.Since <= h.number && h.number < r.Number
}

// take applies a report that follows, and calls changed for each VM that is not as it was known.
func (h *hostVMs) take(r hostrpc.Report, changed func(hostrpc.VM)) {
	if h.session, h.number = r.Session, r.Number; h.vms == nil {
		h.vms = make(map[hostrpc.VM]*reportedVM, len(r.VMs))
	}
	limits := h.listIdleLimits()
	for _, status := range r.VMs {
		vm := h.vms[status.VM]
		if vm == nil {
			vm = &reportedVM{}
			h.vms[status.VM] = vm
		}
		if !vm.Same(status, limits) {
			changed(status.VM)
		}
		h.set(vm, status)
	}
	gone := r.Gone
	if r.Since == 0 && len(h.vms) > len(r.VMs) {
		listed := make(map[hostrpc.VM]bool, len(r.VMs))
		for _, status := range r.VMs {
			listed[status.VM] = true
		}
		for id := range h.vms {
			if !listed[id] {
				gone = append(gone, id)
			}
		}
	}
	for _, id := range gone {
		if vm := h.vms[id]; vm != nil {
			h.set(vm, hostrpc.VMStatus{})
			h.setIdleLimit(vm, 0)
			delete(h.vms, id)
			changed(id)
		}
	}
}

func (h *hostVMs) set(vm *reportedVM, status hostrpc.VMStatus) {
	if vm.Leased() {
		h.leased--
	}
	if status.Leased() {
		h.leased++
	}
	vm.VMStatus, vm.digestChecked = status, vm.digestChecked && vm.Digest == status.Digest
}

func (h *hostVMs) setIdleLimit(vm *reportedVM, limit time.Duration) {
	if h.idleLimits[vm.idleLimit]--; h.idleLimits[vm.idleLimit] <= 0 {
		delete(h.idleLimits, vm.idleLimit)
	}
	if vm.idleLimit = limit; limit > 0 {
		h.idleLimits[limit]++
	}
}

func (h *hostVMs) listIdleLimits() (limits []time.Duration) {
	for limit := range h.idleLimits {
		limits = append(limits, limit)
	}
	return limits
}
