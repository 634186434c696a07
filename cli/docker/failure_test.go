package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
)

const (
	fakeSandbox = "i0123456789abcdefghi"
	fakePath    = "/warren/v1/sandboxes/" + fakeSandbox
)

var (
	running = envd.EntrypointStatus{PID: 7, StartedAt: time.Unix(1, 0)}
	exited  = envd.EntrypointStatus{Ends: 1, StartedAt: time.Unix(1, 0)}
)

// fakeCluster has one container, and an endpoint in front of it. A test supplies the guest, which is otherwise out of reach.
type fakeCluster struct {
	*http.ServeMux
	sandbox  client.Sandbox
	deleted  chan struct{}
	server   *Server
	endpoint *httptest.Server
	ctx      context.Context
}

func newFakeCluster(t *testing.T, state client.SandboxState, options string) *fakeCluster {
	n := ensure.Value(readCreation([]byte(`{"Image": "i", "Cmd": ["c"], "HostConfig": {` + options + "}}")))
	f := &fakeCluster{ServeMux: http.NewServeMux(), deleted: make(chan struct{})}
	f.sandbox = client.Sandbox{ID: fakeSandbox, State: state, Metadata: ensure.Value(n.metadata())}
	f.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
	f.HandleFunc("GET /warren/v1/sandboxes", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, client.Page[client.Sandbox]{Items: []client.Sandbox{f.sandbox}})
	})
	f.HandleFunc("GET "+fakePath, func(w http.ResponseWriter, _ *http.Request) {
		if isClosed(f.deleted) {
			refuse(w, http.StatusNotFound, "no such sandbox")
		} else {
			answer(w, f.sandbox)
		}
	})
	remove := sync.OnceFunc(func() { close(f.deleted) })
	f.HandleFunc("DELETE "+fakePath, func(w http.ResponseWriter, _ *http.Request) {
		remove()
		w.WriteHeader(http.StatusNoContent)
	})
	cluster := httptest.NewServer(f)
	f.server = ensure.Value(New(Config{Cluster: client.Config{Endpoint: cluster.URL, APIKey: "k"}, Logger: slog.New(slog.DiscardHandler)}))
	f.endpoint = httptest.NewServer(engine.NewHandler(f.server.Routes()))
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	f.ctx = ctx
	t.Cleanup(func() {
		cancel()
		f.server.Close()
		f.endpoint.Close()
		cluster.Close()
	})
	return f
}

func answer(w http.ResponseWriter, v any) { _ = json.NewEncoder(w).Encode(v) }

func refuse(w http.ResponseWriter, status int, message string) {
	w.WriteHeader(status)
	answer(w, client.Error{Code: status, Message: message})
}

// emit sends events of a Watch. The stream breaks once the handler returns.
func emit(w http.ResponseWriter, events ...any) {
	for _, e := range events {
		var event envd.EntrypointEvent
		switch e := e.(type) {
		case envd.EntrypointStatus:
			event.Status = &e
		case envd.EntrypointOutput:
			event.Output = &e
		}
		_, _ = w.Write(envd.AppendFrame(nil, 0, ensure.Value(json.Marshal(event))))
	}
	_ = http.NewResponseController(w).Flush()
}

// statuses makes the guest give these in turn, and then the last again.
func (f *fakeCluster) statuses(all ...envd.EntrypointStatus) {
	var mu sync.Mutex
	f.HandleFunc(envd.PathEntrypointStatus, func(w http.ResponseWriter, _ *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		if answer(w, all[0]); len(all) > 1 {
			all = all[1:]
		}
	})
}

// begin returns once the reply's header has come. ID in the path stands for the container's.
func (f *fakeCluster) begin(method, path string) *http.Response {
	address := f.endpoint.URL + strings.Replace(path, "ID", containerID(fakeSandbox), 1)
	return ensure.Value(f.endpoint.Client().Do(ensure.Value(http.NewRequestWithContext(f.ctx, method, address, nil))))
}

// finish returns a reply's status, its body and the error of reading that.
func finish(res *http.Response) string {
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	return fmt.Sprintf("%d %s %v", res.StatusCode, body, err)
}

func wantReply(t *testing.T, res *http.Response, parts ...string) {
	t.Helper()
	got := finish(res)
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%s gives %.300q, which lacks %q", res.Request.URL.Path, got, part)
		}
	}
}

func TestOutputThatIsLostInABreakFailsTheAttachAndTheWait(t *testing.T) {
	f := newFakeCluster(t, client.SandboxRunning, "")
	f.statuses(running)
	broken := make(chan struct{})
	f.HandleFunc(envd.PathEntrypointWatch, func(w http.ResponseWriter, r *http.Request) {
		switch request := string(ensure.Value(io.ReadAll(r.Body))); {
		case strings.Contains(request, `"from":-1`):
			emit(w, running)
			<-broken
		case strings.Contains(request, "output"): // the guest has dropped the beginning
			emit(w, envd.EntrypointOutput{Offset: 100, Data: []byte("the end")}, exited)
		default:
			emit(w, exited)
		}
	})
	attach := f.begin(http.MethodPost, "/containers/ID/attach?stream=1&stdout=1")
	wait := f.begin(http.MethodPost, "/containers/ID/wait?condition=next-exit")
	close(broken)
	wantReply(t, attach, "lost 100 bytes")
	wantReply(t, wait, "output is incomplete")
}

func TestAnAttachDoesNotKeepAnEndedContainerFromItsRemoval(t *testing.T) {
	f := newFakeCluster(t, client.SandboxRunning, `"AutoRemove": true`)
	f.HandleFunc(envd.PathEntrypointWatch, func(w http.ResponseWriter, _ *http.Request) { emit(w, exited) })
	wantReply(t, f.begin(http.MethodPost, "/containers/ID/attach?stream=1&stdout=1"), "<nil>")
}

func TestALogThatIsCutDoesNotEndCleanly(t *testing.T) {
	f := newFakeCluster(t, client.SandboxRunning, "")
	f.HandleFunc(envd.PathEntrypointWatch, func(w http.ResponseWriter, r *http.Request) {
		emit(w, envd.EntrypointOutput{Data: []byte("a part\n")})
		_ = f.server.api.DeleteSandbox(r.Context(), fakeSandbox)
	})
	wantReply(t, f.begin(http.MethodGet, "/containers/ID/logs?stdout=1"), "a part", "No such container", "unexpected EOF")
}

func TestATailHoldsABoundedAmount(t *testing.T) {
	for data, wantFailure := range map[string]bool{"\n": false, "x": true} {
		p := ensure.Value(newLogPrinter(&engine.Request{Query: url.Values{"stdout": {"1"}, "tail": {"1"}}}))
		out := &envd.EntrypointOutput{Data: []byte(strings.Repeat("x", 1<<20) + data)}
		var err error
		for range 100 {
			err = cmp.Or(err, p.print(out, new(strings.Builder)))
		}
		if (err != nil) != wantFailure {
			t.Errorf("pieces that end in %q give %v", data, err)
		}
	}
}

func TestAStopFailsIfAPausedContainerCannotResume(t *testing.T) {
	for status, want := range map[int]string{http.StatusForbidden: "403 ", http.StatusConflict: "is paused"} {
		f := newFakeCluster(t, client.SandboxPaused, "")
		f.HandleFunc(fakePath+"/resume", func(w http.ResponseWriter, _ *http.Request) { refuse(w, status, "not now") })
		wantReply(t, f.begin(http.MethodPost, "/containers/ID/stop"), want)
	}
}

func TestAPortThatIsTakenDoesNotRemoveAPausedContainer(t *testing.T) {
	taken := ensure.Value(net.Listen("tcp", "127.0.0.1:0"))
	defer taken.Close()
	f := newFakeCluster(t, client.SandboxPaused,
		fmt.Sprintf(`"AutoRemove": true, "PortBindings": {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": "%d"}]}`, taken.Addr().(*net.TCPAddr).Port))
	wantReply(t, f.begin(http.MethodPost, "/containers/ID/start"), "already allocated")
	if isClosed(f.deleted) {
		t.Error("the container was removed")
	}
}

func TestAStartThatNeverArrivesEndsTheWaitForTheRemoval(t *testing.T) {
	f := newFakeCluster(t, client.SandboxRunning, `"AutoRemove": true`)
	f.statuses(envd.EntrypointStatus{})
	f.HandleFunc(envd.PathEntrypointWatch, func(w http.ResponseWriter, _ *http.Request) { emit(w, envd.EntrypointStatus{}) })
	wait := f.begin(http.MethodPost, "/containers/ID/wait?condition=removed")
	wantReply(t, f.begin(http.MethodPost, "/containers/ID/start"), "500 ")
	wantReply(t, wait, "StatusCode")
}

func TestAPruneLeavesAContainerThatHasStartedMeanwhile(t *testing.T) {
	f := newFakeCluster(t, client.SandboxRunning, "")
	f.statuses(envd.EntrypointStatus{}, running, exited)
	for _, want := range []bool{false, true} {
		if wantReply(t, f.begin(http.MethodPost, "/containers/prune"), "200 "); isClosed(f.deleted) != want {
			t.Fatalf("removed is %t", !want)
		}
	}
}

func TestAGuestThatDoesNotAnswerHoldsUpNoRenewal(t *testing.T) {
	f := newFakeCluster(t, client.SandboxRunning, `"AutoRemove": true`)
	f.sandbox.Deadline, f.sandbox.Metadata[keyOwner] = time.Now().Add(time.Hour), f.server.containers.owner
	asked, renewed := make(chan struct{}), make(chan struct{})
	ask, renew := sync.OnceFunc(func() { close(asked) }), sync.OnceFunc(func() { close(renewed) })
	f.HandleFunc(envd.PathEntrypointStatus, func(http.ResponseWriter, *http.Request) {
		ask()
		<-f.ctx.Done()
	})
	f.HandleFunc(fakePath+"/timeout", func(w http.ResponseWriter, _ *http.Request) {
		select {
		case <-asked:
			renew()
			answer(w, f.sandbox)
		case <-f.ctx.Done():
		}
	})
	f.server.background.Go(func() { f.server.containers.tend(f.server.life) })
	select {
	case <-renewed:
	case <-f.ctx.Done():
		t.Error("the renewal and the look at the guest wait for each other")
	}
}

func TestOptionsThatCannotBeHonouredAreRefusedBeforeAnythingIsDone(t *testing.T) {
	f := newFakeCluster(t, client.SandboxRunning, "")
	f.HandleFunc("/warren/v1/docker-images/", func(w http.ResponseWriter, _ *http.Request) { refuse(w, http.StatusNotFound, "none") })
	arm, own := url.QueryEscape(`{"os":"linux","architecture":"arm64"}`), url.QueryEscape(`{"os":"linux","architecture":"amd64"}`)
	for call, want := range map[string]string{
		"DELETE /images/i?platforms=" + arm:  "linux/arm64",
		"DELETE /images/i?platforms=" + own:  "No such image",
		"GET /images/i/json?platform=" + arm: "linux/arm64",
		"POST /build?cpushares=2":            "--cpu-shares",
		"POST /build?securityopt=label=a":    "--security-opt",
		"POST /build?isolation=hyperv":       "--isolation",
		"POST /build?cpushares=0&isolation=": "Cannot locate specified Dockerfile",
	} {
		method, path, _ := strings.Cut(call, " ")
		wantReply(t, f.begin(method, path), want)
	}
	for mode, accepted := range map[string]bool{"none": true, "default": false} {
		_, err := readCreation([]byte(`{"Image": "i", "HostConfig": {"NetworkMode": "` + mode + `"}, "NetworkingConfig": {"EndpointsConfig": {"none": {}}}}`))
		if (err == nil) != accepted {
			t.Errorf("the network none with the mode %s gives %v", mode, err)
		}
	}
}

func TestALogWhoseStartIsLostIsNotPassedOffAsWhole(t *testing.T) {
	f := newFakeCluster(t, client.SandboxRunning, "")
	f.statuses(exited)
	f.HandleFunc(envd.PathEntrypointWatch, func(w http.ResponseWriter, _ *http.Request) {
		emit(w, envd.EntrypointOutput{At: 100e9, Offset: 500, Data: []byte("older\n")},
			envd.EntrypointOutput{At: 200e9, Offset: 506, Data: []byte("newer\n")}, exited)
	})
	for _, query := range []string{"", "&tail=all", "&follow=1", "&since=50"} {
		wantReply(t, f.begin("GET", "/containers/ID/logs?stdout=1"+query), "410 ", "first 500 bytes", "--tail")
	}
	for _, query := range []string{"&tail=5", "&since=150"} {
		wantReply(t, f.begin("GET", "/containers/ID/logs?stdout=1"+query), "200 ", "newer")
	}
}
