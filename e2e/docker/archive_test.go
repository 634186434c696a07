package docker

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestCopiesFollowDockersRulesInEveryState(t *testing.T) {
	e, local := startEndpoint(t, client.RoleUser), t.TempDir()
	id := e.docker(t, "create", busybox(t), "sh", "-c", "cd /new && stat -c '%N %a %u' tool link /etc/tool /root/inner/tool /owned; rm -r /bin").OK(t)
	must(t, os.Mkdir(filepath.Join(local, "inner"), 0o755))
	must(t, os.WriteFile(filepath.Join(local, "inner/tool"), []byte("content"), 0o750))
	must(t, os.Symlink("tool", filepath.Join(local, "inner/link")))

	for source, dest := range map[string]string{"inner": "/new", "inner/.": "/etc", "inner/": "root"} {
		e.docker(t, "cp", local+"/"+source, id+":"+dest).OK(t)
	}
	owned := it.File("owned", 0o4711, "")
	owned.Uid = 1000
	status, _ := e.call(t, http.MethodPut, "/containers/"+id+"/archive?path=/", bytes.NewReader(it.Gzip(it.Tar(owned)).Blob))
	wantEqual(t, "a compressed archive", status, http.StatusOK)
	wantFailure(t, e.docker(t, "cp", local+"/inner", id+":/etc/passwd"), "cannot copy directory")
	wantFailure(t, e.docker(t, "cp", local+"/inner/tool", id+":/nosuch/tool"), "Could not find the file")
	wantFailure(t, e.docker(t, "cp", id+":/nosuch", local), "Could not find the file")
	wantEqual(t, "what a created container got", e.docker(t, "start", "-a", id).OK(t),
		"tool 750 0\n'link' -> 'tool' 777 0\n/etc/tool 750 0\n/root/inner/tool 750 0\n/owned 4711 1000")

	// The container has exited, and has no program left.
	back := filepath.Join(local, "back")
	e.docker(t, "cp", id+":/new", back).OK(t)
	e.docker(t, "cp", "-L", id+":/new/link", back+"/followed").OK(t)
	wantEqual(t, "the link", ensure.Value(os.Readlink(back+"/link")), "tool")
	wantEqual(t, "the mode", ensure.Value(os.Lstat(back+"/followed")).Mode(), 0o750)
	wantEqual(t, "the content", string(ensure.Value(os.ReadFile(back+"/followed"))), "content")
	e.docker(t, "cp", id+":/", back+"/all").OK(t)
	wantEqual(t, "a file of the whole tree", string(ensure.Value(os.ReadFile(back+"/all/new/tool"))), "content")
	if exported := e.docker(t, "export", id).OK(t); !strings.Contains(exported, "./new/tool") || strings.Contains(exported, "./proc/1") {
		t.Error("the export lacks a file, or has the kernel's")
	}
}

func TestLargeStreamsArriveWholeThroughASmallEndpoint(t *testing.T) {
	e, local := startEndpoint(t, client.RoleUser), t.TempDir()
	id := e.docker(t, "run", "-d", busybox(t), "sleep", "3600").OK(t)
	data := make([]byte, testsize.Pick(2, 100)<<20)
	ensure.Value(rand.NewChaCha8([32]byte{}).Read(data))
	want := sha256.Sum256(data)

	echo, echoed := e.command(t, "exec", "-i", id, "cat"), sha256.New()
	echo.Stdin, echo.Stdout, echo.Stderr = bytes.NewReader(data), echoed, t.Output()
	must(t, echo.Run())
	wantEqual(t, "the sum through exec", fmt.Sprintf("%x", echoed.Sum(nil)), fmt.Sprintf("%x", want))

	must(t, os.WriteFile(local+"/sent", data, 0o644))
	e.docker(t, "cp", local+"/sent", id+":/big").OK(t)
	e.docker(t, "cp", id+":/big", local+"/received").OK(t)
	wantEqual(t, "the sum through cp", sha256.Sum256(ensure.Value(os.ReadFile(local+"/received"))), want)

	status := ensure.Value(os.ReadFile(fmt.Sprintf("/proc/%d/status", e.cmd.Process.Pid)))
	peakKiB := ensure.Value(strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1])))
	if t.Logf("the endpoint's peak was %d MiB", peakKiB>>10); peakKiB >= 100<<10 {
		t.Error("that is not under 100 MiB")
	}
}
