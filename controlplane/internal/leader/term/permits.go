package term

import (
	"container/list"
	"slices"
	"sync"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/internal/await"
)

// Party is who asks for a permit.
type Party struct {
	Team string
	// Slow work waits apart from the team's other work, and gets at most half of a host's permits.
	Slow bool
}

// Permits bounds one kind of work on each host. A permit that comes free goes to the party that has
// the fewest of that host's, and among equals to the one that has gone longest without a new one. A
// party's own tickets are served in order.
type Permits struct {
	// Limit gives the number of permits of a host with that many CPUs. It is at least 2.
	Limit func(cpus int) int

	mu sync.Mutex
	// hosts has those whose permits are held or waited for.
	hosts map[string]*hostPermits
	// clock counts arrivals and grants, to put them in order.
	clock uint64
}

type hostPermits struct {
	limit, held int
	parties     map[Party]*share
}

// share is what one party holds and waits for on one host.
type share struct {
	held int
	// since is the clock at its last grant, or before that at its arrival.
	since   uint64
	waiting list.List
}

// Ticket is a claim to one permit, of any of the hosts that it has asked. One goroutine uses it.
type Ticket struct {
	// Granted receives when the ticket has got a permit, which the next Ask returns.
	Granted chan struct{}

	permits *Permits
	party   Party
	// host is where it holds a permit. Until then, places has its place in each host's line.
	host   string
	places map[string]*list.Element
}

// NewTicket returns a ticket that needs Release, whether or not it gets a permit.
func (p *Permits) NewTicket(party Party) *Ticket {
	return &Ticket{Granted: make(chan struct{}, 1), permits: p, party: party, places: map[string]*list.Element{}}
}

// Acquire waits for a permit of one host, for as long as the term lasts.
func (p *Permits) Acquire(t *Term, host, team string) (release func(), err error) {
	ticket := p.NewTicket(Party{Team: team})
	if _, ok := ticket.Ask(t.Fleet.Status(host)); ok {
		return ticket.Release, nil
	}
	select {
	case <-ticket.Granted:
		return ticket.Release, nil
	case <-t.Ctx.Done():
		ticket.Release()
		return nil, ErrSteppedDown
	}
}

// Ask returns the one of the hosts whose permit the ticket holds, and gives up a permit of any other.
// If it holds none, it takes one of the least busy host, and of the first among equals. If none is
// free, it joins the lines that it is not in yet.
func (t *Ticket) Ask(hosts ...fleet.Status) (_ fleet.Status, ok bool) {
	p := t.permits
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.IndexFunc(hosts, func(h fleet.Status) bool { return h.ID == t.host }); i >= 0 && t.host != "" {
		return hosts[i], true
	}
	t.giveBack()
	best, least := -1, 1.0
	for i, h := range hosts {
		busy := 0.0
		if on := p.hosts[h.ID]; on != nil {
			// A new leader learns a host's size only from its first report.
			on.limit = p.Limit(h.CPUs)
			if p.serve(h.ID); t.host != "" {
				return h, true
			} else if !on.admits(t.party) {
				continue
			}
			busy = float64(on.held) / float64(on.limit)
		}
		if busy < least {
			best, least = i, busy
		}
	}
	if best >= 0 {
		p.shareOf(hosts[best], t.party)
		t.grant(hosts[best].ID)
		return hosts[best], true
	}
	for _, h := range hosts {
		if t.places[h.ID] == nil {
			t.places[h.ID] = p.shareOf(h, t.party).waiting.PushBack(t)
		}
	}
	return fleet.Status{}, false
}

// Release gives up the ticket's permit, or its places in the lines.
func (t *Ticket) Release() {
	t.permits.mu.Lock()
	defer t.permits.mu.Unlock()
	t.leaveLines()
	t.giveBack()
}

// The methods below need the mutex of Permits.

func (t *Ticket) grant(host string) {
	p := t.permits
	on := p.hosts[host]
	s := on.parties[t.party]
	p.clock++
	t.host, on.held, s.held, s.since = host, on.held+1, s.held+1, p.clock
	t.leaveLines()
}

func (t *Ticket) leaveLines() {
	for host, place := range t.places {
		t.permits.hosts[host].parties[t.party].waiting.Remove(place)
		t.permits.forgetIfUnused(host, t.party)
	}
	clear(t.places)
}

func (t *Ticket) giveBack() {
	if t.host == "" {
		return
	}
	p, host := t.permits, t.host
	p.hosts[host].held--
	p.hosts[host].parties[t.party].held--
	t.host = ""
	p.serve(host)
	p.forgetIfUnused(host, t.party)
}

func (on *hostPermits) admits(party Party) bool {
	s := on.parties[party]
	return on.held < on.limit && (!party.Slow || s == nil || s.held < on.limit/2)
}

// serve gives the host's free permits to the tickets that wait.
func (p *Permits) serve(host string) {
	for on := p.hosts[host]; on.held < on.limit; {
		var next *share
		for party, s := range on.parties {
			if s.waiting.Len() > 0 && on.admits(party) && (next == nil || s.held < next.held || s.held == next.held && s.since < next.since) {
				next = s
			}
		}
		if next == nil {
			return
		}
		t, _ := next.waiting.Front().Value.(*Ticket)
		t.grant(host)
		await.Nudge(t.Granted)
	}
}

func (p *Permits) shareOf(h fleet.Status, party Party) *share {
	if p.hosts == nil {
		p.hosts = map[string]*hostPermits{}
	}
	on := p.hosts[h.ID]
	if on == nil {
		on = &hostPermits{limit: p.Limit(h.CPUs), parties: map[Party]*share{}}
		p.hosts[h.ID] = on
	}
	if on.parties[party] == nil {
		p.clock++
		on.parties[party] = &share{since: p.clock}
	}
	return on.parties[party]
}

func (p *Permits) forgetIfUnused(host string, party Party) {
	on := p.hosts[host]
	if s := on.parties[party]; s.held == 0 && s.waiting.Len() == 0 {
		if delete(on.parties, party); len(on.parties) == 0 {
			delete(p.hosts, host)
		}
	}
}
