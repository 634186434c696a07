package assets

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/testkit/ensure"
)

// realImage returns the base image that `warren setup` made on this host.
func realImage(t *testing.T) string {
	debian := assetdir.DebianIn(cmp.Or(os.Getenv("WARREN_ASSETS_DIR"), DefaultDir))
	if err := debian.Check(); err != nil || os.Geteuid() != 0 {
		t.Skip("needs root and `warren setup`")
	}
	return debian.BaseImage()
}

func TestBaseImageLeavesTheGuestNothingToInitialize(t *testing.T) {
	image := realImage(t)
	info, err := os.Stat(image)
	ensure.NoError(t, err)
	if info.Size() != hostrpc.BaseDiskMiB<<20 {
		t.Errorf("the image has %d bytes, want %d MiB", info.Size(), hostrpc.BaseDiskMiB)
	}
	dump, err := exec.Command("dumpe2fs", image).Output()
	ensure.NoError(t, err)
	for _, want := range []string{`Block size: +4096`, fmt.Sprintf(`Block count: +%d\n`, info.Size()/4096),
		`state: +clean`, `features:.* resize_inode`, `features:.* ext_attr`} {
		if !regexp.MustCompile(want).Match(dump) {
			t.Errorf("dumpe2fs shows no %q", want)
		}
	}
	groups, zeroed := strings.Count(string(dump), "\nGroup "), strings.Count(string(dump), "ITABLE_ZEROED")
	if want := hostrpc.BaseDiskMiB / 128; zeroed != want || groups < want {
		t.Errorf("%d inode tables are marked as zeroed, want %d", zeroed, want)
	}
}

func TestBaseImageHasWhatTheSDKsExpect(t *testing.T) {
	const script = `mount -o loop,ro,noload "$1" "$2"; mount -t proc proc "$2/proc"
		exec chroot --userspec=user "$2" env -i HOME=/home/user PATH=/mine:/usr/bin bash -lec "$3"`
	const checks = `echo "$PATH"; id -un; sudo -n id -un
		python -c 'import json, os, ssl; print(os.path.exists(json.__cached__), bool(ssl.create_default_context().get_ca_certs()))'
		tput -T xterm-256color colors
		test -x "$(git --exec-path)/git-daemon"; hash python3 curl ip ps
		stat -c %a /code /usr/local/bin`
	root := t.TempDir()
	output, err := exec.Command("unshare", "--mount", "--net", "sh", "-ec", script, "sh", realImage(t), root, checks).CombinedOutput()
	if want := "/mine:/usr/bin\nuser\nroot\nTrue True\n256\n777\n777\n"; err != nil || string(output) != want {
		t.Errorf("a login shell printed %q, %v, want %q", output, err, want)
	}
}
