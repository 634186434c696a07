package boot

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agent/process"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// hostname is the same in every guest, so that a restore writes nothing to the disk.
const hostname = "sandbox"

// writeEtc writes the files that depend on where the image runs.
func writeEtc(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	hosts, _ := os.ReadFile(filepath.Join(dir, "hosts")) // a missing file has no entries to keep
	errs := []error{
		replaceFile(filepath.Join(dir, "hosts"), completeHosts(string(hosts))),
		replaceFile(filepath.Join(dir, "hostname"), hostname+"\n"),
		replaceFile(filepath.Join(dir, "resolv.conf"), "nameserver "+agentapi.GatewayIP+"\n"),
	}
	if info, err := os.Stat(filepath.Join(dir, "profile.d")); err == nil && info.IsDir() {
		errs = append(errs, replaceFile(filepath.Join(dir, "profile.d", "00-warren-path.sh"), process.ProfileScript))
	}
	return errors.Join(append(errs, writeLoginLimits(filepath.Join(dir, "security")))...)
}

// writeLoginLimits keeps the limits of commands in force under sudo, su and sshd, where PAM would lower them. PAM reads
// this file after limits.conf, so it leaves out what the image has chosen there.
func writeLoginLimits(dir string) error {
	own, err := os.ReadFile(filepath.Join(dir, "limits.conf"))
	if err != nil {
		return nil // the image has no PAM
	}
	chosen := map[[3]string]bool{}
	for line := range strings.Lines(string(own)) {
		if f := strings.Fields(line); len(f) >= 4 {
			chosen[[3]string(f)] = true
		}
	}
	text := "# Written by Warren at boot. To override it, add a file to this directory.\n"
	for _, who := range []string{"*", "root"} { // on Debian, * leaves out root
		for _, l := range [][3]string{
			{"soft", "nofile", strconv.Itoa(OpenFiles)}, {"hard", "nofile", strconv.Itoa(MaxOpenFiles)}, {"soft", "nproc", "unlimited"}, {"hard", "nproc", "unlimited"},
		} {
			if !chosen[[3]string{who, l[0], l[1]}] && !chosen[[3]string{who, "-", l[1]}] {
				text += who + " " + strings.Join(l[:], " ") + "\n"
			}
		}
	}
	if err := os.MkdirAll(filepath.Join(dir, "limits.d"), 0o755); err != nil {
		return err
	}
	return replaceFile(filepath.Join(dir, "limits.d", "00-warren.conf"), text)
}

// completeHosts adds the names that programs such as sudo would otherwise ask DNS for.
func completeHosts(hosts string) string {
	if hosts != "" && !strings.HasSuffix(hosts, "\n") {
		hosts += "\n"
	}
	for _, want := range [][2]string{{"127.0.0.1", "localhost"}, {"::1", "localhost"}, {"127.0.1.1", hostname}} {
		found := false
		for line := range strings.Lines(hosts) {
			line, _, _ = strings.Cut(line, "#")
			fields := strings.Fields(line)
			found = found || len(fields) > 1 && fields[0] == want[0] && slices.Contains(fields[1:], want[1])
		}
		if !found {
			hosts += want[0] + "\t" + want[1] + "\n"
		}
	}
	return hosts
}

// replaceFile replaces a link rather than following it, and writes nothing if the content is right.
func replaceFile(path, content string) error {
	if old, err := os.ReadFile(path); err == nil && string(old) == content {
		return nil
	}
	next := path + ".warren"
	if err := os.WriteFile(next, []byte(content), 0o644); err != nil {
		_ = os.Remove(next)
		return err
	}
	return os.Rename(next, path)
}
