// Package modules reads the indexes that depmod writes for a kernel's modules.
package modules

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// Index describes a tree of modules, which a running system has at /lib/modules/RELEASE.
type Index struct {
	tree string
	// chains has, for each module's name, its path and then the paths of all that it needs, directly or not. A module
	// that is built into the kernel has an empty chain.
	chains map[string][]string
}

// Read returns the index of a tree.
func Read(tree string) (Index, error) {
	x := Index{tree, map[string][]string{}}
	needs, err := os.ReadFile(filepath.Join(tree, "modules.dep"))
	if err != nil {
		return x, err
	}
	builtin, err := os.ReadFile(filepath.Join(tree, "modules.builtin"))
	if err != nil {
		return x, err
	}
	for file := range strings.FieldsSeq(string(builtin)) {
		x.chains[Name(file)] = nil
	}
	for line := range strings.Lines(string(needs)) {
		if chain := strings.Fields(strings.Replace(line, ":", " ", 1)); len(chain) > 0 {
			x.chains[Name(chain[0])] = chain
		}
	}
	return x, nil
}

// Name turns kernel/arch/x86/kvm/kvm-amd.ko.xz into kvm_amd.
func Name(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".")
	return strings.ReplaceAll(name, "-", "_")
}

// Paths returns the sorted paths, in the tree, of all modules that are not built in.
func (x Index) Paths() (paths []string) {
	for _, chain := range x.chains {
		if len(chain) > 0 {
			paths = append(paths, chain[0])
		}
	}
	slices.Sort(paths)
	return paths
}

// LoadOrder returns the paths of the named modules and their dependencies, each after all that it needs. A module
// that is built into the kernel is left out.
func (x Index) LoadOrder(names ...string) (order []string, _ error) {
	for _, name := range names {
		chain, ok := x.chains[Name(name)]
		if !ok {
			return nil, fmt.Errorf("%s has no module %s", x.tree, name)
		}
		for _, file := range slices.Backward(chain) {
			if !slices.Contains(order, file) {
				order = append(order, file)
			}
		}
	}
	return order, nil
}

// Resolve returns the names of the modules that a request stands for. A request is a module's name, or an alias
// such as rtnl-link-veth.
func (x Index) Resolve(request string) (names []string, _ error) {
	request = strings.ReplaceAll(request, "-", "_")
	if _, ok := x.chains[request]; ok {
		return []string{request}, nil
	}
	err := x.scan("modules.alias", func(f []string) {
		if len(f) != 3 || f[0] != "alias" || slices.Contains(names, f[2]) {
			return
		}
		if matches, _ := path.Match(strings.ReplaceAll(f[1], "-", "_"), request); matches {
			names = append(names, f[2])
		}
	})
	return names, err
}

// Companions returns the requests that a module wants made before and after it is loaded. It works without them, but
// can lack a feature.
func (x Index) Companions(name string) (before, after []string, _ error) {
	err := x.scan("modules.softdep", func(f []string) {
		if len(f) < 2 || f[0] != "softdep" || Name(f[1]) != name {
			return
		}
		list := &before
		for _, word := range f[2:] {
			switch word {
			case "pre:":
				list = &before
			case "post:":
				list = &after
			default:
				*list = append(*list, word)
			}
		}
	})
	return before, after, err
}

// scan passes the fields of each line of an index to visit. A missing index is an empty one.
func (x Index) scan(name string, visit func(fields []string)) error {
	text, err := os.ReadFile(filepath.Join(x.tree, name))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for line := range strings.Lines(string(text)) {
		visit(strings.Fields(line))
	}
	return nil
}
