package assetdir

import (
	"fmt"
	"os/exec"
	"path/filepath"
)

// FindFirecracker returns the release that setup downloaded, or else the programs on PATH. The
// paths are absolute and free of links, since the jailer names each jail after the real file.
func FindFirecracker(dir string) (firecracker, jailer string, err error) {
	for _, prefix := range []string{Firecracker(dir), ""} {
		if firecracker, err = findProgram(filepath.Join(prefix, "firecracker")); err != nil {
			continue
		}
		if jailer, err = findProgram(filepath.Join(prefix, "jailer")); err == nil {
			return firecracker, jailer, nil
		}
	}
	return "", "", fmt.Errorf("firecracker and jailer are neither in %s nor on PATH: %w", Firecracker(dir), err)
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
