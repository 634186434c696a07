package ublk

import (
	"path"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

func TestTheUdevRuleTurnsOffProbingForEveryDevice(t *testing.T) {
	pattern := regexp.MustCompile(`KERNEL=="(.*?)"`).FindStringSubmatch(udevRule)[1]
	for id, want := range map[int]bool{firstID - 1: false, firstID: true, firstID + countIDs - 1: true, 0: false} {
		if got, err := path.Match(pattern, "ublkb"+strconv.Itoa(id)); err != nil || got != want {
			t.Errorf("device %d matches: %t, %v", id, got, err)
		}
	}
	// systemd's rules heed the first, and bcache's the second.
	for _, flag := range []string{"UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG", "DM_UDEV_DISABLE_OTHER_RULES_FLAG"} {
		if !strings.Contains(udevRule, " ENV{"+flag+`}="1",`) {
			t.Errorf("the rule does not set %s", flag)
		}
	}
}
