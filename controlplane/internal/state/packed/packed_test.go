package packed

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
)

func randomKey(r *rand.Rand) string {
	key := make([]byte, r.IntN(9))
	for i := range key {
		key[i] = "\x00ab\xff"[r.IntN(4)]
	}
	return string(key)
}

func sorted(model map[string]Entry) []Entry {
	return slices.SortedFunc(maps.Values(model), func(a, b Entry) int { return strings.Compare(a.Key, b.Key) })
}

func TestEveryVersionOfATreeAgreesWithAMap(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	trees, models := []Tree{{}}, []map[string]Entry{{}}
	const growing = 30
	for round := range 2 * growing {
		tree, model := trees[round], maps.Clone(models[round])
		if round == growing/2 {
			b := Like(trees[round-2])
			for _, e := range sorted(model) {
				if !b.Add(e) || b.Add(e) {
					t.Fatalf("the builder must take %q once", e.Key)
				}
			}
			tree = b.Tree()
		}
		present := slices.Sorted(maps.Keys(model))
		for range r.IntN(400) {
			e := Entry{Key: randomKey(r), Value: strings.Repeat("v", r.IntN(1<<r.IntN(12)))}
			if r.IntN(30) == 0 {
				e.Extra = new(int)
			}
			if round >= growing && len(present) > 0 {
				e.Key, present = present[0], present[1:]
			}
			want, had := model[e.Key]
			var old Entry
			var found bool
			if round >= growing || r.IntN(5) == 0 {
				tree, old, found = tree.Delete(e.Key)
				delete(model, e.Key)
			} else {
				tree, old, found = tree.Set(e)
				model[e.Key] = e
			}
			if old != want || found != had {
				t.Fatalf("round %d: the key %q had %v, want %v", round, e.Key, old, want)
			}
		}
		trees, models = append(trees, tree), append(models, model)
	}
	if high, last := trees[growing].root.height(), trees[2*growing].root; high < 2 || last != (node{}) {
		t.Fatalf("the tree grew to the height %d, and shrank to %v", high, last)
	}
	for i, tree := range trees {
		all := sorted(models[i])
		for _, key := range []string{"", randomKey(r), randomKey(r), "\xff\xff\xff\xff\xff\xff\xff\xff\xff"} {
			without := func(drop func(Entry) bool) []Entry { return slices.DeleteFunc(slices.Clone(all), drop) }
			down := without(func(e Entry) bool { return e.Key > key })
			slices.Reverse(down)
			if got, _ := tree.Get(key); got != models[i][key] || !slices.Equal(slices.Collect(tree.Descend(key)), down) ||
				!slices.Equal(slices.Collect(tree.Ascend(key)), without(func(e Entry) bool { return e.Key < key })) ||
				!slices.Equal(slices.Collect(tree.Under(key)), without(func(e Entry) bool { return !strings.HasPrefix(e.Key, key) })) {
				t.Fatalf("version %d is wrong around %q", i, key)
			}
		}
		for _, j := range []int{max(i-1, 0), r.IntN(len(trees))} {
			var want []string
			for _, e := range slices.Concat(all, sorted(models[j])) {
				if models[i][e.Key] != models[j][e.Key] {
					want = append(want, e.Key)
				}
			}
			slices.Sort(want)
			// The empty key with an empty value looks like no entry to the comparison above.
			nonEmpty := func(keys []string) []string { return slices.DeleteFunc(keys, func(k string) bool { return k == "" }) }
			if got := slices.Collect(Changes(tree, trees[j])); !slices.Equal(nonEmpty(got), nonEmpty(slices.Compact(want))) {
				t.Fatalf("versions %d and %d differ in %q, want %q", i, j, got, want)
			}
		}
	}
}

func TestFindingAChangeReadsLittleOfATree(t *testing.T) {
	var b Builder
	for i := range 100_000 {
		b.Add(Entry{Key: fmt.Sprintf("%06d", i), Value: "a value of some length"})
	}
	before := b.Tree()
	after := before
	for i := range 100 { // which splits leaves
		after, _, _ = after.Set(Entry{Key: fmt.Sprint("050000-", i), Value: "a value of some length"})
	}
	var changes int
	if allocations := testing.AllocsPerRun(1, func() { changes = len(slices.Collect(Changes(before, after))) }); changes != 100 || allocations > 1000 {
		t.Errorf("%d changes took %v allocations", changes, allocations)
	}
}

func TestASorterCountsItsKeysInOrder(t *testing.T) {
	r, want := rand.New(rand.NewPCG(3, 4)), map[string]int{}
	var s Sorter
	for range 3*runLength + 5 {
		key := randomKey(r)
		s.Add(key)
		want[key]++
	}
	keys := slices.Sorted(maps.Keys(want))
	for key, times := range s.Drain() {
		if key != keys[0] || times != want[key] {
			t.Fatalf("got %q %d times, want %q %d times", key, times, keys[0], want[keys[0]])
		}
		keys = keys[1:]
	}
	if len(keys) > 0 {
		t.Errorf("%d keys are missing", len(keys))
	}
}

type Part struct {
	Name  string `json:"name"`
	Count int16  `json:"count,omitempty"`
}

type sample struct {
	ID string `json:"id"`
	Part
	Common Part                         `json:"common,omitzero"`
	On     bool                         `json:"on"`
	Number uint64                       `json:"number,omitempty"`
	At     time.Time                    `json:"at"`
	Env    map[string]string            `json:"env,omitzero"`
	Parts  []Part                       `json:"parts,omitzero"`
	Lists  [][]string                   `json:"lists,omitzero"`
	Bytes  []byte                       `json:"bytes,omitempty"`
	Other  map[string][]int             `json:"other,omitempty"`
	Deep   map[string]map[string]string `json:"deep,omitempty"`
	Links  []*Part                      `json:"links,omitempty"`
	Next   *sample                      `json:"next,omitempty"`
	Nested []sample                     `json:"nested,omitempty"`
}

var samples = []sample{
	{},
	{ID: "key", Part: Part{"key", -3}, Common: Part{"é", 1}, On: true, Number: 1<<64 - 1, At: time.Date(2027, 1, 2, 3, 4, 5, 6, time.UTC)},
	{ID: "other", Common: Part{"é", 2}, At: time.Date(1960, 1, 2, 3, 4, 5, 0, time.FixedZone("", 3600))},
	{Env: map[string]string{"": "", "a": "key"}, Parts: []Part{{}, {Name: "b"}}, Lists: [][]string{{"", "c"}, {"d"}}},
	{Env: map[string]string{}, Parts: []Part{}, Lists: [][]string{nil, {}}},
	{ID: "a\"b\\c<\x00", Bytes: []byte{0, 200}, Other: map[string][]int{"e": {1}}, Next: &sample{ID: "next"}, Nested: []sample{{On: true}}},
	{Deep: map[string]map[string]string{"a": nil, "b": {"c": "d"}, "e": {"f": strings.Repeat("x", 600)}}, Links: []*Part{nil, {}, {Name: "g"}}},
	{Env: map[string]string{"large": strings.Repeat("x", 600)}, Lists: [][]string{nil, {strings.Repeat("y", 300)}, {strings.Repeat("z", 300)}}, Next: &sample{}},
}

func TestACodecReturnsWhatItWasGiven(t *testing.T) {
	for _, c := range []*Codec[sample]{NewCodec[sample](), NewCodec[sample](reflect.TypeFor[Part]())} {
		for _, want := range samples {
			e := c.Pack("key", &want)
			if got := c.Unpack(e); !reflect.DeepEqual(got, want) || len(e.Value) > maxInlineBytes {
				t.Errorf("got %+v from %d bytes, want %+v", got, len(e.Value), want)
			}
		}
	}
}

func TestTheJSONReaderAgreesWithTheLibrary(t *testing.T) {
	texts := []string{`{"on":true,"id":"a"}`, `{"ID":"a","new":1}`, `{"id":null}`, `{"count":70000}`, `{"number":-1}`, `{"number":1.5}`, "{\"id\":\"\xff\"}", `{"id":"a"}}`}
	for _, s := range samples {
		text := string(ensure.Value(json.Marshal(s)))
		for end := range min(len(text), 200) {
			texts = append(texts, text[:end])
		}
		texts = append(texts, text)
	}
	read := JSONReader[sample]()
	for _, text := range texts {
		var got, want sample
		if err, wantErr := read([]byte(text), &got), json.Unmarshal([]byte(text), &want); (err == nil) != (wantErr == nil) || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v and %v, want %+v and %v", text, got, err, want, wantErr)
		}
	}
	for _, s := range samples[:4] {
		if _, ok := scannerOf(reflect.TypeFor[sample](), nil)(string(ensure.Value(json.Marshal(s))), reflect.ValueOf(new(sample)).Elem()); !ok {
			t.Errorf("%+v is left to the library", s)
		}
	}
}
