package imagetest

import (
	"archive/tar"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"time"
)

// NetRaw is the value of security.capability that grants cap_net_raw.
const NetRaw = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

var generatedNames = []string{"a", "b", "c", "d", "sp ace", "ünï", strings.Repeat("long", 60)}

// Generate returns the tars of a stack of layers, all below the directory top. The few names make
// entries collide: types change, and whiteouts, opaque directories and links hit lower layers.
func Generate(seed uint64, top string, layers, entries int) [][]byte {
	g := generator{Rand: rand.New(rand.NewPCG(seed, 0)), types: map[string]byte{top: tar.TypeDir}, top: top}
	var stack [][]byte
	for i := range layers {
		if g.entries, g.own = nil, map[string]bool{}; i == 0 {
			g.add(Dir(top))
		}
		for range entries {
			g.step()
		}
		stack = append(stack, Tar(g.entries...))
	}
	return stack
}

type generator struct {
	*rand.Rand
	top string
	// types is the tree so far, and own is what the present layer has put in it.
	types   map[string]byte
	own     map[string]bool
	entries []Entry
}

func (g *generator) pick(types ...byte) string {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(g.types)), func(name string) bool { return !slices.Contains(types, g.types[name]) })
	if len(names) == 0 {
		return ""
	}
	return names[g.IntN(len(names))]
}

func within(name, dir string) bool { return name == dir || strings.HasPrefix(name, dir+"/") }

func (g *generator) step() {
	dir := g.pick(tar.TypeDir)
	name := path.Join(dir, generatedNames[g.IntN(len(generatedNames))])
	switch n := g.IntN(20); {
	case n < 5:
		g.add(Dir(name))
	case n < 11:
		content := strings.Repeat(string(rune('a'+g.IntN(26))), g.IntN(9000))
		if g.IntN(30) == 0 {
			content += strings.Repeat("\x00", 600<<10)
		}
		g.add(File(name, 0, content))
	case n < 13:
		g.add(Symlink(name, []string{"../a", "/" + g.top + "/b", "nowhere", strings.Repeat("far/", 40)}[g.IntN(4)]))
	case n < 15:
		if target := g.pick(tar.TypeReg, tar.TypeSymlink, tar.TypeFifo); target != "" && !within(target, name) {
			g.add(Link(name, target))
			g.types[name] = g.types[target]
		}
	case n < 16:
		g.add(Entry{Header: tar.Header{
			Typeflag: []byte{tar.TypeFifo, tar.TypeChar, tar.TypeBlock}[g.IntN(3)], Name: name, Devmajor: 240, Devminor: g.Int64N(1000),
		}})
	case n < 19:
		g.entries = append(g.entries, File(path.Join(dir, ".wh."+path.Base(name)), 0, ""))
		maps.DeleteFunc(g.types, func(other string, _ byte) bool { return within(other, name) && !g.own[other] })
	default:
		g.entries = append(g.entries, File(path.Join(dir, ".wh..wh..opq"), 0, ""))
		maps.DeleteFunc(g.types, func(other string, _ byte) bool { return other != dir && within(other, dir) && !g.own[other] })
	}
}

// add gives an entry random metadata. Its directories come first, as in the layers of real tools.
func (g *generator) add(e Entry) {
	if parent := path.Dir(e.Name); e.Name != g.top && !g.own[parent] {
		g.add(Dir(parent))
	}
	ids := []int{0, 0, 1000, 65534, 3_000_000, 4_000_000_000}
	e.Mode, e.Uid, e.Gid = g.Int64N(0o10000), ids[g.IntN(len(ids))], ids[g.IntN(len(ids))]
	e.ModTime = time.Unix(g.Int64N(1<<32), g.Int64N(2)*g.Int64N(1e9))
	if e.PAXRecords = map[string]string{}; g.IntN(4) == 0 && (e.Typeflag == tar.TypeReg || e.Typeflag == tar.TypeDir) {
		e.PAXRecords["SCHILY.xattr.user."+generatedNames[g.IntN(4)]] = strings.Repeat("v", 1+g.IntN(300))
	}
	if g.IntN(6) == 0 && e.Typeflag == tar.TypeReg {
		e.PAXRecords["SCHILY.xattr.security.capability"] = NetRaw
	}
	if e.Typeflag != tar.TypeDir || g.types[e.Name] != tar.TypeDir {
		maps.DeleteFunc(g.types, func(other string, _ byte) bool { return within(other, e.Name) })
		maps.DeleteFunc(g.own, func(other string, _ bool) bool { return within(other, e.Name) })
	}
	g.types[e.Name], g.own[e.Name], g.entries = e.Typeflag, true, append(g.entries, e)
}
