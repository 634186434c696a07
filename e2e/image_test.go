package e2e

import (
	"archive/tar"
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
	"github.com/warren-vm/warren/testkit/tree"
)

// guestsOwn are the paths that a guest mounts over or writes at boot.
var guestsOwn = []string{"dev", "proc", "sys", "run", "tmp", "usr/lib/modules", "etc/hosts", "etc/hostname", "etc/resolv.conf", "etc/profile.d/00-warren-path.sh", "etc/security/limits.d/00-warren.conf"}

// listerLayer holds /listtree, which needs no other file.
func listerLayer(t *testing.T) []byte {
	t.Helper()
	needPrograms(t, "umoci")
	program := filepath.Join(t.TempDir(), "listtree")
	if harness.Lab() {
		program = harness.Bin(t, "listtree")
	} else {
		needPrograms(t, "go")
		cmd := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", program, "./testdata/listtree")
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		harness.Exec(t, cmd).OK(t)
	}
	data, err := os.ReadFile(program)
	must(t, err)
	return it.Tar(it.File("listtree", 0o755, string(data)))
}

func busyboxLayer(t *testing.T) []byte {
	t.Helper()
	needPrograms(t, "busybox")
	path, _ := exec.LookPath("busybox")
	if exec.Command("ldd", path).Run() == nil {
		lacksTool(t, "busybox is not static: install busybox-static")
	}
	data, err := os.ReadFile(path)
	must(t, err)
	entries := []it.Entry{it.Dir("bin"), it.Dir("work"), it.File("bin/busybox", 0o755, string(data))}
	for _, applet := range []string{"sh", "id", "cat", "sleep"} {
		entries = append(entries, it.Link("bin/"+applet, "bin/busybox"))
	}
	return it.Tar(entries...)
}

// compressed gives the layers each kind of compression in turn.
func compressed(archives ...[]byte) (layers []it.Layer) {
	for i, archive := range archives {
		layers = append(layers, []func([]byte) it.Layer{it.Gzip, it.Zstd, it.Plain}[i%3](archive))
	}
	return layers
}

func wantUmocisTree(t *testing.T, sb *harness.Sandbox, archives ...[]byte) {
	t.Helper()
	var img it.Image
	for _, archive := range archives {
		img.Layers = append(img.Layers, it.Plain(archive))
	}
	root, err := it.Umoci(t.TempDir(), img)
	must(t, err)
	want, err := tree.List(root, guestsOwn...)
	must(t, err)
	got := strings.Split(sb.Run(t, envd.Command{Cmd: "/listtree", Args: guestsOwn, User: "root"}).OK(t), "\n")
	written := func(line string) bool {
		return slices.ContainsFunc([]string{"etc", "etc/profile.d", "etc/security/limits.d", "usr/lib"}, func(dir string) bool {
			return strings.HasPrefix(line, `"`+dir+`" `)
		})
	}
	if diff := tree.Diff(slices.DeleteFunc(got, written), slices.DeleteFunc(want, written)); diff != "" {
		t.Errorf("the guest's tree is not umoci's:\n%s", diff)
	}
	t.Logf("compared %d files", len(want))
}

// createAtOnce creates a sandbox of each source. A busy cluster is asked again.
func createAtOnce(t *testing.T, d *harness.Dev, sources []string, env map[string]string) []*harness.Sandbox {
	t.Helper()
	created, errs := make([]client.Sandbox, len(sources)), make([]error, len(sources))
	var wg sync.WaitGroup
	for i, source := range sources {
		wg.Go(func() {
			for try := 0; try == 0 || try < 10 && errors.Is(errs[i], client.ErrBusy); try++ {
				created[i], errs[i] = d.Client.CreateSandbox(t.Context(), client.CreateSandboxRequest{Template: source, Env: env, TimeoutSeconds: 3600})
			}
		})
	}
	wg.Wait()
	var all []*harness.Sandbox
	for i, sb := range created {
		if errs[i] == nil {
			all = append(all, d.Attach(t, sb))
		}
	}
	must(t, errors.Join(errs...))
	return all
}

func TestAnImageStartsByNameWithItsTreeAndSettings(t *testing.T) {
	d, registry := harness.Shared(t), startDockerRegistry(t, false)
	archives := append([][]byte{busyboxLayer(t), listerLayer(t)}, it.Generate(1, "generated", 4, testsize.Pick(60, 400))...)
	img := it.Image{Layers: compressed(archives...), Env: []string{"PATH=/bin", "A=image", "B=image"}, User: "1234:5678", Workdir: "/work"}
	ref := registry.push(t, d, "team/busybox:1", it.Index(it.Image{Arch: "s390x"}.Manifest(), img.Manifest()))

	all := createAtOnce(t, d, slices.Repeat([]string{ref}, testsize.Pick(3, 32)), map[string]string{"B": "sandbox"})
	for i, layer := range img.Layers {
		wantEqual(t, fmt.Sprintf("downloads of layer %d", i+1), registry.downloadsOf(layer), 1)
	}
	sb := all[0]
	for _, other := range all[1:] {
		other.Delete(t)
	}
	wantUmocisTree(t, sb, archives...)

	wantSettings := func(when string, sb *harness.Sandbox) {
		// This is what the SDKs send, though the image has no bash.
		got := sb.Run(t, envd.Shell(`echo $A $B $(id -u):$(id -g) $PWD`)).OK(t)
		wantEqual(t, "after "+when, got, "image sandbox 1234:5678 /work")
	}
	wantSettings("create", sb)
	// What runs from an image does not depend on its record.
	resumeAfterEviction(t, d, sb, ref)
	wantSettings("resume", sb)
	children, err := d.Client.Fork(harness.Context(t), sb.ID, client.ForkRequest{Count: 1})
	must(t, err)
	wantSettings("fork", d.Attach(t, *children[0].Sandbox))
}

func TestPullMakesATemplateOfAPrivateImageWithoutAShell(t *testing.T) {
	d, registry := harness.Shared(t), startDockerRegistry(t, true)
	archives := [][]byte{listerLayer(t), it.Tar(it.File("../../outside", 0o644, "inside"))}
	ref := registry.push(t, d, "bare:1", it.Image{Layers: []it.Layer{it.Gzip(archives[0]), it.Gzip(archives[1])}, Docker: true}.Manifest())

	if got := d.Warren(t, "pull", ref); got.Code != 1 || !strings.Contains(got.Stderr, "login refused") {
		t.Errorf("a pull without a login gives %+v", got)
	}
	if _, err := d.Client.Template(harness.Context(t), "bare"); !errors.Is(err, client.ErrNotFound) {
		t.Errorf("the pull that failed left its template: %v", err)
	}

	config := t.TempDir()
	auth := base64.StdEncoding.EncodeToString([]byte(registryAccount.Username + ":" + registryAccount.Password))
	must(t, os.WriteFile(filepath.Join(config, "config.json"), fmt.Appendf(nil, `{"auths":{%q:{"auth":%q}}}`, registry.host, auth), 0o600))
	pull := d.Command(t, harness.Bin(t, "warren"), "pull", ref, "--name", "shell-less", "--cpu-count", "1", "--memory-mb", "256")
	pull.Env = append(pull.Env, "DOCKER_CONFIG="+config)
	pulled := harness.Exec(t, pull)
	wantEqual(t, "the pull's output", pulled.OK(t), "shell-less")
	t.Cleanup(func() { must(t, d.Client.DeleteTemplate(harness.Context(t), "shell-less")) })
	if !strings.Contains(pulled.Stderr, "layer 2 of 2: converted") {
		t.Errorf("the pull's progress is:\n%s", pulled.Stderr)
	}

	sb := d.Create(t, client.CreateSandboxRequest{Template: "shell-less"})
	wantUmocisTree(t, sb, archives...)
	must(t, sb.Agent.WriteFile(harness.Context(t), "", "/written", strings.NewReader("by the agent")))
	for name, want := range map[string]string{"/outside": "inside", "/written": "by the agent"} {
		wantEqual(t, name, fileIn(t, sb, name), want)
	}
}

func bytesInStore(t *testing.T, d *harness.Dev) (total int64) {
	t.Helper()
	must(t, filepath.WalkDir(filepath.Join(d.DataDir, "store"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && filepath.Base(filepath.Dir(path)) != "ledger" {
			if info, err := entry.Info(); err == nil {
				total += info.Size()
			}
		}
		return nil // a collection may be at work
	}))
	return total
}

func randomLayer(name string, size int) it.Layer {
	data := make([]byte, size)
	rand.Read(data)
	return it.Plain(it.Tar(it.File(name, 0o644, string(data))))
}

func TestBadImagesSayWhatIsWrongAndLeaveNothing(t *testing.T) {
	d, public, private := harness.Shared(t), startDockerRegistry(t, false), startDockerRegistry(t, true)
	const goodBytes = 8 << 20
	good, damaged, mislabelled := randomLayer("good", goodBytes), randomLayer("damaged", 100), randomLayer("mislabelled", 100)
	mislabelled.DiffID = good.DiffID
	var huge bytes.Buffer
	must(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "huge", Size: 1 << 40}))
	deep := strings.Repeat("/d", 2000)
	var crowd []it.Entry
	for i := range 1100 {
		crowd = append(crowd, it.File(fmt.Sprint(i, deep), 0, ""))
	}
	on := func(name string, top it.Layer) string {
		return public.push(t, d, name+":1", it.Image{Layers: []it.Layer{good, top}}.Manifest())
	}
	cases := map[string]string{
		public.host + "/absent:1": "not found",
		public.push(t, d, "arm:1", it.Index(it.Image{Arch: "s390x"}.Manifest())):      "wrong platform",
		private.push(t, d, "secret:1", it.Image{Layers: []it.Layer{good}}.Manifest()): "login refused",
		on("damaged", damaged):                               "wrong digest",
		on("mislabelled", mislabelled):                       "wrong digest",
		on("huge", it.Gzip(huge.Bytes())):                    "--max-layer-size",
		on("crowded", it.Gzip(it.Tar(crowd...))):             "--max-layer-files",
		on("broken", it.Plain(it.Tar(it.Link("a", "gone")))): "malformed layer",
	}
	public.damage(t, damaged)
	_, err := d.Client.Collect(harness.Context(t))
	must(t, err)
	before := bytesInStore(t, d)
	for ref, want := range cases {
		_, err := d.Client.CreateSandbox(harness.Context(t), client.CreateSandboxRequest{Template: ref})
		kind := client.ErrInvalid
		if want == "not found" {
			kind = client.ErrNotFound
		}
		if !errors.Is(err, kind) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", ref, err, want)
		}
	}
	harness.Eventually(t, func() error {
		_, err := d.Client.Collect(harness.Context(t))
		slots, _ := filepath.Glob(filepath.Join(d.DataDir, "host", "mnt", "image-*"))
		if grown := bytesInStore(t, d) - before; grown > 0 || len(slots) > 0 {
			return fmt.Errorf("%d more bytes are stored, and the slots are %v", grown, slots)
		}
		return err
	})
}

func TestAConversionSurvivesTheDeathOfHostd(t *testing.T) {
	testsize.OnlyFull(t, "it costs a restart and a boot")
	d, registry := harness.Shared(t), startDockerRegistry(t, false)
	ref := registry.push(t, d, "crash:1", it.Image{Layers: compressed(it.Tar(it.File("a", 0o644, "whole")))}.Manifest())
	crashed := d.Arm(t, "image-unpacked")
	sb := createAtOnce(t, d, []string{ref}, nil)[0]
	crashed()
	wantEqual(t, "the file", fileIn(t, sb, "/a"), "whole")
	if slots, _ := filepath.Glob(filepath.Join(d.DataDir, "host", "mnt", "image-*")); len(slots) > 0 {
		t.Errorf("the slots %v are left", slots)
	}
}

func TestImagesOfDebianStoreTheirBaseOnce(t *testing.T) {
	testsize.OnlyFull(t, "it boots several images")
	d, registry := harness.Shared(t), startDockerRegistry(t, false)
	debian, err := it.TarOfDisk(assetdir.DebianIn(cmp.Or(os.Getenv("WARREN_ASSETS_DIR"), assetdir.Default)).BaseImage())
	must(t, err)
	const ballastBytes = 128 << 20 // more than a booted image's memory takes
	base := []it.Layer{it.Zstd(debian), it.Plain(listerLayer(t)), randomLayer("ballast", ballastBytes)}
	const images = 4 // package image converts 20, without booting each
	var refs []string
	own := func(i int) []byte { return it.Tar(it.File("task", 0o644, fmt.Sprint(i))) }
	for i := range images {
		refs = append(refs, registry.push(t, d, fmt.Sprint("task:", i), it.Image{Layers: append(base[:3:3], it.Gzip(own(i)))}.Manifest()))
	}
	before := bytesInStore(t, d)
	first := createAtOnce(t, d, refs[:1], nil)[0]
	one := bytesInStore(t, d)
	for i, sb := range createAtOnce(t, d, refs[1:], nil) {
		wantEqual(t, "the task", fileIn(t, sb, "/task"), fmt.Sprint(i+1))
		sb.Delete(t)
	}
	each := (bytesInStore(t, d) - one) / (images - 1)
	t.Logf("the first image takes %d MiB in the store, and each further one %d MiB, its booted memory included", (one-before)>>20, each>>20)
	if one-before < ballastBytes || each > ballastBytes/2 {
		t.Error("the base is not stored exactly once")
	}
	for _, layer := range base {
		wantEqual(t, "downloads of a base layer", registry.downloadsOf(layer), 1)
	}
	wantEqual(t, "Python's output", first.Run(t, envd.Shell(`python3 -c 'print(6*7)'`)).OK(t), "42")
	wantUmocisTree(t, first, debian, base[1].Blob, base[2].Blob, own(0))
}

// fileIn reads a file through the agent, which needs no program in the guest.
func fileIn(t *testing.T, sb *harness.Sandbox, name string) string {
	t.Helper()
	file, err := sb.Agent.ReadFile(harness.Context(t), "", name)
	must(t, err)
	defer file.Close()
	data, err := io.ReadAll(file)
	must(t, err)
	return string(data)
}

// resumeAfterEviction pauses a sandbox, has its image evicted and collected, and resumes it.
func resumeAfterEviction(t *testing.T, d *harness.Dev, sb *harness.Sandbox, ref string) {
	t.Helper()
	_, err := d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{})
	must(t, err)
	must(t, d.Client.EvictImage(harness.Context(t), ref))
	_, err = d.Client.Collect(harness.Context(t))
	must(t, err)
	_, err = d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
	must(t, err)
}
