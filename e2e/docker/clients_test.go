package docker

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
)

func TestTheGuideOfTheCLI(t *testing.T) {
	r, image := newReader(t, ""), busybox(t)
	r.write(t, "notes.txt", "plum\napple\n")
	got := r.run(t, "sh", "-euc", codeIn(t, guide, "docker cp notes.txt", "busybox:1.37", image))
	_, got, _ = strings.Cut(got, "\n") // the first line is the container's ID
	wantEqual(t, "the guide's output", got, "apple\nplum\nweb\nweb\n2 notes.txt\nweb")
	r.wantNoneLeft(t)
}

func TestTheREADMEsThreeLines(t *testing.T) {
	r := newReader(t, "")
	lines := codeIn(t, "README.md", "warren docker serve", "bin/warren", harness.Bin(t, "warren"), "debian:12", busybox(t))
	home, err := os.MkdirTemp("", "home") // short enough for a socket
	must(t, err)
	defer os.RemoveAll(home)
	// A person types more slowly than the endpoint starts.
	first, rest, _ := strings.Cut(lines, "\n")
	cmd := r.Command(t, "bash", "-euc", first+"\ntrap \"kill $!; wait\" EXIT\nuntil [ -S ~/warren.sock ]; do kill -0 $!; sleep 0.1; done\n"+rest)
	cmd.Env = append(cmd.Env, "HOME="+home)
	if got := harness.Exec(t, cmd).OK(t); !strings.Contains(got, "\nLinux sandbox ") {
		t.Errorf("they print %q", got)
	}
	r.wantNoneLeft(t)
}

func TestDockerPy(t *testing.T) {
	r, image := newReader(t, "swebench"), busybox(t)
	wantEqual(t, "the guide's output", r.run(t, "python", "-c", codeIn(t, guide, "docker.from_env()", "busybox:1.37", image)), "0 hello")
	r.run(t, "python", filepath.Join(harness.Root(t), "e2e/docker/docker_py_checks.py"), image)
	r.wantNoneLeft(t)
}
