package treecopy_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/warren-vm/warren/cli/treecopy"
	"github.com/warren-vm/warren/testkit/ensure"
)

func sh(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-e")
	cmd.Dir, cmd.Stdin = dir, strings.NewReader(script)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return string(out)
}

func TestTarReplacesAFileOnlyOnceAllOfItHasCome(t *testing.T) {
	source, target := t.TempDir(), t.TempDir()
	t.Cleanup(func() { sh(t, "/", fmt.Sprintf("chmod -R u+w %q %q", source, target)) })
	sh(t, source, `mkdir -p d/empty sealed many; head -c 2000000 /dev/zero > d/large; ln -s d/large link; echo x > sealed/f; chmod 555 sealed
		for name in -v "it's" '$(x) *' "$(printf 'a\nb\351')"; do echo odd > "./$name"; done
		for n in $(seq 300); do : > "many/${n}`+strings.Repeat("x", 150)+`"; done`)
	sh(t, target, "mkdir d; echo old > d/large")
	const files = `{ find . -type f -exec cksum {} +; } | LC_ALL=C sort`
	const everything = `find . -mindepth 1 -printf '%y %m %p %l\n' | LC_ALL=C sort;` + files
	before := sh(t, target, files)

	root := ensure.Value(os.OpenRoot(source))
	defer root.Close()
	var packed bytes.Buffer
	staging := treecopy.NewStaging()
	ensure.NoError(t, new(treecopy.Tally).Pack(&packed, root, staging))
	untar := func(data []byte) error {
		cmd := exec.Command("tar", "-xof", "-", "-C", target)
		cmd.Stdin = bytes.NewReader(data)
		return cmd.Run()
	}

	if untar(packed.Bytes()[:packed.Len()/2]) == nil {
		t.Fatal("tar took half an archive")
	}
	if got := ensure.Value(os.ReadFile(target + "/d/large")); string(got) != "old\n" {
		t.Fatalf("after a failure the file has %d other bytes", len(got))
	}
	if sh(t, "/", staging.Discard(target)); sh(t, target, files) != before {
		t.Errorf("a failure left\n%s", sh(t, target, files))
	}

	ensure.NoError(t, untar(packed.Bytes()))
	sh(t, "/", staging.Commit(target))
	if got, want := sh(t, target, everything), sh(t, source, everything); got != want {
		t.Errorf("the copy is\n%s\nwant\n%s", got, want)
	}
}
