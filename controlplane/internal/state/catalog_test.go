package state

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestTheCatalogAgreesWithAMap(t *testing.T) {
	r, s, want := rand.New(rand.NewPCG(1, 2)), NewStore(), map[string]Image{}
	apply(t, s, PutImageLayer{Key: "k", Capture: Capture{ID: "layer"}})
	for step := range 1500 {
		id, used := fmt.Sprintf("m%o", r.IntN(300)*r.IntN(20)), int64(r.IntN(50))
		switch img, known := want[id]; r.IntN(4) {
		case 0:
			apply(t, s, EvictImages{[]string{id}})
			delete(want, id)
		case 1:
			if apply(t, s, TouchImage{id, used}); known {
				img.Used = max(img.Used, used)
				want[id] = img
			}
		default:
			want[id] = Image{ID: id, Team: []string{"a", `"b\`}[r.IntN(2)], Content: fmt.Sprint(r.IntN(200)), Layer: "k", Checked: int64(step), Used: used}
			put := PutImage{Images: []Image{want[id]}}
			if disk, _ := s.View().Images().Captures(want[id].Content); disk.ID == "" {
				put.Disk = Capture{ID: fmt.Sprint(step), DiskOnly: true, Image: want[id].Content}
			}
			apply(t, s, put)
		}
		if got, _ := s.View().Images().Get(id); got != want[id] {
			t.Fatalf("step %d: got %+v, want %+v", step, got, want[id])
		}
		if step%250 != 249 {
			continue
		}
		for range 2 {
			all, got := slices.Collect(s.View().Images().ByUse()), map[string]Image{}
			for _, img := range all {
				got[img.ID] = img
			}
			if len(all) != len(want) || !maps.Equal(got, want) || !slices.IsSortedFunc(all, func(a, b Image) int { return cmp.Compare(a.Used, b.Used) }) {
				t.Fatalf("step %d: by use, the images are %v", step, all)
			}
			if err := checkInvariants(s.View()); err != nil {
				t.Fatalf("step %d: %v", step, err)
			}
			ensure.NoError(t, s.Restore(bytes.NewReader(save(s.View()))))
		}
	}
}
