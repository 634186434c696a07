package overlaybd

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// Each file in the directory is the lowest layer of an image, as overlaybd's own tools wrote it.
func TestLayersFromOverlaybdsOwnToolsHoldSoundFileSystems(t *testing.T) {
	dir := os.Getenv("WARREN_TEST_OVERLAYBD")
	if dir == "" {
		t.Skip("WARREN_TEST_OVERLAYBD names no directory of layers made by overlaybd's tools; docs/images.md says where to get some")
	}
	files, err := os.ReadDir(dir)
	if err != nil || len(files) == 0 {
		t.Fatalf("no layers in %s: %v", dir, err)
	}
	for _, file := range files {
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
			for _, argv := range [][]string{{"e2fsck", "-fn"}, {"debugfs", "-R", "ls -l"}} {
				out, err := exec.CommandContext(t.Context(), argv[0], append(argv[1:], disk.Name())...).CombinedOutput()
				t.Logf("%s", out)
				must(err)
			}
		})
	}
}
