package api

import (
	"maps"
	"strconv"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// E2B's Python client fails on a reply that lacks any field without omitempty here.

type e2bIdentity struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	Alias       string `json:"alias,omitempty"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int    `json:"memoryMB"`
}

type e2bSandbox struct {
	e2bIdentity
	EnvdAccessToken    string `json:"envdAccessToken"`
	TrafficAccessToken string `json:"trafficAccessToken,omitempty"`
	Domain             string `json:"domain,omitempty"`
}

type e2bListed struct {
	e2bIdentity
	StartedAt    time.Time         `json:"startedAt"`
	EndAt        time.Time         `json:"endAt"`
	DiskSizeMB   int               `json:"diskSizeMB"`
	State        state.Phase       `json:"state"`
	Metadata     map[string]string `json:"metadata,omitempty"`
	VolumeMounts []e2bMount        `json:"volumeMounts,omitempty"`
	// These are null without a retention. ExpiresAt is also null unless the sandbox is paused.
	PausedRetentionSeconds *int       `json:"pausedRetentionSeconds"`
	ExpiresAt              *time.Time `json:"expiresAt"`
}

type e2bDetail struct {
	e2bListed
	EnvdAccessToken string `json:"envdAccessToken"`
	Domain          string `json:"domain,omitempty"`
	e2bSettings
	PauseMode string `json:"pauseMode,omitempty"`
}

type e2bSnapshot struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
}

func e2bIdentityOf(sb state.Sandbox) e2bIdentity {
	return e2bIdentity{
		SandboxID: sb.ID, TemplateID: sb.TemplateID, ClientID: "warren", EnvdVersion: envd.Version, Alias: sb.TemplateName,
		CPUCount: sb.Machine.CPUs, MemoryMB: sb.Machine.MemoryMiB,
	}
}

func (a e2bAPI) e2bSandbox(sb state.Sandbox) e2bSandbox {
	return e2bSandbox{e2bIdentityOf(sb), sb.AccessToken, sb.TrafficToken, a.Domain}
}

func e2bListedOf(sb state.Sandbox) e2bListed {
	// Clients keep milliseconds, and send a start time back in the startedAfter filter.
	w := e2bListed{
		e2bIdentity: e2bIdentityOf(sb), StartedAt: sb.CreatedAt.Truncate(time.Millisecond), EndAt: sb.Deadline,
		DiskSizeMB: sb.Machine.DiskMiB, State: sb.Phase, Metadata: sb.Metadata, VolumeMounts: mapped(sb.Mounts, e2bMountOf),
	}
	if !sb.Awake() {
		w.EndAt = sb.PausedAt
	}
	if sb.PausedRetention > 0 {
		w.PausedRetentionSeconds = new(int(sb.PausedRetention / time.Second))
	}
	if until := sb.RetainedUntil(); !until.IsZero() {
		w.ExpiresAt = &until
	}
	// Metadata is the one field in which E2B's SDKs show something that E2B does not have.
	if sb.Restored.Count > 0 {
		w.Metadata = map[string]string{}
		maps.Copy(w.Metadata, sb.Metadata)
		w.Metadata["warren.restores"], w.Metadata["warren.restored_to"] = strconv.Itoa(sb.Restored.Count), sb.Restored.StateOf.Format(time.RFC3339Nano)
	}
	w.EndAt = w.EndAt.Truncate(time.Millisecond)
	return w
}

func (a e2bAPI) e2bDetail(view state.View, sb state.Sandbox) e2bDetail {
	w := e2bDetail{e2bListed: e2bListedOf(sb), EnvdAccessToken: sb.AccessToken, Domain: a.Domain, e2bSettings: e2bSettingsOf(sb.Settings)}
	if sb.Phase == state.Paused {
		w.PauseMode = "full"
		if c, _ := view.Capture(sb.Capture); c.DiskOnly {
			w.PauseMode = "filesystem"
		}
	}
	return w
}

func e2bSnapshotOf(s state.Snapshot) e2bSnapshot {
	w := e2bSnapshot{SnapshotID: s.ID, Names: []string{}}
	if s.Name != "" {
		w.Names = append(w.Names, s.Name)
	}
	return w
}
