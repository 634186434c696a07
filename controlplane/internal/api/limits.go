package api

import (
	"cmp"
	"regexp"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/leader/sandboxes"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Limits on what a request may ask for. docs/using/api.md lists them.
const (
	maxTimeoutSeconds = 365 * 24 * 60 * 60
	// maxEnvBytes is below Linux's limit on one variable of a program.
	maxEnvBytes       = 120 << 10
	maxMetadataBytes  = 16 << 10
	maxCommandBytes   = 120 << 10
	maxRunSteps       = 256
	maxCPUs           = 32
	minMemoryMiB      = 128
	maxMemoryMiB      = 1 << 20
	maxDiskMiB        = 1 << 20
	maxWarm           = 10000
	minPolicyDuration = time.Second
	maxPolicyDuration = 100 * 365 * 24 * time.Hour
)

var (
	namePattern           = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,62}$`)
	idempotencyKeyPattern = regexp.MustCompile(`^[!-~]{1,255}$`)
	maskHostPattern       = regexp.MustCompile(`^([A-Za-z0-9._:\[\]-]|\$\{PORT\}){1,255}$`)
)

func checkName(name string) error {
	if !namePattern.MatchString(name) {
		return invalidf(`the name %.100q must be 1 to 63 lower-case letters, digits, "-" and "_", and begin with a letter or a digit`, name)
	}
	return nil
}

func checkRange(field string, value, least, most int) error {
	if value < least || value > most {
		return invalidf("%s is %d, and must be from %d to %d", field, value, least, most)
	}
	return nil
}

func seconds(field string, n int) (time.Duration, error) {
	return time.Duration(n) * time.Second, checkRange(field, n, 0, maxTimeoutSeconds)
}

// secondsOrDefault reads a timeout of Warren's API, where 0 selects the default.
func secondsOrDefault(n int) (time.Duration, error) {
	d, err := seconds("timeout_seconds", n)
	return cmp.Or(d, sandboxes.DefaultTimeout), err
}

func checkSize(field string, m map[string]string, limit int) error {
	size := 0
	for k, v := range m {
		size += len(k) + len(v) + 2
	}
	if size > limit {
		return invalidf("%s takes %d bytes, and the limit is %d", field, size, limit)
	}
	return nil
}

func checkEnv(field string, env map[string]string) error {
	for k, v := range env {
		if k == "" || strings.ContainsAny(k, "=\x00") {
			return invalidf(`%s: the name %.100q is empty, or holds "=" or a NUL`, field, k)
		}
		if strings.Contains(v, "\x00") {
			return invalidf("%s: the value of %.100q holds a NUL", field, k)
		}
	}
	return checkSize(field, env, maxEnvBytes)
}

func checkCommand(field, command string) error {
	if len(command) > maxCommandBytes || strings.Contains(command, "\x00") {
		return invalidf("%s holds a NUL or is longer than %d bytes", field, maxCommandBytes)
	}
	return nil
}

func checkInit(choice string) error {
	switch choice {
	case "", hostrpc.InitSystemd, hostrpc.InitAuto, hostrpc.InitNone:
		return nil
	}
	return invalidf("init is %.40q, and must be systemd, auto or none", choice)
}

func checkTemplate(s client.TemplateSpec) error {
	err := cmp.Or(
		checkName(s.Name),
		checkRange("cpu_count", cmp.Or(s.CPUCount, 1), 1, maxCPUs),
		checkRange("memory_mb", cmp.Or(s.MemoryMB, minMemoryMiB), minMemoryMiB, maxMemoryMiB),
		checkRange("disk_mb", s.DiskMB, 0, maxDiskMiB),
		checkRange("the number of run steps", len(s.Run), 0, maxRunSteps),
		checkEnv("env", s.Env),
		checkCommand("start_command", s.StartCommand),
		checkCommand("ready_command", s.ReadyCommand),
		checkInit(s.Init),
		checkDockerfile(s),
	)
	for _, step := range s.Run {
		err = cmp.Or(err, checkCommand("a run step", step))
	}
	return err
}

func checkPool(s client.PoolSpec) error {
	switch {
	case s.TemplateID == "":
		return invalidf("template_id is missing")
	case s.MaxSandboxes < 0:
		return invalidf("max_sandboxes is negative")
	case s.MaxSandboxes > 0 && s.Warm > s.MaxSandboxes:
		return invalidf("warm is %d, which is more than max_sandboxes", s.Warm)
	}
	return cmp.Or(checkName(s.Name), checkRange("warm", s.Warm, 0, maxWarm), hostrpc.Labels(s.HostSelector).Check("host_selector"),
		checkEgress(state.Egress{Allow: s.AllowOut, Deny: s.DenyOut}, warrenFields))
}

func checkDuration(field, text string) error {
	d, err := time.ParseDuration(cmp.Or(text, "0"))
	if err != nil || len(text) > 64 || d != 0 && (d < minPolicyDuration || d > maxPolicyDuration) {
		return invalidf(`%s is %.100q, and must be a duration such as "5m", from 1s to 100 years`, field, text)
	}
	return nil
}

func checkPolicy(s client.SnapshotPolicySpec) error {
	switch {
	case s.KeepLast < 0:
		return invalidf("keep_last is negative")
	case s.OnHostLoss != "" && s.OnHostLoss != "end" && s.OnHostLoss != state.OnHostLossRestore:
		return invalidf(`on_host_loss is %.100q, and must be "end" or "restore"`, s.OnHostLoss)
	}
	return cmp.Or(checkName(s.Name), checkDuration("interval", s.Interval), checkDuration("max_age", s.MaxAge),
		checkDuration("pause_after_idle", s.PauseAfterIdle))
}
