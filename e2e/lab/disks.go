//go:build linux

package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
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
	if err := stagePrograms(root, o.assetsDir, filepath.Join(dir, "bin")); err != nil {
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
		skip := func(string) bool { return false }
		if i == 0 {
			skip = isNotSource
		}
		if err := copyTree(path, filepath.Join(dir, "copies", strconv.Itoa(i)), skip); err != nil {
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

// isNotSource reports whether a path in the source tree holds tools or what was built.
func isNotSource(relative string) bool {
	name := filepath.Base(relative)
	return relative == "bin" || relative == "dist" || name == "node_modules" || (name[0] == '.' && relative != ".")
}

func stagePrograms(root, assetsDir, bin string) error {
	firecracker, jailer, err := assetdir.FindFirecracker(assetsDir)
	if err != nil {
		return err
	}
	if err := errors.Join(copyFile(firecracker, filepath.Join(bin, "firecracker")), copyFile(jailer, filepath.Join(bin, "jailer"))); err != nil {
		return err
	}
	programs, err := programsDir(root)
	if err != nil {
		return err
	}
	var missing []string
	for _, name := range []string{"warren", "warren-hostd", "warren-guest", "terraform-provider-warren"} {
		err := copyFile(filepath.Join(programs, name), filepath.Join(bin, name))
		if errors.Is(err, fs.ErrNotExist) {
			missing = append(missing, name)
		} else if err != nil {
			return err
		}
	}
	if len(missing) > 0 {
		fmt.Fprintf(os.Stderr, "lab: %s lacks %s, which some tests need: run `make build`\n", programs, strings.Join(missing, ", "))
	}
	return nil
}

// copyTree copies a file or a directory. Links inside it stay links.
func copyTree(from, to string, skip func(relative string) bool) error {
	from, err := filepath.EvalSymlinks(from)
	if err != nil {
		return err
	}
	return filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		relative, err := filepath.Rel(from, path)
		if err != nil {
			return err
		}
		target := filepath.Join(to, relative)
		switch {
		case entry.IsDir() && skip(relative):
			return filepath.SkipDir
		case entry.IsDir():
			return os.Mkdir(target, 0o755)
		case entry.Type().IsRegular():
			return copyFile(path, target)
		case entry.Type() == fs.ModeSymlink:
			link, err := os.Readlink(path)
			if err != nil {
				return err
			}
			return os.Symlink(link, target)
		}
		return nil
	})
}

func copyFile(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	info, err := source.Stat()
	if err != nil {
		return err
	}
	target, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode().Perm())
	if err != nil {
		return err
	}
	_, err = target.ReadFrom(source)
	// Python compiles a module again if its time has changed.
	return errors.Join(err, target.Close(), os.Chtimes(to, info.ModTime(), info.ModTime()))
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
