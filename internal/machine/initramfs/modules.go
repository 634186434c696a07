package initramfs

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/ulikunitz/xz"
)

// readModule returns a module decompressed, because an emulated guest would take far longer to do that.
func readModule(tree, path string) ([]byte, error) {
	data, err := os.ReadFile(filepath.Join(tree, path))
	if err != nil {
		return nil, err
	}
	switch filepath.Ext(path) {
	case ".ko":
		return data, nil
	case ".xz":
		if !bytes.HasSuffix(data, []byte("YZ")) { // the xz reader does not notice every truncation
			return nil, fmt.Errorf("module %s is cut short", path)
		}
		r, err := xz.NewReader(bytes.NewReader(data))
		if err == nil {
			data, err = io.ReadAll(r)
		}
		if err != nil {
			return nil, fmt.Errorf("decompress %s: %w", path, err)
		}
		return data, nil
	}
	return nil, fmt.Errorf("module %s has an unknown compression", path)
}
