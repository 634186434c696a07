//go:build linux

package kvm

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/testsize"
)

func TestProbeTrustsOnlyAWorkingDevice(t *testing.T) {
	dir := t.TempDir()
	missing, plain := filepath.Join(dir, "missing"), filepath.Join(dir, "plain")
	if err := os.WriteFile(plain, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		device, pvmModule string
		kind              Kind
		reason            string
	}{
		{missing, missing, Absent, "does not exist"},
		{missing, dir, Absent, "does not exist"},
		{dir, missing, Absent, "cannot be opened"},
		{plain, missing, Absent, "does not speak"},
		{plain, dir, PVM, "is PVM"},
	} {
		if got := probe(c.device, c.pvmModule); got.Kind != c.kind || !strings.Contains(got.Reason, c.reason) {
			t.Errorf("probe(%s, %s) = %+v, want %s, %q", c.device, c.pvmModule, got, c.kind, c.reason)
		}
	}
}

func TestTheLabHasUsableKVM(t *testing.T) {
	if !testsize.Lab() {
		t.Skip("only the lab is known to have KVM")
	}
	if got := Probe(); got.Kind != Usable {
		t.Errorf("got %+v", got)
	}
}
