package hostrpc

import "slices"

// The kinds of a StepMount.
const (
	BindMount   = "bind"
	CacheMount  = "cache"
	TmpfsMount  = "tmpfs"
	SecretMount = "secret"
)

// StepMount is a mount that lasts for one Run.
type StepMount struct {
	Kind string `json:"kind"`
	// Target starts at the working directory. A secret that is only a variable has none.
	Target   string `json:"target,omitempty"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// Files has the source of what a bind mount shows, or of what a new cache starts with.
	Files *Copy `json:"files,omitempty"`
	// ID names a cache or a secret. A host is given a cache's ID as a hash.
	ID string `json:"id,omitempty"`
	// Latest is a step's capture that holds newer contents of the cache than the build's own disk does.
	Latest string `json:"latest,omitempty"`
	// SizeBytes, unless it is 0, bounds a tmpfs.
	SizeBytes int64 `json:"size_bytes,omitempty"`
	// UID, GID and Mode are those of a secret's file, or of a new cache without Files.
	UID  int    `json:"uid,omitempty"`
	GID  int    `json:"gid,omitempty"`
	Mode uint32 `json:"mode,omitempty"`
	// Variable, if set, holds the secret while the program runs.
	Variable string `json:"variable,omitempty"`
	// Secret is the value. It must reach no disk, log or capture.
	Secret []byte `json:"secret,omitempty"`
}

// Mounts returns those of the action's Run, if it has one.
func (a Action) Mounts() []StepMount {
	if a.Run == nil {
		return nil
	}
	return a.Run.Mounts
}

// Copies returns all that the action reads files with: its own copy, or those of its mounts.
func (a Action) Copies() (copies []*Copy) {
	if a.Copy != nil {
		copies = append(copies, a.Copy)
	}
	for _, m := range a.Mounts() {
		if m.Files != nil {
			copies = append(copies, m.Files)
		}
	}
	return copies
}

// Disks returns the captures whose disks the action reads, besides the build's own.
func (a Action) Disks() (captures []string) {
	for _, c := range a.Copies() {
		captures = append(captures, c.Disk)
	}
	for _, m := range a.Mounts() {
		captures = append(captures, m.Latest)
	}
	return slices.DeleteFunc(captures, func(id string) bool { return id == "" })
}

// Clone returns an action whose Copies and Mounts can be changed without changing a's.
func (a Action) Clone() Action {
	if a.Copy != nil {
		a.Copy = new(*a.Copy)
	}
	if a.Run != nil {
		a.Run = new(*a.Run)
		a.Run.Mounts = slices.Clone(a.Run.Mounts)
	}
	for i, m := range a.Mounts() {
		if m.Files != nil {
			a.Run.Mounts[i].Files = new(*m.Files)
		}
	}
	return a
}
