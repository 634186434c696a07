package hostcheck

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/warren-vm/warren/hostd/internal/setup/assets"
)

// version is a major and a minor number.
type version [2]int

var versionPattern = regexp.MustCompile(`(\d+)\.(\d+)(\.\d+)?`)

// findVersion returns the first version in text, also as it was written, or "" if there is none.
func findVersion(text string) (version, string) {
	match := versionPattern.FindStringSubmatch(text)
	if match == nil {
		return version{}, ""
	}
	major, _ := strconv.Atoi(match[1])
	minor, _ := strconv.Atoi(match[2])
	return version{major, minor}, match[0]
}

func (v version) before(other version) bool { return slices.Compare(v[:], other[:]) < 0 }

func programVersion(path string) (version, string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	output, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return version{}, "", fmt.Errorf("%s --version: %w", path, err)
	}
	v, text := findVersion(string(output))
	if text == "" {
		return version{}, "", fmt.Errorf("%s --version printed no version", path)
	}
	return v, text, nil
}

func checkFirecracker(assetsDir string) Result {
	fail := func(detail string) Result { return Result{"firecracker", Fail, detail, "sudo warren setup"} }
	firecracker, jailer, err := assets.FindFirecracker(assetsDir)
	if err != nil {
		return fail(err.Error())
	}
	v, text, err := programVersion(firecracker)
	if err != nil {
		return fail(err.Error())
	}
	if least := assets.MinFirecracker; v.before(least) {
		return fail(fmt.Sprintf("%s is version %s, want %d.%d or later", firecracker, text, least[0], least[1]))
	}
	_, jailerText, err := programVersion(jailer)
	if err != nil {
		return fail(err.Error())
	}
	if jailerText != text {
		return fail(fmt.Sprintf("%s is version %s, but %s is %s", firecracker, text, jailer, jailerText))
	}
	return Result{"firecracker", OK, fmt.Sprintf("%s %s, with its jailer", firecracker, text), ""}
}

func checkQEMU() Result {
	const install = "sudo apt-get install qemu-system-x86"
	path, err := exec.LookPath("qemu-system-x86_64")
	if err != nil {
		return Result{"qemu", Fail, "qemu-system-x86_64 is not on PATH", install}
	}
	v, text, err := programVersion(path)
	if err != nil {
		return Result{"qemu", Fail, err.Error(), install}
	}
	if v.before(version{7, 2}) {
		return Result{"qemu", Warn, fmt.Sprintf("%s is version %s; Warren is tested with 7.2", path, text), "install QEMU 7.2 or later"}
	}
	return Result{"qemu", OK, path + " " + text, ""}
}
