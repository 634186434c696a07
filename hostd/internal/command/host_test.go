package command

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/setup/hostcheck"
	"github.com/warren-vm/warren/testkit/ensure"
)

func doctor(t *testing.T, args ...string) (results []hostcheck.Result, _ error) {
	var out bytes.Buffer
	cmd := newDoctorCommand()
	cmd.SilenceUsage, cmd.SilenceErrors = true, true
	cmd.SetOut(&out)
	cmd.SetArgs(append(args, "--output", "json"))
	err := cmd.ExecuteContext(t.Context())
	ensure.NoError(t, json.Unmarshal(out.Bytes(), &results))
	return results, err
}

func TestDoctorTriesAStoreAndLeavesItAsItWas(t *testing.T) {
	dir := t.TempDir()
	owner := filepath.Join(dir, "owner.json")
	ensure.NoError(t, os.WriteFile(owner, []byte("a cluster's"), 0o600))
	results, err := doctor(t, "--store", dir)
	var passed []string
	for _, r := range results {
		if r.Status == hostcheck.OK {
			passed = append(passed, r.Name)
		}
	}
	if err != nil || strings.Join(passed, ",") != "reach,create,write,read,read range,list,overwrite,delete,clean up" {
		t.Errorf("got %v, %v", results, err)
	}
	for store, fix := range map[string]string{filepath.Join(dir, "missing"): "create or mount", "": "absolute", "relative": "absolute", "s3://": "s3://bucket"} {
		results, err := doctor(t, "--store", store)
		if err == nil || len(results) != 1 || !strings.Contains(results[0].Fix, fix) {
			t.Errorf("for %q, got %v, %v", store, results, err)
		}
	}
	if left := ensure.Value(os.ReadDir(dir)); len(left) != 1 || string(ensure.Value(os.ReadFile(owner))) != "a cluster's" {
		t.Errorf("the store has changed, and has %v", left)
	}
}

func TestDoctorChecksTheHostDespiteHostdsVariable(t *testing.T) {
	t.Setenv("WARREN_STORE", t.TempDir())
	results, _ := doctor(t, "--vmm", "qemu", "--data-dir", t.TempDir())
	if !slices.ContainsFunc(results, func(r hostcheck.Result) bool { return r.Name == "kernel" }) {
		t.Errorf("got %v", results)
	}
}
