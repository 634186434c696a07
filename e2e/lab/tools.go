//go:build linux

package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
)

// e2eTools are the programs that the end-to-end tests run and the base image lacks.
var e2eTools = []string{"terraform", "docker-registry", "umoci", "busybox"}

// stageTools puts the end-to-end tests' tools in bin, and returns further paths to copy into the
// machine. It leaves out a tool that this host lacks, and the test that needs it then fails.
func stageTools(ctx context.Context, root, bin string) (with []string, _ error) {
	for _, name := range e2eTools {
		path, err := exec.LookPath(filepath.Join(root, ".tools", "bin", name))
		if err != nil {
			if path, err = exec.LookPath(name); err != nil {
				continue
			}
		}
		if err := copyFile(path, filepath.Join(bin, name)); err != nil {
			return nil, err
		}
	}
	// The base image's Python runs the published SDK from here.
	libraries := filepath.Join(root, ".tools", "venv", "lib")
	if _, err := os.Stat(libraries); err == nil {
		with = append(with, libraries)
	}
	// The machine has no Go to build this with.
	_, err := goTool(ctx, "build", "-buildvcs=false", "-ldflags=-s -w", "-o", bin, filepath.Join(root, "e2e", "testdata", "listtree"))
	return with, err
}
