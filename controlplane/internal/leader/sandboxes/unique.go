package sandboxes

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ErrNotUnique refuses a create whose unique metadata another sandbox has.
var ErrNotUnique = rpc.Errorf(rpc.Conflict, "the metadata is not unique")

// holdUnique refuses a create if a live sandbox of the team has its value for the key req.UniqueMetadata. It keeps other
// creates with that value waiting until release. Raft need not check again: only the leader commits, and a new one has
// applied all that the last one did.
func (o *Owner) holdUnique(ctx context.Context, req CreateRequest) (release func(), err error) {
	key := req.UniqueMetadata
	if key == "" {
		return func() {}, nil
	}
	value, ok := req.Settings.Metadata[key]
	if !ok {
		return nil, rpc.Errorf(rpc.Invalid, "unique_metadata is %.100q, which is not a key of the metadata", key)
	}
	// An idempotency key has no spaces, so the two kinds of lock cannot meet.
	if release, err = o.keys.Queue(ctx, o.term, fmt.Sprintf("%s %q %q", req.Team, key, value)); err != nil {
		return nil, err
	}
	if id := o.unique.find(o.term.Store, req.Team, key, value); id != "" {
		release()
		return nil, fmt.Errorf("%w: sandbox %s has %.100q for %.100q", ErrNotUnique, id, value, key)
	}
	return release, nil
}

const (
	// maxUniqueKeys bounds the indexes of one team. docs/using/api.md states it.
	maxUniqueKeys = 8
	// minIndexLife is the least number of new sandboxes that an index lasts for.
	minIndexLife = 1024
)

// uniqueIndexes finds sandboxes by the keys of metadata that creates have named as unique. An index of all metadata in
// the state would cost every node memory for every sandbox. These cost only the leader, for the teams that use them.
// The zero value is ready.
type uniqueIndexes struct {
	mu sync.Mutex
	// teams has each team's indexes, the last used last.
	teams map[string][]*uniqueIndex
}

// uniqueIndex has the IDs of one team's sandboxes by their value for one key. Entries are checked against the state
// when they are used, and never deleted. Instead the index is dropped once the team has made as many sandboxes as it
// had, and the next create that needs it scans again.
type uniqueIndex struct {
	key  string
	scan sync.Once
	// scanned is written only by the scan. The fields after it need the mutex.
	scanned map[string][]string
	noted   map[string][]string
	// age counts the team's new sandboxes. life is 0 until the scan has ended.
	age, life int
}

// note takes in sandboxes whose commit has just returned. One that failed may have taken effect too.
func (u *uniqueIndexes) note(sandboxes ...state.Sandbox) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, sb := range sandboxes {
		indexes := u.teams[sb.Team]
		for _, index := range indexes {
			index.age++
			if value, ok := sb.Metadata[index.key]; ok {
				index.noted[value] = append(index.noted[value], sb.ID)
			}
		}
		if indexes = slices.DeleteFunc(indexes, func(index *uniqueIndex) bool { return index.life > 0 && index.age > index.life }); len(indexes) > 0 {
			u.teams[sb.Team] = indexes
		} else {
			delete(u.teams, sb.Team)
		}
	}
}

// find returns a running or paused sandbox of the team that has the value for the key, or "".
func (u *uniqueIndexes) find(store *state.Store, team, key, value string) string {
	index := u.indexOf(team, key)
	// The index takes notes before the scan begins, so a sandbox that the scan misses is noted.
	index.scan.Do(func() {
		view, seen := store.View(), 0
		for _, phase := range []state.Phase{state.Running, state.Paused} {
			for sb := range view.TeamSandboxesIn(team, phase) {
				seen++
				if value, ok := sb.Metadata[key]; ok {
					index.scanned[value] = append(index.scanned[value], sb.ID)
				}
			}
		}
		u.mu.Lock()
		defer u.mu.Unlock()
		index.life = max(seen, minIndexLife)
	})
	u.mu.Lock()
	noted := index.noted[value]
	u.mu.Unlock()
	// The newest is the likeliest to live.
	view := store.View()
	for _, ids := range [][]string{noted, index.scanned[value]} {
		for _, id := range slices.Backward(ids) {
			// After a claim that failed, the ID can be that of a sandbox with other metadata.
			sb, _ := view.SandboxByID(id)
			if has, ok := sb.Metadata[key]; ok && has == value && (sb.Phase == state.Running || sb.Phase == state.Paused) {
				return id
			}
		}
	}
	return ""
}

func (u *uniqueIndexes) indexOf(team, key string) (index *uniqueIndex) {
	u.mu.Lock()
	defer u.mu.Unlock()
	indexes := u.teams[team]
	if i := slices.IndexFunc(indexes, func(index *uniqueIndex) bool { return index.key == key }); i >= 0 {
		index = indexes[i]
		indexes = slices.Delete(indexes, i, i+1)
	} else {
		index = &uniqueIndex{key: key, scanned: map[string][]string{}, noted: map[string][]string{}}
		if len(indexes) == maxUniqueKeys {
			indexes = slices.Delete(indexes, 0, 1)
		}
	}
	if u.teams == nil {
		u.teams = map[string][]*uniqueIndex{}
	}
	u.teams[team] = append(indexes, index)
	return index
}
