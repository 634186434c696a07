package initramfs

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ulikunitz/xz"
)

// loadOrder returns the paths in tree of the named modules and their dependencies, each after all
// that it needs. A module that is built into the kernel is left out.
func loadOrder(tree string, names []string) ([]string, error) {
	index, err := os.ReadFile(filepath.Join(tree, "modules.dep"))
	if err != nil {
		return nil, err
	}
	builtin, err := os.ReadFile(filepath.Join(tree, "modules.builtin"))
	if err != nil {
		return nil, err
	}
	chains := map[string][]string{}
	for _, path := range strings.Fields(string(builtin)) {
		chains[moduleName(path)] = nil
	}
	// A line is a module and then all that it needs, directly or not, to be loaded from the right.
	for line := range strings.Lines(string(index)) {
		if chain := strings.Fields(strings.Replace(line, ":", " ", 1)); len(chain) > 0 {
			chains[moduleName(chain[0])] = chain
		}
	}
	var order []string
	for _, name := range names {
		chain, ok := chains[moduleName(name)]
		if !ok {
			return nil, fmt.Errorf("%s has no module %s", tree, name)
		}
		for _, path := range slices.Backward(chain) {
			if !slices.Contains(order, path) {
				order = append(order, path)
			}
		}
	}
	return order, nil
}

// moduleName turns kernel/arch/x86/kvm/kvm-amd.ko.xz into kvm_amd.
func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(path), ".")
	return strings.ReplaceAll(name, "-", "_")
}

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
