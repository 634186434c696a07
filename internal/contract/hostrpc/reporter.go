package hostrpc

import (
	"context"
	"crypto/rand"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/relay"
)

// A node's copy of the state can lag, and so route a request to a sandbox that was deleted while its
// host could not be told. Such a node sets HeaderUnconfirmed. The host then passes the request on only
// if the leader has lately answered a report and wanted the VM.
const (
	// HeaderUnconfirmed says that the route is not from the leader, and that the node could ask it.
	HeaderUnconfirmed = "Warren-Unconfirmed"
	// RefusalUnconfirmed is a value of HeaderRefusal: the guest saw nothing, and the node must ask the leader.
	RefusalUnconfirmed = "unconfirmed"
	// ConfirmedFor is how long an answer counts, from when its report was made. A delete whose Stop
	// fails waits that long.
	ConfirmedFor = 3 * ReportInterval
	// confirmWait is how long a host holds a request for the answer to a new report.
	confirmWait = ReportInterval
)

// Reporter is a host's side of SendReport. It leaves out of each report the VMs that the leader knows.
// The zero value is ready for use. One goroutine makes the reports, and any may call Admit.
type Reporter struct {
	session string
	// number is that of the last report. taken is that of the last which the leader has taken, or 0.
	number, taken uint64
	idleLimits    []time.Duration
	// listed holds each VM as it was last listed. One that is gone stays until the leader knows that.
	listed map[VM]*listing
	// head only points to the first listing of the last report.
	head listing

	mu sync.Mutex
	// confirmed is when the last report that the leader took was made. unwanted is from the reply.
	confirmed time.Time
	unwanted  map[VM]bool
	answered  await.Signal
}

type listing struct {
	status VMStatus
	gone   bool
	// changed and seen are the numbers of the last reports in which the VM changed, and existed.
	changed, seen uint64
	// next is the listing that followed this one in the last report.
	next *listing
}

// Changes turns a report of all that the host has into the one to send. Call answer with the reply, if
// one comes. It fills in the reply's Renewed, and says whether the leader needs another report at once.
func (r *Reporter) Changes(report Report) (_ Report, answer func(*ReportReply) (again bool)) {
	if r.session == "" {
		r.session, r.listed = rand.Text(), map[VM]*listing{}
	}
	r.number++
	made, all := time.Now(), report.VMs
	report.Session, report.Number, report.Since, report.VMs = r.session, r.number, r.taken, nil
	l := &r.head
	for _, vm := range all {
		l = r.listingAfter(l, vm.VM)
		if l.seen = r.number; l.gone || !vm.Same(l.status, r.idleLimits) {
			l.changed = r.number
		}
		// A change is repeated until the leader has taken a report that has it. Each repeat can have
		// another IdleFor, and so counts as a change.
		if l.changed > r.taken {
			l.status, l.gone, l.changed, report.VMs = vm, false, r.number, append(report.VMs, vm)
		} else if vm.End == nil {
			report.Unlisted++
		}
	}
	if l.next = nil; len(r.listed) > len(all) {
		report.Gone = r.gone()
	}
	return report, func(reply *ReportReply) bool {
		if reply.Taken != report.Number {
			r.taken = 0
			return report.Since > 0
		}
		r.taken, r.idleLimits, reply.Renewed = reply.Taken, reply.IdleLimits, reply.Renewals(all)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.confirmed, r.unwanted = made, reply.unwanted()
		r.answered.Raise()
		return false
	}
}

// listingAfter returns a VM's listing, and makes one if it is new. VMs that keep their order need no lookup.
func (r *Reporter) listingAfter(previous *listing, id VM) *listing {
	if l := previous.next; l != nil && l.seen == r.number-1 && l.status.VM == id {
		return l
	}
	if r.listed[id] == nil {
		r.listed[id] = &listing{gone: true}
	}
	previous.next = r.listed[id]
	return previous.next
}

// gone returns the VMs that the host no longer has, and that the leader may still know.
func (r *Reporter) gone() (gone []VM) {
	for id, l := range r.listed {
		if l.seen == r.number {
			continue
		}
		if !l.gone {
			l.gone, l.changed = true, r.number
		}
		if r.taken > 0 && l.changed > r.taken {
			gone = append(gone, id)
		} else {
			delete(r.listed, id)
		}
	}
	return gone
}

// Admit reports whether a request for a guest may go on. If not, it has sent RefusalUnconfirmed.
func (r *Reporter) Admit(w http.ResponseWriter, req *http.Request, reportSoon func()) bool {
	if req.Header.Get(HeaderUnconfirmed) == "" {
		return true
	}
	req.Header.Del(HeaderUnconfirmed)
	epoch, _ := strconv.ParseUint(req.Header.Get(HeaderEpoch), 10, 64)
	if r.awaitWanted(req.Context(), VM{req.Header.Get(HeaderSandbox), epoch}, reportSoon) {
		return true
	}
	_, body := relay.TakeBody(w, req)
	defer body.Close()
	body.BeforeReply()
	w.Header().Set(HeaderRefusal, RefusalUnconfirmed)
	w.WriteHeader(http.StatusBadGateway)
	return false
}

// awaitWanted reports whether the leader has lately wanted the VM. If the last answer is too old or
// did not want it, it calls reportSoon, and waits briefly for a newer one.
func (r *Reporter) awaitWanted(ctx context.Context, vm VM, reportSoon func()) bool {
	for came := time.Now(); ; {
		r.mu.Lock()
		confirmed, unwanted, answered := r.confirmed, r.unwanted[vm], r.answered.Next()
		r.mu.Unlock()
		if !unwanted && time.Since(confirmed) < ConfirmedFor {
			return true
		} else if confirmed.After(came) {
			return false
		}
		reportSoon()
		select {
		case <-answered:
		case <-time.After(confirmWait - time.Since(came)):
			return false
		case <-ctx.Done():
			return false
		}
	}
}
