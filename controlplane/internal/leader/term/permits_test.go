package term

import (
	"fmt"
	"slices"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

var small, large = fleet.Status{ID: "small"}, fleet.Status{ID: "large", Report: hostrpc.Report{CPUs: 64}}

func limit(cpus int) int { return max(8, cpus/4) }

func ask(p *Permits, party Party, n int, hosts ...fleet.Status) (tickets []*Ticket) {
	for range n {
		t := p.NewTicket(party)
		t.Ask(hosts...)
		tickets = append(tickets, t)
	}
	return tickets
}

func wantHeld(t *testing.T, tickets []*Ticket, want string) {
	t.Helper()
	held := map[string]int{}
	for _, ticket := range tickets {
		if ticket.host != "" {
			held[ticket.party.Team+" on "+ticket.host]++
		}
	}
	if got := fmt.Sprint(held); got != "map["+want+"]" {
		t.Fatalf("the permits are %s, want %s", got, want)
	}
}

func TestFreePermitsGoToTheTeamThatHasTheFewest(t *testing.T) {
	p := Permits{Limit: limit}
	a, b := ask(&p, Party{Team: "a"}, 100, small), ask(&p, Party{Team: "b"}, 100, small)
	all := slices.Concat(a, b)
	wantHeld(t, all, "a on small:8")
	for _, ticket := range a[:4] {
		ticket.Release()
	}
	wantHeld(t, all, "a on small:4 b on small:4")
	if a[4].Release(); len(a[8].Granted) != 1 {
		t.Error("the team's first in line was not told of its permit")
	}
	for _, ticket := range slices.Backward(all) {
		ticket.Release()
	}
	if len(p.hosts) > 0 {
		t.Errorf("%d hosts are remembered after the last release", len(p.hosts))
	}
}

func TestMoreTeamsThanPermitsTakeTurns(t *testing.T) {
	p := Permits{Limit: limit}
	running := ask(&p, Party{Team: "first"}, 8, small)
	var teams [][]*Ticket
	for i := range 20 {
		teams = append(teams, ask(&p, Party{Team: fmt.Sprint(i)}, 3, small))
	}
	for turn := range 60 {
		running[0].Release()
		next := teams[turn%20][turn/20]
		if running = append(running[1:], next); next.host == "" {
			t.Fatalf("turn %d was not that of team %s", turn, next.party.Team)
		}
	}
}

func TestWorkSpreadsByHostsSizesAndTakesWhicheverComesFree(t *testing.T) {
	p := Permits{Limit: limit}
	tickets := ask(&p, Party{Team: "a"}, 12, small, large)
	wantHeld(t, tickets, "a on large:8 a on small:4")
	tickets = append(tickets, ask(&p, Party{Team: "a"}, 14, small, large)...)
	wantHeld(t, tickets, "a on large:16 a on small:8")

	tickets[1].Release()
	if host, ok := tickets[24].Ask(small, large); !ok || host.ID != large.ID {
		t.Fatalf("the first in line got %q", host.ID)
	}
	// A permit of a host that no longer suits goes to the next in line.
	if _, ok := tickets[24].Ask(small); ok || tickets[25].host != large.ID {
		t.Fatalf("it kept its permit: %v, and the next has one of %q", ok, tickets[25].host)
	}
}

func TestSlowWorkLeavesHalfOfEachHost(t *testing.T) {
	p := Permits{Limit: limit}
	slow := ask(&p, Party{Team: "a", Slow: true}, 20, small, large)
	wantHeld(t, slow, "a on large:8 a on small:4")
	other := ask(&p, Party{Team: "a"}, 5, small)
	wantHeld(t, other, "a on small:4")
	other[0].Release()
	other[1].Release()
	wantHeld(t, other, "a on small:3")
	wantHeld(t, slow, "a on large:8 a on small:4")
}
