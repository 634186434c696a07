package platform

import (
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/vmm/firecracker"
)

func TestEachKeptReleaseOfFirecrackerIsAClass(t *testing.T) {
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
	want := own.Class()
	want.Version = "1.16.0"
	if got := OtherReleases(t.Context(), assets, own.Class(), slog.New(slog.DiscardHandler)); len(got) != 1 || got[want] == nil {
		t.Errorf("got %v, want only %v", got, want)
	}
}
