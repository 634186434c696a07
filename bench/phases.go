package bench

import (
	"context"
	"net/http"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/trace"
)

// phaseSeparator stands between a series and one of its phases in the name that a record takes.
const phaseSeparator = "/"

// connect gives the run a client of its cluster that adds the server's phases to a call's trace.
func (r *run) connect() (err error) {
	r.api, err = client.New(client.Config{
		Endpoint: r.cluster.Access.Endpoints, APIKey: r.cluster.Access.APIKey,
		HTTPClient: &http.Client{Transport: tracing{r.cluster.HTTP.Transport}},
	})
	return err
}

type tracing struct{ next http.RoundTripper }

func (t tracing) RoundTrip(r *http.Request) (*http.Response, error) {
	res, err := t.next.RoundTrip(r)
	if err == nil {
		trace.Merge(r.Context(), res.Header)
		trace.Mark(r.Context(), "api_call")
	}
	return res, err
}

// traced records a sample and the phases of ctx's trace. The time outside those phases, such as that
// of a command in the guest, is recorded as the phase "rest".
func (keep record) traced(ctx context.Context, series string, elapsed time.Duration) {
	keep(series, elapsed)
	_, phases := trace.Result(ctx)
	for _, p := range phases {
		keep(series+phaseSeparator+p.Name, p.Elapsed)
		elapsed -= p.Elapsed
	}
	keep(series+phaseSeparator+"rest", max(0, elapsed))
}
