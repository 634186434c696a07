package state

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestATeamsOldestFormerNamesMakeRoom(t *testing.T) {
	s := NewStore()
	lose := func(team, name string, second int) {
		apply(t, s, AddTemplate{Template{ID: "t", Team: team, Name: name}}, DeleteTemplate{Team: team, ID: "t", At: at(second)})
	}
	apply(t, s, PutTeam{Team: Team{Name: "a"}})
	lose("a-b", "first", 1)
	lose("a", "first", 1)
	full := &tx{txn: s.db.Load().next()}
	for i := range MaxFormerNames - 1 {
		formerNames.put(full.txn, formerName{Team: "a", Name: fmt.Sprint("n", i), At: at(2)})
	}
	s.db.Store(full.txn.seal())
	want := func(team, source string, image bool) {
		t.Helper()
		if got := s.View().Templates().NamesImage(team, source); got != image {
			t.Errorf("NamesImage(%q, %q) = %v", team, source, got)
		}
	}
	want("a", "first:v1", false)
	lose("a", "last", 3)
	ensure.NoError(t, s.Restore(bytes.NewReader(save(s.View()))))
	want("a", "first:v1", true)
	want("a", "n0:v1", false)
	want("a", "last:v1", false)
	apply(t, s, DeleteTeam{"a"})
	want("a", "last:v1", true)
	want("a-b", "first:v1", false)
}
