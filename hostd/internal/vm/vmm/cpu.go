package vmm

import (
	"bufio"
	"fmt"
	"os"
	"strings"

	"github.com/warren-vm/warren/internal/machine/kvm"
)

// KVMProcessor describes the processor that KVM offers guests, for the class of a host whose VMM uses KVM.
func KVMProcessor() (string, error) {
	features, err := kvm.ReadFeatures()
	if err != nil {
		return "", err
	}
	model, err := CPUModel()
	return features.Class(model), err
}

// CPUModel describes the host's own processor. The marketing name is not enough, since virtual hosts
// of different generations share one. It is in the class of emulated guests and of older captures
// from Firecracker, so its form must not change.
func CPUModel() (string, error) {
	f, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return "", err
	}
	defer f.Close()
	info := map[string]string{}
	for lines := bufio.NewScanner(f); lines.Scan() && lines.Text() != ""; {
		key, value, _ := strings.Cut(lines.Text(), ":")
		info[strings.TrimSpace(key)] = strings.TrimSpace(value)
	}
	return fmt.Sprintf("%s, family %s model %s", info["model name"], info["cpu family"], info["model"]), nil
}
