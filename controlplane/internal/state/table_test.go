package state

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestEveryVersionOfATableStaysAsItWas(t *testing.T) {
	type row struct{ id, colour string }
	rows := table[row]{name: "row", id: func(r *row) string { return r.id }, indexes: map[string]func(*row) []string{
		byName: func(r *row) []string { return []string{r.colour} },
	}}
	r, colours := rand.New(rand.NewPCG(5, 6)), []string{"", "r", "re", "red"}
	versions, models := []*txn{newTxn()}, []map[string]row{{}}
	for range 150 {
		next, model := versions[len(versions)-1].next(), maps.Clone(models[len(models)-1])
		for range r.IntN(30) {
			if change := (row{fmt.Sprint(r.IntN(600)), colours[r.IntN(4)]}); r.IntN(3) > 0 {
				rows.put(next, change)
				model[change.id] = change
			} else {
				rows.delete(next, change)
				delete(model, change.id)
			}
		}
		if r.IntN(20) == 0 { // writes during an iteration do not disturb it
			for old := range rows.where(next, byName, "re") {
				rows.delete(next, old)
			}
			maps.DeleteFunc(model, func(_ string, old row) bool { return old.colour == "re" })
		}
		if r.IntN(5) > 0 { // or else the command was refused
			versions, models = append(versions, next.seal()), append(models, model)
		}
	}
	for i, version := range versions {
		all := slices.SortedFunc(maps.Values(models[i]), func(a, b row) int { return cmp.Compare(a.id, b.id) })
		if got := slices.Collect(rows.under(version, byID, "")); !slices.Equal(got, all) {
			t.Fatalf("version %d has %v, want %v", i, got, all)
		}
		if got, _ := rows.first(version, byID, "1"); got != models[i]["1"] {
			t.Fatalf("version %d: the row 1 is %v", i, got)
		}
		for _, colour := range colours {
			want := slices.DeleteFunc(slices.Clone(all), func(r row) bool { return r.colour != colour || colour == "" })
			if got := slices.Collect(rows.where(version, byName, colour)); !slices.Equal(got, want) || rows.has(version, byName, colour) != (len(want) > 0) {
				t.Fatalf("version %d has %v in %q, want %v", i, got, colour, want)
			}
		}
	}
}
