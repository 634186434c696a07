package api

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestASearchReadsABoundedPartAndGoesOnFromThere(t *testing.T) {
	const newest, wanted = 2*maxSearched + 10, 5
	read := 0
	position := func(n int64) state.Position { return state.Position{CreatedAt: time.Unix(n, 0), ID: "x"} }
	countDown := func(_ string, after state.Position) iter.Seq[int64] {
		return func(yield func(int64) bool) {
			for n := after.CreatedAt.Unix() - 1; n > 0 && yield(n); n-- {
				read++
			}
		}
	}
	s := selection{teams: []string{"a"}, paging: paging{after: position(newest + 1), limit: 1}}
	for page := 1; page <= 3; page++ {
		read = 0
		found, token := search(s, countDown, position, func(n int64) bool { return n == wanted })
		if last := page == 3; read > maxSearched || (token == "") != last || (len(found) == 1) != last {
			t.Fatalf("page %d read %d records, and gave %v and the token %q", page, read, found, token)
		}
		s.paging = ensure.Value(parsePaging("1", token))
	}
}

// BenchmarkListing is the time for one page, from the request to its JSON, among 100,000 sandboxes.
func BenchmarkListing(b *testing.B) {
	const sandboxes, teams, secret = 100_000, 20, "e2b_00"
	for _, spread := range []bool{false, true} {
		store, now, prefix := state.NewStore(), time.Now(), ""
		apply := func(c state.Command) { ensure.NoError(b, store.Apply(c)) }
		apply(state.AddKey{Key: state.Key{ID: "k", Team: state.DefaultTeam, Role: state.RoleAdmin, Hash: ids.Hash(secret)}})
		apply(state.AddTemplate{Template: state.Template{ID: "t", Team: state.SystemTeam, Name: "web", Attempt: state.Build{ID: "b"}}})
		apply(state.FinishBuild{TemplateID: "t", BuildID: "b", Capture: state.Capture{ID: "built"}, At: now})
		for i := range teams {
			apply(state.PutTeam{Team: state.Team{Name: fmt.Sprint("team", i)}})
		}
		var batch state.AddSandboxes
		for i := range sandboxes {
			sb := state.Sandbox{
				ID: ids.New(ids.Sandbox), Team: state.DefaultTeam, Phase: state.Running, Run: state.Run{Host: "h", Epoch: 1},
				Origin: state.Origin{TemplateID: "t", BuildID: "b"}, Capture: "built", CreatedAt: now.Add(time.Duration(i-sandboxes) * time.Second),
				Settings: state.Settings{Metadata: map[string]string{"job": fmt.Sprint(i / 100), "owner": "ann"}},
			}
			if spread {
				sb.Team, prefix = fmt.Sprint("team", i%teams), "all_teams=true&"
			}
			if batch.Sandboxes = append(batch.Sandboxes, sb); len(batch.Sandboxes) == 1000 {
				apply(batch)
				batch.Sandboxes = nil
			}
		}
		router := New(Config{Store: store, Logger: slog.New(slog.DiscardHandler), Leader: func(context.Context) (*leader.Leader, error) { return nil, nil }})
		for _, tc := range []struct {
			name, query string
			want        int
		}{
			{"newest", "limit=100", 100},
			{"older_than", "older_than=90000", 100},
			{"oldest_job", "metadata=job%3D0", 100},
			{"no_match", "metadata=job%3Dnone", 0},
		} {
			b.Run(fmt.Sprintf("all_teams=%t/%s", spread, tc.name), func(b *testing.B) {
				var w *httptest.ResponseRecorder
				for b.Loop() {
					r := httptest.NewRequestWithContext(b.Context(), http.MethodGet, "/warren/v1/sandboxes?"+prefix+tc.query, nil)
					r.Header.Set("X-API-Key", secret)
					w = httptest.NewRecorder()
					router.ServeHTTP(w, r)
				}
				var page client.Page[client.Sandbox]
				if err := json.Unmarshal(w.Body.Bytes(), &page); err != nil || w.Code != http.StatusOK || len(page.Items) != tc.want {
					b.Fatalf("got %d %.200s", w.Code, w.Body)
				}
			})
		}
	}
}
