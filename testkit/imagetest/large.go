package imagetest

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"time"
)

type filler struct {
	name     string
	bytes    int64
	digest   string
	tarBytes int64
}

// Filler returns a layer with one file of incompressible data, which follows from its name, and the
// file's SHA-256. The blob is made anew each time that a Memory sends it.
func Filler(name string, size int64) (layer Layer, sum string) {
	const block = 512
	f := &filler{name: name, bytes: size, tarBytes: (size+block-1)/block*block + 3*block}
	archive, content := sha256.New(), sha256.New()
	check(f.write(archive, content))
	f.digest = fmt.Sprintf("sha256:%x", archive.Sum(nil))
	return Layer{DiffID: f.digest, MediaType: plainLayer, filler: f}, fmt.Sprintf("%x", content.Sum(nil))
}

func (f *filler) write(archive, content io.Writer) error {
	w := tar.NewWriter(archive)
	if err := w.WriteHeader(&tar.Header{Name: f.name, Size: f.bytes, Mode: 0o644, ModTime: time.Unix(1e9, 0), Format: tar.FormatGNU}); err != nil {
		return err
	}
	if _, err := io.CopyN(io.MultiWriter(w, content), rand.NewChaCha8(sha256.Sum256([]byte(f.name))), f.bytes); err != nil {
		return err
	}
	return w.Close()
}

// TarOfDisk returns the files of a trusted ext4 image, such as the base image. It needs root.
func TarOfDisk(path string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "disk")
	if err != nil {
		return nil, err
	}
	defer os.Remove(dir)
	const script = `mount -o loop,ro,noload "$1" "$2" && tar -C "$2" --format=pax --xattrs --xattrs-include='*' --numeric-owner --exclude=./lost+found -c .`
	var problems bytes.Buffer
	cmd := exec.Command("unshare", "--mount", "sh", "-c", script, "sh", path, dir)
	cmd.Stderr = &problems
	archive, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("read %s: %w: %s", path, err, &problems)
	}
	return archive, nil
}
