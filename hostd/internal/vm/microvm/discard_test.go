package microvm

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func TestEachListOfFreeBlocksFollowsItsOwnMark(t *testing.T) {
	const large = agentapi.MinFreedBytes
	for _, c := range []struct {
		name            string
		ownBytes        int64
		oldAgent, stale bool
		want            string
	}{
		{"two pages", large, false, false, "mark 1; list 0; discard 1 [[1 2]]; mark 2; list 3; discard 2 [[4 2]]; done 7"},
		{"little to gain", large - 1, false, false, "mark 1; discard 1 []"},
		{"an agent without the method", large, true, false, "mark 1; discard 1 []; failed"},
		{"a stale mark", large, false, true, "mark 1; list 0; discard 1 [[1 2]]; failed"},
	} {
		var mu sync.Mutex
		var calls []string
		note := func(format string, args ...any) {
			mu.Lock()
			defer mu.Unlock()
			calls = append(calls, fmt.Sprintf(format, args...))
		}
		mux, marks := http.NewServeMux(), uint64(0)
		storageapi.MarkDrive.Handle(mux, func(context.Context, storageapi.Drive) (storageapi.Mark, error) {
			marks++
			note("mark %d", marks)
			return storageapi.Mark{ID: marks, OwnBytes: c.ownBytes}, nil
		})
		storageapi.Discard.Handle(mux, func(_ context.Context, req storageapi.DiscardRequest) (reply storageapi.Discarded, err error) {
			if note("discard %d %v", req.Mark, req.Free); c.stale {
				err = rpc.Errorf(rpc.Conflict, "stale")
			}
			return reply, err
		})
		if !c.oldAgent {
			agentapi.ListFree.Handle(mux, func(_ context.Context, req agentapi.FreeRequest) (agentapi.FreeBlocks, error) {
				note("list %d", req.From)
				return agentapi.FreeBlocks{Runs: [][2]uint32{{req.From + 1, 2}}, Next: 3 - req.From, Done: &agentapi.Discarded{Churn: 7}}, nil
			})
			agentapi.NoteDiscarded.Handle(mux, func(_ context.Context, d agentapi.Discarded) (rpc.Empty, error) {
				note("done %d", d.Churn)
				return rpc.Empty{}, nil
			})
		}
		server := httptest.NewServer(mux)
		client := rpc.Client{HTTP: server.Client(), Base: server.URL}
		if _, err := discardFree(t.Context(), client, client, storageapi.Drive{}, "/"); err != nil {
			note("failed")
		}
		server.Close()
		if got := strings.Join(calls, "; "); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}
