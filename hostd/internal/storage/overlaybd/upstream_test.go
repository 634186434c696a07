package overlaybd

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

const originalSuffix = ".tar.gz"

// Each file in the directory is the lowest layer of an image, as overlaybd's own tools wrote it. If the
// layer that it was converted from is beside it, their files must be equal. If not, e2fsck must pass.
func TestLayersFromOverlaybdsOwnToolsReadRight(t *testing.T) {
	dir := os.Getenv("WARREN_TEST_OVERLAYBD")
	if dir == "" {
		t.Skip("WARREN_TEST_OVERLAYBD names no directory of layers made by overlaybd's tools; docs/internals/images.md says where to get some")
	}
	files, err := os.ReadDir(dir)
	if err != nil || len(files) == 0 {
		t.Fatalf("no layers in %s: %v", dir, err)
	}
	for _, file := range files {
		if strings.HasSuffix(file.Name(), originalSuffix) {
			continue
		}
		t.Run(file.Name(), func(t *testing.T) {
			must := func(err error) {
				if t.Helper(); err != nil {
					t.Fatal(err)
				}
			}
			blob, err := os.ReadFile(filepath.Join(dir, file.Name()))
			must(err)
			d, err := Open(t.Context(), []Blob{blobOf(blob)})
			must(err)
			disk, err := os.Create(filepath.Join(t.TempDir(), "disk"))
			must(err)
			defer disk.Close()
			must(disk.Truncate(d.Bytes()))
			zeros := [sectorBytes]byte{}
			for off, n := range d.Data {
				data := make([]byte, n)
				must(d.Read(t.Context(), Span{data, off}))
				for i := 0; i < len(data); i += sectorBytes {
					if sector := data[i : i+sectorBytes]; [sectorBytes]byte(sector) != zeros {
						_, err := disk.WriteAt(sector, off+int64(i))
						must(err)
					}
				}
			}
			original, err := os.Open(filepath.Join(dir, file.Name()+originalSuffix))
			if err != nil {
				if out, err := exec.CommandContext(t.Context(), "e2fsck", "-fn", disk.Name()).CombinedOutput(); err != nil {
					t.Fatalf("e2fsck: %v: %s", err, out)
				}
				return
			}
			defer original.Close()
			unzipped, err := gzip.NewReader(original)
			must(err)
			for entries := tar.NewReader(unzipped); ; {
				entry, err := entries.Next()
				if errors.Is(err, io.EOF) {
					return
				}
				if must(err); entry.Typeflag == tar.TypeReg {
					want, err := io.ReadAll(entries)
					must(err)
					got, err := exec.CommandContext(t.Context(), "debugfs", "-R", `cat "/`+entry.Name+`"`, disk.Name()).Output()
					if must(err); !bytes.Equal(got, want) {
						t.Errorf("%s differs from the original", entry.Name)
					}
					t.Logf("compared %s, %d bytes", entry.Name, len(want))
				}
			}
		})
	}
}
