package boot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/machine/modules"
)

// modprobeProgram is a link to the agent's program. The kernel runs it when it needs a module, and so does iptables.
const modprobeProgram = KernelDir + "/modprobe"

// RunIfModprobe loads the modules that the arguments ask for and exits, if this process was started as modprobeProgram.
func RunIfModprobe() {
	if os.Args[0] != modprobeProgram {
		return
	}
	l := loader{tree: moduleTree(KernelDir), visited: map[string]bool{}}
	var err error
	l.index, err = modules.Read(l.tree)
	for _, request := range os.Args[1:] {
		if err == nil && !strings.HasPrefix(request, "-") {
			err = l.request(request)
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "modprobe:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

type loader struct {
	tree    string
	index   modules.Index
	visited map[string]bool // by path
}

// request loads every module that answers to a name or an alias. It succeeds if one of them loads, since some are only
// for certain processors.
func (l loader) request(request string) error {
	names, err := l.index.Resolve(request)
	if err != nil {
		return err
	} else if len(names) == 0 {
		return fmt.Errorf("the sandbox has no module %s", request)
	}
	var failures []error
	for _, name := range names {
		if err := l.load(name); err != nil {
			failures = append(failures, err)
		}
	}
	if len(failures) < len(names) {
		return nil
	}
	return errors.Join(failures...)
}

func (l loader) load(name string) error {
	order, err := l.index.LoadOrder(name)
	if err != nil {
		return err
	}
	for _, path := range order {
		module := modules.Name(path)
		if state, _ := os.ReadFile("/sys/module/" + module + "/initstate"); l.visited[path] || string(state) == "live\n" {
			continue
		}
		l.visited[path] = true
		before, after, err := l.index.Companions(module)
		if err != nil {
			return err
		}
		l.tryAll(before)
		if err := insertModule(filepath.Join(l.tree, path)); err != nil {
			return err
		}
		l.tryAll(after)
	}
	return nil
}

func (l loader) tryAll(requests []string) {
	for _, request := range requests {
		_ = l.request(request) // a module works without its companions
	}
}

// insertModule hands a module's file to the kernel, which decompresses it if need be.
func insertModule(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	flags := 0
	if filepath.Ext(path) != ".ko" {
		flags = unix.MODULE_INIT_COMPRESSED_FILE
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); { // while it waits for another process that loads the same module
		err = unix.FinitModule(int(f.Fd()), "", flags)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("load %s: %w", path, err)
	}
	return nil
}
