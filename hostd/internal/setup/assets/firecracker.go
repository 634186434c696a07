package assets

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/internal/machine/assetdir"
)

const (
	maxReleaseBytes = 64 << 20
	downloadTimeout = 10 * time.Minute
	// digestFile, beside the programs of a release other than the pinned one, holds its archive's SHA-256.
	digestFile = "archive.sha256"
)

var releasePrograms = []string{"firecracker", "jailer"}

// ensureFirecracker downloads r unless it is in dir, and makes it the release that hostd uses.
// The caller holds the lock of dir.
func ensureFirecracker(ctx context.Context, dir string, r release, report progress) error {
	target := assetdir.FirecrackerRelease(dir, r.version)
	if !hasPrograms(target) {
		if err := fetchFirecracker(ctx, dir, r, report); err != nil {
			return err
		}
	} else if kept, err := os.ReadFile(filepath.Join(target, digestFile)); err == nil && string(kept) != r.sha256 {
		return fmt.Errorf("%s came from an archive with SHA-256 %s, want %s", target, kept, r.sha256)
	}
	if r.version != pinnedRelease.version {
		report.printf("Using Firecracker %s instead of %s, which Warren is tested with", r.version, pinnedRelease.version)
	}
	return choose(dir, r)
}

func fetchFirecracker(ctx context.Context, dir string, r release, report progress) error {
	target, pinned := assetdir.FirecrackerRelease(dir, r.version), r.version == pinnedRelease.version
	report.printf("Downloading Firecracker %s", r.version)
	archive, err := download(ctx, r.url)
	if err != nil && !pinned {
		return fmt.Errorf("download Firecracker (or put firecracker and jailer in %s): %w", target, err)
	}
	if err != nil {
		// A host that cannot reach the release may have been given the programs another way.
		if installed, _, findErr := assetdir.FindPinnedFirecracker(dir); findErr == nil && ctx.Err() == nil {
			report.printf("Using %s, since the download failed: %v", installed, err)
			return nil
		}
		return fmt.Errorf("download Firecracker (or put firecracker and jailer on PATH): %w", err)
	}
	if got := fmt.Sprintf("%x", sha256.Sum256(archive)); got != r.sha256 {
		return fmt.Errorf("%s has SHA-256 %s, want %s", r.url, got, r.sha256)
	}
	err = publish(dir, target, func(out, _ string) error {
		if err := unpackRelease(archive, r.version, out); err != nil || pinned {
			return err
		}
		return os.WriteFile(filepath.Join(out, digestFile), []byte(r.sha256), 0o644)
	})
	if err != nil {
		return fmt.Errorf("unpack Firecracker: %w", err)
	}
	return nil
}

func hasPrograms(dir string) bool {
	for _, program := range releasePrograms {
		if _, err := os.Stat(filepath.Join(dir, program)); err != nil {
			return false
		}
	}
	return true
}

func download(ctx context.Context, url string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, downloadTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answered %s", url, resp.Status)
	}
	data, err := io.ReadAll(io.LimitReader(resp.Body, maxReleaseBytes+1))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", url, err)
	}
	if len(data) > maxReleaseBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", url, maxReleaseBytes>>20)
	}
	return data, nil
}

// unpackRelease writes the programs into dir, without the version in their names.
func unpackRelease(archive []byte, version, dir string) error {
	wanted := map[string]string{}
	for _, program := range releasePrograms {
		wanted[fmt.Sprintf("release-%[1]s-x86_64/%[2]s-%[1]s-x86_64", version, program)] = filepath.Join(dir, program)
	}
	unzipped, err := gzip.NewReader(bytes.NewReader(archive))
	if err != nil {
		return err
	}
	members := tar.NewReader(unzipped)
	for !hasPrograms(dir) {
		header, err := members.Next()
		if errors.Is(err, io.EOF) {
			return errors.New("the archive lacks firecracker or jailer")
		}
		if err != nil {
			return err
		}
		path, ok := wanted[filepath.Clean(header.Name)]
		if !ok {
			continue
		}
		data, err := io.ReadAll(members)
		if err != nil {
			return err
		}
		if err := errors.Join(os.WriteFile(path, data, 0o755), os.Chmod(path, 0o755)); err != nil {
			return err
		}
	}
	return nil
}
