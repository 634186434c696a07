package hostrpc

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"
)

func TestARequestFromALaggingNodeNeedsARecentAnswer(t *testing.T) {
	var r Reporter
	vm := VM{"a", 7}
	answerWith := func(unwanted ...VM) func() {
		return func() {
			report, answer := r.Changes(Report{VMs: []VMStatus{{VM: vm}}})
			answer(&ReportReply{Taken: report.Number, Unwanted: unwanted})
		}
	}
	admits := func(reportSoon func()) bool {
		req, w := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
		req.Header = http.Header{HeaderUnconfirmed: {"1"}, HeaderSandbox: {"a"}, HeaderEpoch: {"7"}}
		ok := r.Admit(w, req, reportSoon)
		if refused := w.Header().Get(HeaderRefusal) == RefusalUnconfirmed; refused == ok || req.Header.Get(HeaderUnconfirmed) != "" {
			t.Errorf("admitted: %v, with the reply %v and the request %v", ok, w.Header(), req.Header)
		}
		return ok
	}
	if !r.Admit(nil, httptest.NewRequest(http.MethodGet, "/", nil), nil) {
		t.Error("a request that the leader has routed was refused")
	}
	if answerWith(vm)(); admits(answerWith(vm)) {
		t.Error("a VM that is not wanted was reached")
	}
	if !admits(answerWith()) {
		t.Error("a VM that was recorded after the last answer was not reached")
	}
	if r.confirmed = r.confirmed.Add(-ConfirmedFor); admits(answerWith(vm)) {
		t.Error("an old answer counted")
	}
}

func TestOnlyWantedLeasesAreRenewed(t *testing.T) {
	var r Reporter
	all := []VMStatus{{VM: VM{"kept", 1}, Lease: time.Second}, {VM: VM{"moved", 1}, Lease: time.Second}, {VM: VM{"free", 1}}}
	for _, c := range []struct {
		reply ReportReply
		want  []VM
	}{
		{ReportReply{Taken: 1, RenewsWanted: true, Unwanted: []VM{all[1].VM}}, []VM{all[0].VM}},
		{ReportReply{Taken: 2, RenewsWanted: true}, []VM{all[0].VM, all[1].VM}},
		{ReportReply{Taken: 3}, nil},
		{ReportReply{}, nil},
	} {
		_, answer := r.Changes(Report{VMs: all})
		if again := answer(&c.reply); !slices.Equal(c.reply.Renewed, c.want) || again != (c.reply.Taken == 0) {
			t.Errorf("%+v: want %v; another report at once: %v", c.reply, c.want, again)
		}
	}
}
