package plan

import (
	"fmt"

	"github.com/containerd/platforms"
)

// checkPlatform refuses a --platform that hosts of the architecture cannot run. It knows other spellings, such as
// linux/x86_64. Empty means the hosts' own.
func checkPlatform(text, arch string) error {
	if text == "" {
		return nil
	}
	p, err := platforms.Parse(text)
	if err != nil {
		return fmt.Errorf("%.100q is not a platform, such as linux/%s", text, arch)
	}
	if p.OS != "linux" || p.Architecture != arch {
		return fmt.Errorf("the platform %.100q is not the hosts', which is linux/%s", text, arch)
	}
	return nil
}
