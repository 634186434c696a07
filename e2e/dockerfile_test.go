package e2e

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

// The Dockerfile's own commands check what they are given, so a build that succeeds has passed them.
func TestTheMountsOfARunLeaveNothingBehind(t *testing.T) {
	testsize.OnlyFull(t, "it boots about a dozen guests")
	d, dir, secrets := harness.Shared(t), t.TempDir(), t.TempDir()
	const secret = "the-value-of-a-secret"
	dockerfile := `FROM --platform=$BUILDPLATFORM template:base AS tools
USER root
RUN --mount=type=cache,target=/var/cache/count echo built >> /var/cache/count/log && echo ROUND
FROM tools
USER 1234
WORKDIR /app
USER root
RUN --mount=target=.,source=src --mount=type=cache,target=deps,uid=7,mode=0700 --mount=type=tmpfs,target=/new/scratch,size=1m \
    --mount=source=src/main,target=/new/file,rw --mount=type=cache,target=/var/cache/count --mount=type=secret,id=absent <<END
set -ex
test "$(cat main) $(stat -c %u:%a deps)" = "source 7:700"
if touch written || head -c 2000000 /dev/zero > /new/scratch/large || test -e /run/secrets; then exit 1; fi
echo changed > /new/file; echo dependency > deps/kept
cp /var/cache/count/log /log
END
RUN --mount=from=tools,source=/etc,target=/new --network=none <<END
set -ex
test -s /new/passwd && test -z "$USER$LOGNAME" && test "$(stat -c %u:%g .)" = 1234:1234 || exit 1
if timeout 20 bash -c 'exec 3<>/dev/tcp/` + testnet.WebIP + `/80'; then exit 1; fi
END
RUN --mount=type=secret,id=key,uid=7 --mount=type=secret,id=key,env=KEY <<END
set -ex
test "$(cat /run/secrets/key) $(stat -c %u:%a /run/secrets/key)" = "$KEY 7:400"
echo "the secret is $KEY"
bash -c 'exec 3<>/dev/tcp/` + testnet.WebIP + `/80'
cat /proc/sys/kernel/random/boot_id > /boot-with-secret
END
`
	writeFiles(t, secrets, map[string]string{"key": secret})
	flags := []string{"--secret", "id=key,src=" + filepath.Join(secrets, "key")}
	const probe = `xargs < /log; ls -A /app; ls -d /new /var/cache/count /run/secrets 2>/dev/null
grep -f /boot-with-secret /proc/sys/kernel/random/boot_id
mount --bind / /mnt; ls -A /mnt/proc /mnt/run/secrets 2>/dev/null; grep -c -e /app -e secret /proc/mounts; true`
	for round, want := range []string{"built", "built built"} {
		writeFiles(t, dir, map[string]string{"src/main": "source", "Dockerfile": strings.Replace(dockerfile, "ROUND", fmt.Sprint(round), 1)})
		log, out := warrenBuild(t, d, "mounted", dir, probe, flags...)
		wantEqual(t, "what the template holds", out, want+"\n/mnt/proc:\n0")
		if strings.Contains(log, secret) || !strings.Contains(log, "the secret is ***") || strings.Contains(log, "boots again") {
			t.Errorf("the log is\n%s", log)
		}
	}
	deleteTemplateLater(t, d, "mounted")
	if strings.Contains(d.Log(), secret) {
		t.Error("the daemons have logged the secret")
	}
}

// serveOnTheInternet serves a handler at the address, which lies in the tests' own closed network.
func serveOnTheInternet(t *testing.T, ip string, handler http.HandlerFunc) (port int) {
	var l net.Listener
	must(t, testnet.Internet().Do(func() (err error) {
		l, err = net.Listen("tcp4", ip+":0")
		return err
	}))
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(l) }() // until Close
	t.Cleanup(func() { _ = server.Close() })
	return l.Addr().(*net.TCPAddr).Port
}

func TestAddDownloadsThroughTheGuestsNetworkAndNoticesAChange(t *testing.T) {
	testsize.OnlyFull(t, "it boots seven guests")
	d, dir := harness.Shared(t), t.TempDir()
	var version atomic.Int64
	tools := it.Zstd(busyboxLayer(t))
	serve := func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/tools.tar.zst" {
			_, _ = w.Write(tools.Blob)
		} else {
			fmt.Fprintln(w, "version", version.Load())
		}
	}
	site := fmt.Sprintf("http://%s:%d", testnet.WebName, serveOnTheInternet(t, testnet.WebIP, serve))
	writeFiles(t, dir, map[string]string{"Dockerfile": fmt.Sprintf(`FROM scratch
ADD --unpack --checksum=%s %s/tools.tar.zst /
ADD --chown=nobody:7 --chmod=+x %[2]s/latest /srv/
`, it.Digest(tools.Blob), site)})
	for round := range 2 {
		version.Store(int64(round))
		log, out := warrenBuild(t, d, "downloaded", dir, "cat /srv/latest; busybox stat -c %u:%g:%a /srv/latest")
		wantEqual(t, "the file", out, fmt.Sprintf("version %d\n0:7:711", round))
		if strings.Count(log, "downloaded ") != 2-round || !strings.Contains(log, `no user or group "nobody"`) {
			t.Errorf("the log of round %d is\n%s", round, log)
		}
	}
	deleteTemplateLater(t, d, "downloaded")

	// The host can reach this server, and a guest may not.
	private := fmt.Sprintf("%s:%d", testnet.PrivateIPs[0], serveOnTheInternet(t, testnet.PrivateIPs[0], serve))
	if status, _ := harness.Request(t, http.MethodGet, "http://"+private, nil, nil); status != http.StatusOK {
		t.Fatalf("the private server answers the host with %d", status)
	}
	writeFiles(t, dir, map[string]string{"Dockerfile": "FROM scratch\nADD http://" + private + "/a /\n"})
	if got := d.Warren(t, "build", dir, "--name", "downloaded"); got.Code != 1 || !strings.Contains(got.Stderr, "cannot download from "+private) {
		t.Errorf("a download from a private address gives %+v", got)
	}
}
