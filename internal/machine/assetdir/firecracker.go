package assetdir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// ChosenFirecracker returns the release that setup was given in place of the pinned one, or empty strings.
func ChosenFirecracker(dir string) (version, sha256 string, err error) {
	text, err := os.ReadFile(FirecrackerChoice(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return "", "", nil
	} else if err != nil {
		return "", "", err
	}
	fields := strings.Fields(string(text))
	if len(fields) != 2 {
		return "", "", fmt.Errorf("%s is damaged; name a release with --firecracker-version", FirecrackerChoice(dir))
	}
	return fields[0], fields[1], nil
}

// FindFirecracker returns the release that setup was given, and otherwise what FindPinnedFirecracker
// does. The paths are absolute and free of links, since the jailer names each jail after the real file.
func FindFirecracker(dir string) (firecracker, jailer string, err error) {
	version, _, err := ChosenFirecracker(dir)
	if err != nil {
		return "", "", err
	}
	if version == "" {
		return FindPinnedFirecracker(dir)
	}
	if firecracker, jailer, err = findPrograms(FirecrackerRelease(dir, version)); err != nil {
		return "", "", fmt.Errorf("setup was given Firecracker %s, which is missing: %w", version, err)
	}
	return firecracker, jailer, nil
}

// FindPinnedFirecracker returns the pinned release if setup has downloaded it, or else the programs on PATH.
func FindPinnedFirecracker(dir string) (firecracker, jailer string, err error) {
	for _, prefix := range []string{Firecracker(dir), ""} {
		if firecracker, jailer, err = findPrograms(prefix); err == nil {
			return firecracker, jailer, nil
		}
	}
	return "", "", fmt.Errorf("firecracker and jailer are neither in %s nor on PATH: %w", Firecracker(dir), err)
}

func findPrograms(prefix string) (firecracker, jailer string, err error) {
	if firecracker, err = findProgram(filepath.Join(prefix, "firecracker")); err == nil {
		jailer, err = findProgram(filepath.Join(prefix, "jailer"))
	}
	return firecracker, jailer, err
}

func findProgram(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err != nil {
		return "", err
	}
	if path, err = filepath.Abs(path); err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}
