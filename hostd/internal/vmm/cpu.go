package vmm

import (
	"bufio"
	"fmt"
	"os"
	"strings"
)

// CPUModel describes the host's processor for a host class. The marketing name is not enough,
// since virtual hosts of different generations share one.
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
