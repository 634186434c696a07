package agent_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

var entropy = strings.Repeat("e", 32)

func identity(id string) agentapi.Identity {
	return agentapi.Identity{
		Now:       time.Unix(1700000000, 0),
		Defaults:  agentapi.Defaults{User: "me", Env: map[string]string{"E2B_SANDBOX_ID": id}},
		SandboxID: id, Epoch: 7, Entropy: []byte(entropy),
	}
}

func (g *guest) greet(id agentapi.Identity) (net.Conn, error) {
	g.t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(g.Base, "http://"))
	ensure.NoError(g.t, err)
	g.t.Cleanup(func() { conn.Close() })
	version, err := agentapi.Greet(conn, id)
	if err == nil {
		equal(g.t, version, agentapi.Version)
	}
	return conn, err
}

// setIdentity also checks that the greeting's connection goes on to serve HTTP.
func (g *guest) setIdentity(id string) {
	g.t.Helper()
	conn, err := g.greet(identity(id))
	ensure.NoError(g.t, err)
	fmt.Fprintf(conn, "GET %s HTTP/1.0\r\n\r\n", envd.PathHealth)
	contains(g.t, text(g.t, conn), " 204 ")
	g.HTTP.CloseIdleConnections() // which the agent has reset
}

func TestIdentityMakesAForkDistinct(t *testing.T) {
	g := newGuest(t)
	g.setIdentity("parent-with-a-long-id")
	equal(t, g.machine.history(), "clock 1700000000; reseed "+entropy)
	g.setIdentity("child")
	equal(t, g.output(sh("echo $E2B_SANDBOX_ID")), "child\n")
	equal(t, read(t, g.runDir+"/identity"), `{"sandbox_id":"child","epoch":7}`+"\n")
	for _, id := range []string{"a-longer-name", "b", "c"} {
		g.setIdentity(id)
		equal(t, read(t, g.runDir+"/identity"), `{"sandbox_id":"`+id+`","epoch":7}`+"\n")
	}
}

func TestALateGreetingCanBeRepeated(t *testing.T) {
	g := newGuest(t)
	id := identity("a")
	conn, err := g.greet(id)
	ensure.NoError(t, err)
	id.Now = id.Now.Add(time.Second)
	_, err = agentapi.Greet(conn, id)
	ensure.NoError(t, err)
	contains(t, g.machine.history(), "clock 1700000001")
}

func TestAGreetingWithOnlyATimeChangesOnlyTheClock(t *testing.T) {
	g := newGuest(t)
	g.setIdentity("a")
	cmd := sh("read x; echo $x $E2B_SANDBOX_ID")
	cmd.Stdin = true
	stream := g.start(cmd)
	_, err := g.greet(agentapi.Identity{Now: time.Unix(1700000005, 0)})
	ensure.NoError(t, err)
	equal(t, g.machine.history(), "clock 1700000000; reseed "+entropy+"; clock 1700000005")
	equal(t, g.output(sh("echo $E2B_SANDBOX_ID")), "a\n")

	ensure.NoError(t, g.CloseStdin(t.Context(), stream.PID))
	var out strings.Builder
	_, err = stream.Wait(&out, nil)
	ensure.NoError(t, err)
	equal(t, out.String(), "a\n")
}

func TestIdentityResetsOtherConnectionsButNoCommand(t *testing.T) {
	g := newGuest(t)
	cmd := sh("read x; echo $x")
	cmd.Stdin = true
	stream := g.start(cmd)
	g.setIdentity("child")
	_, err := stream.Wait(nil, nil)
	wantCode(t, err, envd.Unavailable)
	ensure.NoError(t, g.SendInput(g.ctx, stream.PID, []byte("after\n")))
	stream, err = g.ConnectAt(g.ctx, envd.Selector{PID: stream.PID}, 0)
	ensure.NoError(t, err)
	got, _ := g.wait(stream)
	equal(t, got, "after\n")
}

func TestIdentityNeedsEntropyAndATime(t *testing.T) {
	g := newGuest(t)
	weak, timeless := identity("a"), identity("a")
	weak.Entropy, timeless.Now = []byte("short"), time.Unix(0, 0)
	for _, bad := range []agentapi.Identity{weak, timeless} {
		if _, err := g.greet(bad); err == nil {
			t.Errorf("the agent took %+v", bad)
		}
	}
	equal(t, g.machine.history(), "")
}

func TestGuestCannotBlockItsOwnResume(t *testing.T) {
	g := newGuest(t)
	ensure.NoError(t, os.Remove(g.runDir))
	g.setIdentity("child")
	equal(t, g.output(sh("echo $E2B_SANDBOX_ID")), "child\n")
}

func TestControlCallsNeedTheHeader(t *testing.T) {
	g := newGuest(t)
	for _, path := range []string{string(agentapi.Sync), "/%77arren/v1/sync", "//warren/v1/sync", "/x/../warren/v1/sync", "/init"} {
		res := g.open("POST", path, strings.NewReader("{}"))
		equal(t, res.StatusCode, http.StatusNotFound)
		contains(t, text(t, res.Body), `{"code":404,`)
	}
	equal(t, g.machine.history(), "")
	_, err := agentapi.Sync.Call(g.ctx, g.control, rpc.Empty{})
	ensure.NoError(t, err)
	equal(t, g.machine.history(), "sync")
}

func TestOnlyThePeerMayConnect(t *testing.T) {
	g := newGuest(t)
	ensure.NoError(t, g.Health(g.ctx))
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}
	stranger := envd.Client{HTTP: &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}}, Base: g.Base}
	wantCode(t, stranger.Health(g.ctx), envd.Unavailable)
}

func TestMetricsAreConsistent(t *testing.T) {
	g := newGuest(t)
	m, err := agentapi.GetMetrics.Call(g.ctx, g.control, rpc.Empty{})
	ensure.NoError(t, err)
	if m.CPUCount < 1 ||
		m.MemoryUsedBytes <= 0 || m.MemoryUsedBytes >= m.MemoryTotalBytes || m.DiskTotalBytes <= 0 || m.DiskUsedBytes > m.DiskTotalBytes {
		t.Errorf("%+v", m)
	}
}

func TestBrowsersMayCallFromAnyOrigin(t *testing.T) {
	g := newGuest(t)
	res := g.open("OPTIONS", envd.PathStart, nil, "Origin", "https://app.test", "Access-Control-Request-Headers", "authorization")
	equal(t, res.StatusCode, http.StatusNoContent)
	equal(t, res.Header.Get("Access-Control-Allow-Headers"), "authorization")
	equal(t, g.open("GET", envd.PathHealth, nil, "Origin", "https://app.test").Header.Get("Access-Control-Allow-Origin"), "*")
}

func TestMalformedCallsAreRefused(t *testing.T) {
	g := newGuest(t)
	equal(t, g.open("POST", envd.PathStat, strings.NewReader("{}"), "Content-Type", "application/proto").StatusCode, http.StatusUnsupportedMediaType)
	equal(t, g.open("POST", envd.PathStat, strings.NewReader("{"), "Content-Type", envd.ContentTypeUnary).StatusCode, http.StatusBadRequest)
	for _, body := range []string{"", "\x00\x00\x00", "\x00\xff\xff\xff\xff", "\x01\x00\x00\x00\x02{}", "\x00\x00\x00\x00\x01{"} {
		res := g.open("POST", envd.PathStart, strings.NewReader(body), "Content-Type", envd.ContentTypeStream)
		contains(t, text(t, res.Body), `"code":"invalid_argument"`)
	}
	contains(t, g.stream(envd.PathStart, []any{envd.StartRequest{}}, envd.HeaderTimeout, "soon")(), "not a number")
}

// dial sends early along with the request, before the agent has answered.
func (g *guest) dial(port int, early string) (*net.TCPConn, *bufio.Reader, int) {
	g.t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(g.Base, "http://"))
	ensure.NoError(g.t, err)
	g.t.Cleanup(func() { _ = conn.Close() })
	ensure.NoError(g.t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = fmt.Fprintf(conn, "GET %s?port=%d HTTP/1.1\r\nHost: guest\r\nUpgrade: tcp\r\n%s: 1\r\n\r\n%s", agentapi.DialPath, port, agentapi.ControlHeader, early)
	ensure.NoError(g.t, err)
	reader := bufio.NewReader(conn)
	res, err := http.ReadResponse(reader, nil)
	ensure.NoError(g.t, err)
	return conn.(*net.TCPConn), reader, res.StatusCode
}

func TestDialJoinsALoopbackPortInBothDirections(t *testing.T) {
	g := newGuest(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	ensure.NoError(t, err)
	defer listener.Close()
	client, reader, status := g.dial(listener.Addr().(*net.TCPAddr).Port, "early ")
	equal(t, status, http.StatusSwitchingProtocols)
	server, err := listener.Accept()
	ensure.NoError(t, err)
	_, _ = io.WriteString(client, "late")
	ensure.NoError(t, client.CloseWrite())
	equal(t, text(t, server), "early late")
	_, _ = io.WriteString(server, "reply")
	ensure.NoError(t, server.Close())
	equal(t, text(t, reader), "reply")

	_, _, status = g.dial(1, "")
	equal(t, status, http.StatusBadGateway)
	_, _, status = g.dial(70000, "")
	equal(t, status, http.StatusBadRequest)
}
