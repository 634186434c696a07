package platform

import (
	"errors"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/firecracker"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/assetdir"
)

func TestEachKeptReleaseOfFirecrackerIsAClass(t *testing.T) {
	if _, err := vmm.KVMProcessor(); err != nil {
		t.Skipf("a class of Firecracker needs KVM: %v", err)
	}
	assets := t.TempDir()
	program := func(version string) string { return filepath.Join(assets, "firecracker", version, "firecracker") }
	for _, version := range []string{"v1.16.0", "v1.17.2", "damaged"} {
		if err := os.MkdirAll(filepath.Dir(program(version)), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(program(version), []byte("#!/bin/sh\necho Firecracker "+version), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	own, err := firecracker.New(t.Context(), program("v1.17.2"), "")
	if err != nil {
		t.Fatal(err)
	}
	model, err := vmm.CPUModel()
	if err != nil {
		t.Fatal(err)
	}
	// The host's own release is on PATH, and not among the kept ones.
	ownDir := filepath.Join(t.TempDir(), "own")
	if err := errors.Join(os.Rename(filepath.Dir(program("v1.17.2")), ownDir), os.WriteFile(filepath.Join(ownDir, "jailer"), nil, 0o700)); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", ownDir)
	// It stays of use after setup has been given another release.
	if err := os.WriteFile(assetdir.FirecrackerChoice(assets), []byte("v1.16.0 digest"), 0o600); err != nil {
		t.Fatal(err)
	}

	want := map[hostrpc.Class]string{}
	for _, version := range []string{"1.16.0", "1.17.2"} {
		for _, cpu := range []string{own.Class().CPU, model} {
			want[hostrpc.Class{VMM: "firecracker", Version: version, Accelerator: "kvm", Arch: runtime.GOARCH, CPU: cpu}] = version
		}
	}
	delete(want, own.Class())
	got := map[hostrpc.Class]string{}
	for class, driver := range OtherReleases(t.Context(), assets, own, slog.New(slog.DiscardHandler)) {
		got[class] = driver.Class().Version
	}
	if !maps.Equal(got, want) {
		t.Errorf("got the releases %v, want %v", got, want)
	}
}
