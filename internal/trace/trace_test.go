package trace_test

import (
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warren-vm/warren/internal/trace"
)

func TestPhasesOfCallerAndServerAddUpToTheRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ms = time.Millisecond
		caller := trace.Start(t.Context())
		time.Sleep(1 * ms)
		trace.Mark(caller, "queue")

		time.Sleep(2 * ms)
		server, reply := trace.Start(t.Context()), http.Header{}
		time.Sleep(4500 * time.Microsecond)
		trace.Mark(server, "load")
		_, served := trace.Result(server)
		trace.Write(reply, served)
		trace.Merge(caller, reply)
		trace.Mark(trace.Without(caller), "background")
		trace.Mark(caller, "call")

		time.Sleep(8 * ms)
		trace.Mark(caller, "queue")
		want := []trace.Phase{{Name: "queue", Elapsed: 9 * ms}, {Name: "load", Elapsed: 4500 * time.Microsecond}, {Name: "call", Elapsed: 2 * ms}}
		if _, got := trace.Result(caller); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		if got := reply.Get("Server-Timing"); got != "load;dur=4.500" {
			t.Errorf("got the header %q", got)
		}
	})
}

func TestMalformedEntriesAreSkipped(t *testing.T) {
	h := http.Header{"Server-Timing": {`miss, ;dur=1, a"b;dur=1, back;dur=-1, nan;dur=NaN, good;dur=2`}}
	if got := trace.Read(h); !slices.Equal(got, []trace.Phase{{Name: "good", Elapsed: 2 * time.Millisecond}}) {
		t.Errorf("got %v", got)
	}
}
