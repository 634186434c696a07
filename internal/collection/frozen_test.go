package collection

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// slowHost is a model in which h0 takes five hours over one method.
type slowHost struct {
	*model
	method string
	// frozen says that it answers no pings either.
	frozen bool
}

func (s slowHost) Client(name string) rpc.Client {
	client := s.model.Client(name)
	if name == "h0" {
		client.HTTP = &http.Client{Transport: s}
	}
	return client
}

func (s slowHost) RoundTrip(r *http.Request) (*http.Response, error) {
	ping := r.URL.Path == string(hostrpc.PingStorage)
	if (r.URL.Path == s.method || ping && s.frozen) && !await.Sleep(r.Context(), 5*time.Hour) {
		return nil, r.Context().Err()
	}
	if ping {
		reply := httptest.NewRecorder()
		_, _ = reply.WriteString("{}")
		return reply.Result(), nil
	}
	return s.model.Client("h0").HTTP.Transport.RoundTrip(r)
}

func TestAFrozenSweeperIsGivenUpAndASlowOneIsNot(t *testing.T) {
	for _, method := range []string{string(hostrpc.OpenLedger), string(hostrpc.UpdateLedger), string(hostrpc.Audit), string(hostrpc.Sweep)} {
		synctest.Test(t, func(t *testing.T) {
			m := newModel(t, 1, 2)
			m.seed()
			m.release(m.seed())
			c := &Collector{Cluster: slowHost{m, method, false}}
			if result := m.pass(c, Options{}); result.Objects != 3 {
				t.Errorf("with a slow %s, the pass gave %+v", method, result)
			}

			m.release(m.seed())
			if c.Cluster = (slowHost{m, method, true}); method == string(hostrpc.OpenLedger) {
				c = &Collector{Cluster: c.Cluster}
			}
			began := time.Now() // by the test's own clock
			if _, err := c.Pass(t.Context(), Options{Sweeper: "h0", Audit: true}); !errors.Is(err, ErrFrozen) || time.Since(began) != hostTimeout {
				t.Errorf("frozen in %s, the pass gave %v after %v", method, err, time.Since(began))
			}
			if result, err := c.Pass(t.Context(), Options{Sweeper: "h1", Audit: true}); err != nil || result.Objects != 3 {
				t.Errorf("with another sweeper, the pass gave %+v and %v", result, err)
			}
		})
	}
}
