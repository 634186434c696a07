package imagetest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Umoci unpacks an image with `umoci unpack` in an empty directory, and returns the root of the
// tree. That release reads plain and gzip layers.
func Umoci(dir string, img Image) (string, error) {
	manifest := img.Manifest()
	manifest.Annotations = map[string]string{"org.opencontainers.image.ref.name": "image"}
	files := map[string][]byte{"oci-layout": []byte(`{"imageLayoutVersion":"1.0.0"}`), "index.json": Index(manifest).Data}
	for _, blob := range append(manifest.Blobs, manifest.Data) {
		files["blobs/"+strings.Replace(Digest(blob), ":", "/", 1)] = blob
	}
	layout, bundle := filepath.Join(dir, "layout"), filepath.Join(dir, "bundle")
	if err := os.MkdirAll(filepath.Join(layout, "blobs", "sha256"), 0o700); err != nil {
		return "", err
	}
	for name, data := range files {
		if err := os.WriteFile(filepath.Join(layout, name), data, 0o600); err != nil {
			return "", err
		}
	}
	if output, err := exec.Command("umoci", "unpack", "--image", layout+":image", bundle).CombinedOutput(); err != nil {
		return "", fmt.Errorf("umoci unpack: %w: %s", err, output)
	}
	return filepath.Join(bundle, "rootfs"), nil
}
