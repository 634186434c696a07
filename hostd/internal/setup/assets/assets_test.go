package assets

import (
	"bytes"
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/internal/machine/initramfs"
	"github.com/warren-vm/warren/testkit/ensure"
)

func wantEntries(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	ensure.NoError(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, want) {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	ensure.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	ensure.NoError(t, os.WriteFile(path, []byte(content), 0o755))
	return path
}

// smallAssets returns a directory as Setup leaves it, with tiny files.
func smallAssets(t *testing.T) string {
	dir := t.TempDir()
	debian := assetdir.DebianIn(dir)
	tree := filepath.Join(debian.Modules(), "6.12.0")
	writeFile(t, debian.Kernel(), "kernel")
	writeFile(t, debian.BaseImage(), "image")
	writeFile(t, filepath.Join(tree, "modules.builtin"), "")
	var index string
	for _, name := range bootModules {
		writeFile(t, filepath.Join(tree, name+".ko"), name)
		index += name + ".ko:\n"
	}
	writeFile(t, filepath.Join(tree, "modules.dep"), index)
	return dir
}

// smallAgent writes an ELF file that has one segment, of the given type, and ends with build.
func smallAgent(t *testing.T, segment elf.ProgType, build string) string {
	header := elf.Header64{Machine: uint16(elf.EM_X86_64), Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	var file bytes.Buffer
	ensure.NoError(t, binary.Write(&file, binary.LittleEndian, header))
	ensure.NoError(t, binary.Write(&file, binary.LittleEndian, elf.Prog64{Type: uint32(segment)}))
	return writeFile(t, filepath.Join(t.TempDir(), "warren-guest"), file.String()+build)
}

func TestLoadNamesSetupWhenAPartIsMissing(t *testing.T) {
	agent := smallAgent(t, elf.PT_LOAD, "a")
	for _, part := range []string{"", "vmlinux", "base.ext4", "modules", "modules/6.12.0/modules.dep"} {
		dir := smallAssets(t)
		ensure.NoError(t, os.RemoveAll(filepath.Join(string(assetdir.DebianIn(dir)), part)))
		_, err := Load(dir, agent)
		ensure.Error(t, err, nil, "warren setup")
	}
}

func TestAnAgentThatCannotBeInitIsRefused(t *testing.T) {
	dir := smallAssets(t)
	for agent, want := range map[string]string{
		filepath.Join(dir, "absent"):                              "no such file",
		writeFile(t, filepath.Join(dir, "script"), "#!/bin/sh\n"): "not a Linux program",
		smallAgent(t, elf.PT_INTERP, "a"):                         "CGO_ENABLED=0",
	} {
		_, err := Load(dir, agent)
		ensure.Error(t, err, nil, want)
	}
}

func TestEachBuildOfTheAgentHasItsOwnInitramfs(t *testing.T) {
	if initramfs.ModulesDir != agentapi.ModulesDir {
		t.Fatalf("modules are in %s, but the agent looks in %s", initramfs.ModulesDir, agentapi.ModulesDir)
	}
	dir := smallAssets(t)
	var group sync.WaitGroup
	for i := range 8 {
		build := fmt.Sprintf("build %d", i%2)
		agent := smallAgent(t, elf.PT_LOAD, build)
		group.Go(func() {
			set, err := Load(dir, agent)
			if data, _ := os.ReadFile(set.Initramfs); err != nil || !bytes.Contains(data, []byte(build)) {
				t.Errorf("%s is not in %+v (error %v)", build, set, err)
			}
		})
	}
	group.Wait()
	if entries, _ := os.ReadDir(assetdir.Initramfs(dir)); len(entries) != 2 {
		t.Errorf("got archives %v, want 2", entries)
	}
}

func TestOldInitramfsGoesUnlessItsProcessLives(t *testing.T) {
	dir := smallAssets(t)
	inUse, err := Load(dir, smallAgent(t, elf.PT_LOAD, "running"))
	ensure.NoError(t, err)
	for i := range 3 * keptArchives {
		set, err := Load(dir, smallAgent(t, elf.PT_LOAD, fmt.Sprint(i)))
		ensure.NoError(t, err)
		f, _ := pinned.LoadAndDelete(set.Initramfs)
		ensure.NoError(t, f.(*os.File).Close()) // as if its process had exited
	}
	_, err = os.Stat(inUse.Initramfs)
	ensure.NoError(t, err)
	if entries, _ := os.ReadDir(assetdir.Initramfs(dir)); len(entries) > keptArchives+1 {
		t.Errorf("%d archives are left, want at most %d", len(entries), keptArchives+1)
	}
}

func TestSetupWithNothingMissingNeedsNoTools(t *testing.T) {
	dir := smallAssets(t)
	t.Setenv("PATH", "")
	ensure.NoError(t, Setup(t.Context(), Options{Dir: dir, AgentPath: smallAgent(t, elf.PT_LOAD, "a")}))
	wantEntries(t, dir, "debian-v1", "initramfs")
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) { f(p); return len(p), nil }

func TestSetupWaitsForAnotherUntilCancelled(t *testing.T) {
	dir := smallAssets(t)
	lock, err := lockDir(t.Context(), dir, func() {})
	ensure.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if err := Setup(ctx, Options{Dir: dir, Progress: writerFunc(func([]byte) { cancel() })}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v while another setup held the lock", err)
	}
	ensure.NoError(t, Setup(t.Context(), Options{Dir: dir, Progress: writerFunc(func([]byte) { _ = lock.Close() })}))
}

func TestBadMirrorIsRefusedAndLeavesNothing(t *testing.T) {
	for mirror, want := range map[string]string{
		"mirror.test":                    "http or https",
		"http://mirror.test/a sid main":  "http or https",
		"http://mirror.test/\ndeb x":     "http or https",
		"http://mirror.test/a,":          "http or https",
		"http://me:secret@mirror.test/a": "credentials",
	} {
		dir := t.TempDir()
		writeFile(t, filepath.Join(dir, ".warren-unfinished", "out", "left by a killed setup"), "")
		ensure.Error(t, Setup(t.Context(), Options{Dir: dir, Mirror: mirror}), nil, want)
		wantEntries(t, dir)
	}
}

func TestMirrorHasASecurityArchive(t *testing.T) {
	for mirror, want := range map[string]string{
		"http://a.test/debian/":                 " http://a.test/debian-security bookworm-security main",
		"http://a.test/debian,https://b.test/s": " https://b.test/s bookworm-security main",
	} {
		lines, err := aptSources(mirror)
		if err != nil || len(lines) != 2 || !strings.HasSuffix(lines[1], want) {
			t.Errorf("%s: got %q, %v", mirror, lines, err)
		}
	}
}

func TestVmlinuxComesOnlyFromAWholeBzImage(t *testing.T) {
	kernel := []byte(elf.ELFMAG + "kernel")
	encoder, err := zstd.NewWriter(nil)
	ensure.NoError(t, err)
	payload := binary.LittleEndian.AppendUint32(encoder.EncodeAll(kernel, nil), uint32(len(kernel)))
	image := make([]byte, 3*512+7)
	image[setupSectorsAt], image[payloadOffsetAt], image[payloadLengthAt] = 2, 7, byte(len(payload))
	copy(image[headerMagicAt:], "HdrS")
	image = append(image, payload...)

	if got, err := extractVmlinux(image); err != nil || !bytes.Equal(got, kernel) {
		t.Errorf("got %q, %v", got, err)
	}
	for size := range len(image) {
		if _, err := extractVmlinux(image[:size]); err == nil {
			t.Errorf("the first %d of %d bytes were accepted", size, len(image))
		}
	}
	image[len(image)-10] ^= 1
	_, err = extractVmlinux(image)
	ensure.Error(t, err, nil, "zstd")
}
