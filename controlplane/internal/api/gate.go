package api

import (
	"net/http"
	"sync"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// DefaultMaxRequests is the default of Config.MaxRequests.
const DefaultMaxRequests = 8192

// lane is a kind of request that has its own bound, so that a pile of creates leaves room to look
// and to delete.
type lane string

const (
	reads   lane = "read"
	deletes lane = "delete"
	changes lane = "change"
)

func laneOf(method string) lane {
	switch method {
	case http.MethodGet, http.MethodHead:
		return reads
	case http.MethodDelete:
		return deletes
	}
	return changes
}

// gate bounds the requests of one lane that are being served or wait in any queue behind it.
type gate struct {
	limit int

	mu    sync.Mutex
	total int
	teams map[string]int
}

// enter lets a team hold only as many places as are still free. So one team alone gets half of
// them, and whatever others do, there is room for a team that holds few.
func (g *gate) enter(team string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.teams[team] >= g.limit-g.total {
		return rpc.Errorf(rpc.Busy, "too many requests are in progress, %d of them the team's", g.teams[team])
	}
	g.total++
	g.teams[team]++
	return nil
}

func (g *gate) leave(team string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.total--
	if g.teams[team]--; g.teams[team] == 0 {
		delete(g.teams, team)
	}
}

func (g *gate) inside() float64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	return float64(g.total)
}
