package assets

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/assetdir"
)

// A change to this recipe, its scripts included, needs a new number in assetdir.DebianIn.
const (
	suite         = "bookworm"
	kernelPackage = "linux-image-6.12-cloud-amd64"
	keyring       = "/usr/share/keyrings/debian-archive-keyring.gpg"
	// kmod indexes the kernel's modules during setup, and loads them in the lab.
	packages = "ca-certificates,curl,git,iproute2,kmod,ncurses-base,ncurses-bin,netbase,procps," +
		"python-is-python3,python3,sudo"
	// ext4Features is spelled out so that the host's mke2fs.conf has no say.
	ext4Features = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg," +
		"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
)

var (
	//go:embed fetch-kernel.sh
	fetchKernelScript string
	//go:embed customize.sh
	customizeScript string
)

// MissingPackages names the Debian or Ubuntu packages that Setup needs and this host lacks.
func MissingPackages() []string {
	var missing []string
	for _, need := range [][2]string{{"mmdebstrap", "mmdebstrap"}, {"apt-get", "apt"}, {"dpkg-deb", "dpkg"}, {"mke2fs", "e2fsprogs"}} {
		if _, err := exec.LookPath(need[0]); err != nil {
			missing = append(missing, need[1])
		}
	}
	if _, err := os.Stat(keyring); err != nil {
		missing = append(missing, "debian-archive-keyring")
	}
	return missing
}

// makeDebian fills out from one run of mmdebstrap, whose apt checks every package against Debian's
// signed indexes and is independent of the host's own sources.
func makeDebian(ctx context.Context, out assetdir.Debian, scratch, mirror string, report progress) error {
	sources, err := aptSources(mirror)
	if err != nil {
		return err
	}
	if runtime.GOARCH != "amd64" {
		return fmt.Errorf("this host is %s, and guests need x86-64", runtime.GOARCH)
	}
	if os.Geteuid() != 0 {
		return errors.New("only root can install packages into an image: " + runSetup)
	}
	if missing := MissingPackages(); len(missing) > 0 {
		return fmt.Errorf("install these packages first: %s", strings.Join(missing, " "))
	}

	report.printf("Installing Debian %s and fetching its cloud kernel (a minute or two)", suite)
	root, kernel := filepath.Join(scratch, "root"), filepath.Join(scratch, "kernel")
	args := []string{"--mode=root", "--variant=minbase", "--architectures=amd64", "--include=" + packages,
		"--dpkgopt=force-unsafe-io"}
	for _, dir := range []string{"doc", "info", "lintian", "locale", "man"} {
		args = append(args, "--dpkgopt=path-exclude=/usr/share/"+dir+"/*")
	}
	args = append(args, "--dpkgopt=path-include=/usr/share/doc/*/copyright",
		`--customize-hook=sh -euc "$FETCH_KERNEL" fetch-kernel "$1"`,
		`--customize-hook=chroot "$1" sh -euc "$CUSTOMIZE"`,
		suite, root)
	env := []string{"FETCH_KERNEL=" + fetchKernelScript, "KERNEL_PACKAGE=" + kernelPackage, "KERNEL_DIR=" + kernel,
		"CUSTOMIZE=" + customizeScript, "NAMESERVER=" + agentapi.GatewayIP}
	if err := runContained(ctx, env, "mmdebstrap", append(args, sources...)...); err != nil {
		return err
	}

	report.printf("Writing the kernel and the base image")
	if err := installKernel(kernel, out); err != nil {
		return err
	}
	return makeExt4(ctx, root, out.BaseImage())
}

// aptSources returns the lines of a sources.list for Options.Mirror, or none for the default.
func aptSources(mirror string) ([]string, error) {
	if mirror == "" {
		return nil, nil
	}
	archive, security, ok := strings.Cut(mirror, ",")
	if !ok {
		security = strings.TrimRight(archive, "/") + "-security"
	}
	var lines []string
	for _, source := range [][2]string{{archive, suite}, {security, suite + "-security"}} {
		u, err := url.Parse(source[0])
		if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" || strings.ContainsAny(source[0], " #") {
			return nil, errors.New("the Debian mirror must be an http or https URL, or two with a comma between them")
		}
		if u.User != nil {
			return nil, errors.New("the Debian mirror's URL must hold no credentials, since every sandbox can read it")
		}
		lines = append(lines, fmt.Sprintf("deb [signed-by=%s] %s %s main", keyring, source[0], source[1]))
	}
	return lines, nil
}

// installKernel takes the kernel and its modules from the unpacked package.
func installKernel(unpacked string, out assetdir.Debian) error {
	if err := os.Rename(filepath.Join(unpacked, "lib", "modules"), out.Modules()); err != nil {
		return err
	}
	tree, err := out.ModuleTree()
	if err != nil {
		return err
	}
	name := "vmlinuz-" + filepath.Base(tree)
	image, err := os.ReadFile(filepath.Join(unpacked, "boot", name))
	if err != nil {
		return err
	}
	kernel, err := extractVmlinux(image)
	if err != nil {
		return fmt.Errorf("unpack %s: %w", name, err)
	}
	if err := os.WriteFile(out.Kernel(), kernel, 0o644); err != nil {
		return err
	}
	return os.Chmod(out.Kernel(), 0o644)
}

// makeExt4 writes the tree at root into a new sparse image. The inode tables are marked as zeroed,
// or each guest would zero them in the background, into its own layer. The journal is a hole.
func makeExt4(ctx context.Context, root, image string) error {
	return runContained(ctx, nil, "mke2fs", "-q", "-F", "-t", "ext4", "-O", ext4Features,
		"-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-L", "warren-base",
		"-E", "lazy_itable_init=0,lazy_journal_init=1", "-d", root, image, fmt.Sprintf("%dM", hostrpc.BaseDiskMiB))
}

// runContained runs a program with the usual umask in mount and PID namespaces of its own, so that
// however it or this process ends, no mount or child is left. An error holds its last output.
func runContained(ctx context.Context, env []string, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, "sh", append([]string{"-c", `umask 022 && exec "$@"`, "sh", program}, args...)...)
	cmd.Env = append(os.Environ(), env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID, Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread() // Pdeathsig follows the thread
	defer runtime.UnlockOSThread()
	output, err := cmd.CombinedOutput()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		lines := strings.Split(strings.TrimSpace(string(output)), "\n")
		return fmt.Errorf("%s: %w\n%s", program, err, strings.Join(lines[max(0, len(lines)-20):], "\n"))
	}
	return nil
}
