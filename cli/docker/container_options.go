package docker

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"

	"github.com/warren-vm/warren/cli/docker/engine"
)

// Each field of a request to create a container has a rule here. A field that is set and has no rule is refused, so that
// nothing is ignored, not even what a later version of Docker adds.

// rule judges a field that is set.
type rule func(n *creation) error

// honoured is for a field that the endpoint acts on, or that only describes the container.
func honoured(*creation) error { return nil }

// inherent is for a field that asks for what every VM has.
func inherent(*creation) error { return nil }

func refused(what, alternative string) rule {
	return func(*creation) error { return engine.Unsupported(what, alternative) }
}

// only refuses a field unless ok holds.
func only(ok func(*creation) bool, what, alternative string) rule {
	return func(n *creation) error {
		if ok(n) {
			return nil
		}
		return engine.Unsupported(what, alternative)
	}
}

func oneOf[T ~string](value T, allowed ...T) bool { return slices.Contains(allowed, value) }

// Alternatives that several refusals share.
const (
	useCopy      = "Copy files in and out with docker cp."
	useOneBox    = "Run the programs in one container, or run Docker inside a sandbox."
	useOwnVM     = "Leave it out: the container has a VM of its own."
	useSize      = "Set the container's size with --cpus and --memory."
	useOtherUser = "Leave it out, since the VM keeps the container apart from its host, or run as another user with --user."
)

var configRules = map[string]rule{
	"Image": honoured, "Cmd": honoured, "Entrypoint": honoured, "Env": honoured, "User": honoured, "WorkingDir": honoured,
	"Tty": honoured, "OpenStdin": honoured, "StdinOnce": honoured, "AttachStdin": honoured, "AttachStdout": honoured, "AttachStderr": honoured,
	"Hostname": honoured, "Domainname": honoured, "ExposedPorts": honoured, "Volumes": honoured, "NetworkDisabled": honoured,
	"Labels": honoured, "StopSignal": honoured, "StopTimeout": honoured, "Shell": honoured, "OnBuild": honoured, "ArgsEscaped": honoured,
	"HostConfig": honoured, "NetworkingConfig": checkNetworks, "Runtime": hostRules["Runtime"],
	"MacAddress": refused("a MAC address of your own (--mac-address)", useOwnVM),
	"Healthcheck": only(func(n *creation) bool { return !hasHealthcheck(n.Config.Healthcheck) },
		"health checks (--health-cmd)", "Run the check with docker exec."),
}

var hostRules = map[string]rule{
	"AutoRemove": honoured, "ConsoleSize": honoured, "ContainerIDFile": honoured, "Annotations": honoured,
	"PortBindings": honoured, "PublishAllPorts": honoured,
	// See setup.
	"Dns": honoured, "DnsOptions": honoured, "DnsSearch": honoured, "ExtraHosts": honoured, "Sysctls": honoured, "Tmpfs": honoured, "ShmSize": honoured,
	// See setSize.
	"Memory": honoured, "MemoryReservation": honoured, "MemorySwap": honoured, "StorageOpt": honoured,
	"NanoCpus": honoured, "CpuQuota": honoured, "CpuPeriod": honoured, "CpusetCpus": honoured, "CpuCount": honoured,

	"Privileged": inherent, "CapAdd": inherent, "DeviceCgroupRules": inherent, "Init": inherent, "MemorySwappiness": inherent,
	"CgroupnsMode": inherent, "UsernsMode": inherent, "UTSMode": inherent,

	"Binds": checkBinds, "Mounts": checkMounts, "NetworkMode": checkNetworkMode, "SecurityOpt": checkSecurity,
	"Devices": checkDevices, "Ulimits": checkUlimits, "LogConfig": checkLogConfig,

	"RestartPolicy": only(func(n *creation) bool { return n.Host.RestartPolicy.IsNone() },
		"restart policies (--restart)", "Restart the program in a loop in the container's command, or call docker restart."),
	"IpcMode": only(func(n *creation) bool { return oneOf(n.Host.IpcMode, "private", "shareable", "host") },
		"this IPC mode (--ipc)", useOneBox),
	"Umask":        only(func(n *creation) bool { return *n.Host.Umask == 0o022 }, "another umask", "Call umask in the container's command."),
	"Runtime":      only(func(n *creation) bool { return n.Host.Runtime == "runc" }, "other runtimes (--runtime)", useOwnVM),
	"Isolation":    only(func(n *creation) bool { return n.Host.Isolation.IsDefault() }, "Windows' isolation modes (--isolation)", useOwnVM),
	"VolumeDriver": only(func(n *creation) bool { return n.Host.VolumeDriver == "local" }, "volume drivers (--volume-driver)", useCopy),
	"CpusetMems":   only(func(n *creation) bool { return n.Host.CpusetMems == "0" }, "a choice of memory nodes (--cpuset-mems)", useSize),
	"PidsLimit": only(func(n *creation) bool { return *n.Host.PidsLimit < 0 },
		"a limit on processes (--pids-limit)", "Leave it out: the container's processes can use up only its own VM."),

	"VolumesFrom":    refused("another container's volumes (--volumes-from)", useCopy),
	"Links":          refused("links between containers (--link)", useOneBox),
	"PidMode":        refused("sharing processes with the host or another container (--pid)", useOneBox),
	"Cgroup":         refused("joining a cgroup", useOwnVM),
	"CgroupParent":   refused("a parent cgroup (--cgroup-parent)", useSize),
	"CapDrop":        refused("dropping capabilities (--cap-drop)", useOtherUser),
	"ReadonlyRootfs": refused("a read-only root (--read-only)", useOtherUser),
	"MaskedPaths":    refused("masked paths", useOtherUser),
	"ReadonlyPaths":  refused("read-only paths", useOtherUser),
	"GroupAdd":       refused("additional groups (--group-add)", "Add the user to the group in the image, or give --user USER:GROUP."),
	"DeviceRequests": refused("GPUs (--gpus)", "Run this container on a Docker host that has one."),
	"OomKillDisable": refused("turning off the OOM killer (--oom-kill-disable)", useSize),
	"OomScoreAdj":    refused("an OOM score (--oom-score-adj)", useOwnVM),

	"CpuShares":          refused("CPU shares (--cpu-shares)", useSize),
	"CpuPercent":         refused("Windows' CPU limits (--cpu-percent)", useSize),
	"CpuRealtimePeriod":  refused("real-time scheduling (--cpu-rt-period)", useSize),
	"CpuRealtimeRuntime": refused("real-time scheduling (--cpu-rt-runtime)", useSize),
	"KernelMemory":       refused("a limit on the kernel's memory (--kernel-memory)", useSize),
	"KernelMemoryTCP":    refused("a limit on the kernel's memory", useSize),

	"BlkioWeight": noDiskLimits, "BlkioWeightDevice": noDiskLimits, "BlkioDeviceReadBps": noDiskLimits, "BlkioDeviceWriteBps": noDiskLimits,
	"BlkioDeviceReadIOps": noDiskLimits, "BlkioDeviceWriteIOps": noDiskLimits, "IOMaximumIOps": noDiskLimits, "IOMaximumBandwidth": noDiskLimits,
}

var noDiskLimits = refused("limits on disk I/O (--blkio-weight, --device-read-bps and the like)", useOwnVM)

// checkOptions applies the rules to a request, of which n holds the decoded form.
func (n *creation) checkOptions(body json.RawMessage) error {
	var parts struct {
		HostConfig json.RawMessage
		Runtime    string // where docker-py's low-level client puts it
	}
	if err := json.Unmarshal(body, &parts); err != nil {
		return engine.Invalid("invalid JSON: %.300v", err)
	}
	n.Host.Runtime = cmp.Or(n.Host.Runtime, parts.Runtime)
	if n.Host.Umask != nil { // even zero asks for something
		if err := hostRules["Umask"](n); err != nil {
			return err
		}
	}
	return cmp.Or(n.applyRules("Config", body, configRules), n.applyRules("HostConfig", parts.HostConfig, hostRules))
}

func (n *creation) applyRules(object string, text json.RawMessage, rules map[string]rule) error {
	fields, err := givenFields(text)
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		judge := rules[name]
		for other := range rules {
			if judge == nil && strings.EqualFold(name, other) { // as the decoder reads names
				judge = rules[other]
			}
		}
		if judge == nil {
			judge = refused("this option, which it does not know", "Leave it out.")
		}
		if err := judge(n); err != nil {
			return engine.Invalid("%s.%.100s: %v", object, name, err)
		}
	}
	return nil
}

func hasHealthcheck(h *container.HealthConfig) bool {
	return h != nil && len(h.Test) > 0 && h.Test[0] != "NONE"
}

func refuseMount(source string) error {
	if strings.ContainsAny(source, `/\`) {
		return engine.Unsupported(fmt.Sprintf("a bind mount of the local path %.300s, since the container runs on another machine", source), useCopy)
	}
	return engine.Unsupported(fmt.Sprintf("Docker's named volumes, such as %.100q", source),
		"Copy files with docker cp, or mount a Warren volume in a sandbox with `warren start --mount`.")
}

func checkBinds(n *creation) error {
	source, _, _ := strings.Cut(n.Host.Binds[0], ":")
	return refuseMount(source)
}

func checkMounts(n *creation) error {
	for _, m := range n.Host.Mounts {
		switch {
		case m.Type == mount.TypeTmpfs:
		case m.Type == mount.TypeBind, m.Type == mount.TypeVolume && m.Source != "":
			return refuseMount(m.Source)
		case m.Type != mount.TypeVolume:
			return engine.Unsupported(fmt.Sprintf("mounts of the type %.100q", m.Type), useCopy)
		case m.ReadOnly || m.VolumeOptions != nil:
			return engine.Unsupported("options of a volume", "Leave them out: a volume without a name is a directory on the container's disk.")
		}
	}
	return nil
}

// ownVolumes returns the paths of the volumes without a name.
func (s *spec) ownVolumes() []string {
	dirs := slices.Sorted(maps.Keys(s.Config.Volumes))
	for _, m := range s.Host.Mounts {
		if m.Type == mount.TypeVolume {
			dirs = append(dirs, m.Target)
		}
	}
	return dirs
}

func checkNetworkName(name string) error {
	switch name {
	case "default", "bridge", "none":
		return nil
	case "host":
		return engine.Unsupported("the host's network (--network host)", "Publish the container's ports with -p.")
	}
	return engine.Unsupported(fmt.Sprintf("networks between containers, such as %.100q (--network)", name), useOneBox)
}

func checkNetworkMode(n *creation) error { return checkNetworkName(string(n.Host.NetworkMode)) }

func checkNetworks(n *creation) error {
	for name, settings := range n.networks.EndpointsConfig {
		given, err := givenFields(settings)
		if err = cmp.Or(err, checkNetworkName(name)); err != nil {
			return err
		}
		if name == "none" && n.network() != "none" {
			return engine.Unsupported("the network none beside another", "Give it as HostConfig.NetworkMode (--network none).")
		}
		if len(given) > 0 {
			return engine.Unsupported("a network's "+strings.Join(slices.Sorted(maps.Keys(given)), ", "), useOneBox)
		}
	}
	return nil
}

func checkSecurity(n *creation) error {
	for _, option := range n.Host.SecurityOpt {
		if !oneOf(strings.Replace(option, ":", "=", 1),
			"seccomp=unconfined", "apparmor=unconfined", "systempaths=unconfined", "label=disable", "no-new-privileges=false", "writable-cgroups=true") {
			return engine.Unsupported(fmt.Sprintf("the security option %.60q (--security-opt)", option), useOtherUser)
		}
	}
	return nil
}

func checkDevices(n *creation) error {
	for _, d := range n.Host.Devices {
		own := oneOf(d.PathOnHost, "/dev/fuse", "/dev/net/tun", "/dev/loop-control", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
		if !own || cmp.Or(d.PathInContainer, d.PathOnHost) != d.PathOnHost {
			return engine.Unsupported(fmt.Sprintf("the local device %.100s (--device)", d.PathOnHost),
				"Use the VM's own devices, such as /dev/fuse and /dev/net/tun.")
		}
	}
	return nil
}

// The limits on open files that every guest has.
const softOpenFiles, hardOpenFiles = 1 << 16, 1 << 20

// checkUlimits accepts the limits that a guest meets already.
func checkUlimits(n *creation) error {
	for _, u := range n.Host.Ulimits {
		switch {
		case u == nil, u.Name == "nproc" && u.Soft < 0, u.Name == "nofile" && u.Soft == softOpenFiles && u.Hard == hardOpenFiles:
		case u.Name == "nofile" && 0 <= u.Soft && u.Soft <= softOpenFiles && u.Hard <= hardOpenFiles:
			n.warn("The container may open %d files, with a hard limit of %d, which is more than --ulimit asks for.", softOpenFiles, hardOpenFiles)
		default:
			return engine.Unsupported(fmt.Sprintf("the limit %.100s (--ulimit)", u), "Call ulimit in the container's command.")
		}
	}
	return nil
}

func checkLogConfig(n *creation) error {
	config := n.Host.LogConfig
	if !oneOf(config.Type, "", "json-file", "local", "none") {
		return engine.Unsupported(fmt.Sprintf("the log driver %.100q (--log-driver)", config.Type), "Read the output with docker logs.")
	}
	for name := range config.Config {
		if !oneOf(name, "max-size", "max-file", "compress") {
			return engine.Unsupported(fmt.Sprintf("the log option %.100q (--log-opt)", name), "Leave it out.")
		}
	}
	if len(config.Config) > 0 {
		n.warn("Warren keeps the last 8 MiB of a container's output, whatever --log-opt says.")
	}
	return nil
}
