//go:build linux

package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/internal/machine/assetdir"
)

// payloadDir is where the machine mounts what stagePayload gathered.
const payloadDir = "/lab"

// stagePayload gathers the tests, the programs, the source tree and the plan in dir.
func stagePayload(ctx context.Context, o options, dir string) (plan, error) {
	root, err := moduleRoot(ctx)
	if err != nil {
		return plan{}, err
	}
	for _, sub := range []string{"bin", "copies"} {
		if err := os.MkdirAll(filepath.Join(dir, sub), 0o755); err != nil {
			return plan{}, err
		}
	}
	if err := stagePrograms(ctx, root, o.assetsDir, filepath.Join(dir, "bin")); err != nil {
		return plan{}, err
	}
	p, err := buildTests(ctx, o, root, dir, payloadDir)
	if err != nil {
		return p, err
	}
	if _, err := os.Stat(filepath.Join(dir, "tests", "e2e.test")); err == nil {
		with, err := stageTools(ctx, root, filepath.Join(dir, "bin"))
		if err != nil {
			return p, err
		}
		o.with = slices.Concat(with, o.with)
	}
	if p.Systemd = o.systemd; p.Systemd {
		p.Commands = slices.Insert(p.Commands, 0, awaitSystemd)
	}

	// Tests read files beside their source, so the tree keeps its path.
	for i, path := range append([]string{root}, o.with...) {
		if path, err = filepath.Abs(path); err != nil {
			return p, err
		}
		stage := copyPath
		if i == 0 {
			stage = copySource
		}
		if err := stage(ctx, path, filepath.Join(dir, "copies", strconv.Itoa(i))); err != nil {
			return p, err
		}
		p.Copies = append(p.Copies, path)
	}

	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "WARREN_TEST_") {
			p.Env = slices.Insert(p.Env, 0, variable) // the last value wins
		}
	}
	p.Env = append(p.Env, "WARREN_TEST_LAB=1", "WARREN_TEST_BIN="+payloadDir+"/bin", "WARREN_ASSETS_DIR="+assetdir.Default,
		"HOME=/root", "PATH="+payloadDir+"/bin:/usr/sbin:/usr/bin:"+os.Getenv("PATH"))
	return p, p.write(dir)
}

func stagePrograms(ctx context.Context, root, assetsDir, bin string) error {
	firecracker, jailer, err := assetdir.FindFirecracker(assetsDir)
	if err != nil {
		return err
	}
	programs, err := programsDir(root)
	err = errors.Join(err, copyPath(ctx, firecracker, filepath.Join(bin, "firecracker")), copyPath(ctx, jailer, filepath.Join(bin, "jailer")))
	for _, name := range []string{"warren", "warren-hostd", "warren-guest", "terraform-provider-warren"} {
		if _, missing := os.Stat(filepath.Join(programs, name)); missing != nil {
			fmt.Fprintf(os.Stderr, "lab: %s lacks %s, which some tests need: run `make build`\n", programs, name)
		} else {
			err = errors.Join(err, copyPath(ctx, filepath.Join(programs, name), bin))
		}
	}
	return err
}

// copyPath copies a file or a directory. Links inside it stay links. It keeps times, or Python would compile its modules again.
func copyPath(ctx context.Context, from, to string) error {
	_, err := runTool(ctx, nil, "cp", "--archive", "-H", "--no-preserve=ownership", from, to)
	return err
}

// copySource copies the source tree, without tools and what was built.
func copySource(ctx context.Context, root, to string) error {
	entries, err := os.ReadDir(root)
	err = errors.Join(err, os.Mkdir(to, 0o755))
	for _, e := range entries {
		if name := e.Name(); !slices.Contains([]string{"bin", "dist", "node_modules"}, name) && (name[0] != '.' || e.Type().IsRegular()) {
			err = errors.Join(err, copyPath(ctx, filepath.Join(root, name), to))
		}
	}
	return err
}

// makeDisk makes a sparse ext4 image, with a copy of the directory content unless that is "".
func makeDisk(ctx context.Context, image, content string) error {
	args := []string{"-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-O", "^has_journal,^metadata_csum,uninit_bg,^resize_inode",
		"-E", "lazy_itable_init=1,nodiscard"}
	if content != "" {
		args = append(args, "-d", content)
	}
	_, err := runTool(ctx, nil, "mke2fs", append(args, image, "32G")...)
	return err
}

// makeSwap writes the first page of an empty swap area.
func makeSwap(path string) error {
	const size, page = 4 << 30, 4096
	header := make([]byte, page)
	binary.LittleEndian.PutUint32(header[1024:], 1)           // version
	binary.LittleEndian.PutUint32(header[1028:], size/page-1) // last page
	copy(header[page-10:], "SWAPSPACE2")
	if err := os.WriteFile(path, header, 0o600); err != nil {
		return err
	}
	return os.Truncate(path, size)
}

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
		if err := copyPath(ctx, path, filepath.Join(bin, name)); err != nil {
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
