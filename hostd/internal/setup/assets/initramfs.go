package assets

import (
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/filelock"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/internal/machine/initramfs"
)

const (
	// initramfsFormat is part of each archive's name. It changes when the archive's layout does.
	initramfsFormat = 2
	// keptArchives is how many of the latest archives stay, besides those of running processes.
	keptArchives = 4
)

// pinned maps the path of each archive that this process was given to a file with a shared lock on
// it, which keeps other builds from pruning it.
var pinned sync.Map

// readAgent returns the agent, or says why a kernel could not run it from an initramfs.
func readAgent(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the guest agent: %w", err)
	}
	program, err := elf.NewFile(bytes.NewReader(data))
	if err != nil || program.Machine != elf.EM_X86_64 {
		return nil, fmt.Errorf("the guest agent %s is not a Linux program for x86-64", path)
	}
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, fmt.Errorf("the guest agent %s is linked dynamically: build it with CGO_ENABLED=0", path)
	}
	return data, nil
}

// ensureInitramfs returns the archive for this agent and kernel, which is named for their digest.
func ensureInitramfs(dir, agentPath string) (string, error) {
	agent, err := readAgent(agentPath)
	if err != nil {
		return "", err
	}
	tree, err := assetdir.DebianIn(dir).ModuleTree()
	if err != nil {
		return "", err
	}
	digest := sha256.Sum256(fmt.Append(nil, initramfsFormat, sha256.Sum256(agent), filepath.Base(tree), bootModules, keptModules, omittedModules))
	archives := assetdir.Initramfs(dir)
	path := filepath.Join(archives, fmt.Sprintf("%x.cpio", digest[:16]))

	if err := makePublicDir(archives); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	lock, err := lockDir(ctx, archives, func() {})
	if err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()

	if _, err := os.Stat(path); err != nil {
		data, err := initramfs.Build(agent, tree, bootModules...)
		if err != nil {
			return "", err
		}
		rest, err := initramfs.OnDemand(tree, onDemand)
		if err != nil {
			return "", err
		}
		pruneArchives(archives, keptArchives-1)
		if err := atomicfile.Write(path, append(data, rest...), 0o644); err != nil {
			return "", err
		}
	}
	return path, pin(path)
}

func pin(path string) error {
	f, err := filelock.Shared(path)
	if err != nil {
		return err
	}
	if earlier, ok := pinned.Swap(path, f); ok {
		return earlier.(*os.File).Close()
	}
	return nil
}

// pruneArchives removes all but the newest keep, unless a process has them pinned. A failure only
// costs disk space.
func pruneArchives(dir string, keep int) {
	entries, _ := os.ReadDir(dir)
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for _, info := range files[min(keep, len(files)):] {
		path := filepath.Join(dir, info.Name())
		if f, err := filelock.Exclusive(path); err == nil {
			_ = os.Remove(path)
			_ = f.Close()
		}
	}
}
