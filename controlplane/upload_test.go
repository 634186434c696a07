package controlplane_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestALongUploadThroughAFollowerOutlivesItsHostsRefusal(t *testing.T) {
	testsize.OnlyFull(t, "it waits until a host doubts its VMs")
	n := startNodes(t, 3)
	sb, follower, data := n.create("base"), n.via(n.followers()[0]), strings.Repeat("x", 3<<20)
	follower.guest(sb)
	must(follower.Usage(n.ctx, client.UsageQuery{})) // so that the host has told of its activity
	follower.ctx = httptrace.WithClientTrace(follower.ctx, &httptrace.ClientTrace{Got1xxResponse: func(code int, _ textproto.MIMEHeader) error {
		t.Errorf("the client got a %d that it had not asked for", code)
		return nil
	}})

	n.host.Mute(true)
	time.Sleep(hostrpc.ConfirmedFor)
	var g simhost.Guest
	if res := follower.sendGuest(sb, http.MethodPut, data); json.Unmarshal([]byte(res.body), &g) != nil || g.Disk != data {
		t.Errorf("the guest has %d bytes, and the reply is %.200s", len(g.Disk), res.body)
	}
	n.host.Mute(false)

	// This one goes by way of the leader.
	var echo simhost.Echo
	v := n.volume("data")
	follower.want(http.StatusOK, http.MethodPut, "/volumecontent/"+v.ID+"/file?path=/a", data, "Authorization", "Bearer "+v.Token).into(&echo)
	if echo.Body != data {
		t.Errorf("the volume's home got %d bytes", len(echo.Body))
	}
}
