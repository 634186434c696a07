package store

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
)

// stocked returns a store that has that many layers' objects.
func (f *fake) stocked(t *testing.T, n int) (s *Store, objects []Object) {
	s = f.open(t, "p")
	s.outageLimit = time.Minute
	ensure.NoError(t, s.Claim(t.Context(), "cluster"))
	f.mu.Lock()
	defer f.mu.Unlock()
	for i := range n {
		objects = append(objects, Object{Key: fmt.Sprint("layers/", i)})
		f.objects["p/"+objects[i].Key] = nil
	}
	f.requests = nil
	return s, objects
}

func TestDeletesComeInBatchesWhereTheServerHasThem(t *testing.T) {
	const check = 2 // the records that are read before a batch
	oneBusy := plain()
	oneBusy.busyKey = "p/layers/7"
	for name, c := range map[string]struct {
		*fake
		objects, most int
	}{
		"MinIO":              {plain(), 1010, 2 * (check + 1)},
		"Amazon":             {amazon(true), 20, check + 1},
		"Aliyun":             {virtualHosts("SecondLevelDomainForbidden", "x-oss-forbid-overwrite"), 20, check + 1},
		"one key is refused": {oneBusy, 20, check + 2},
		"Google":             {google(), 20, check + 1 + 20},
	} {
		t.Run(name, func(t *testing.T) {
			s, objects := c.stocked(t, c.objects)
			ensure.NoError(t, s.Delete(t.Context(), objects))
			if left := c.keys(); len(left) != 1 || len(c.requests) > c.most {
				t.Errorf("%d requests left %v", len(c.requests), left)
			}
		})
	}
}

func TestASlowDownStopsNeitherAListingNorABatch(t *testing.T) {
	f := plain()
	s, _ := f.stocked(t, 7)
	s.backend.(*bucket).pageSize = 2
	refused := map[string]bool{}
	f.front = func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.RawQuery == "" || refused[r.URL.RawQuery] {
			return r.Method == http.MethodDelete && refuse(w, http.StatusForbidden, "AccessDenied", "a busy store got single deletes")
		}
		refused[r.URL.RawQuery] = true
		return refuse(w, http.StatusServiceUnavailable, "SlowDown", "")
	}
	var listed []Object
	ensure.NoError(t, s.Walk(t.Context(), "layers/", func(page []Object) { listed = append(listed, page...) }))
	ensure.NoError(t, s.Delete(t.Context(), listed))
	if left := f.keys(); len(listed) != 7 || len(left) != 1 || len(refused) != 5 {
		t.Errorf("after %d refusals, %v was listed and %v is left", len(refused), listed, left)
	}
}
