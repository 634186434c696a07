package state

import (
	"iter"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MaxVolumes bounds a team's persistent volumes. Changing it changes what a stored log means.
const MaxVolumes = 10000

// VolumePhase is where a volume is in its life. Users see only ready ones. The record of any other
// stays until its files are known to be gone.
type VolumePhase string

// The phases.
const (
	VolumeCreating VolumePhase = "creating"
	VolumeReady    VolumePhase = "ready"
	VolumeDeleted  VolumePhase = "deleted"
)

// Volume is a persistent volume: a tree of files that sandboxes mount.
type Volume struct {
	ID    string      `json:"id"`
	Team  string      `json:"team"`
	Name  string      `json:"name"`
	Phase VolumePhase `json:"phase"`
	Token string      `json:"token"`
	// SizeMiB bounds the sum of its files' sizes.
	SizeMiB int `json:"size_mib"`
	// Site is the directory that holds the files of a volume that an earlier release made. It is empty
	// once they are in the store. Host is the one host that serves them.
	Site      string    `json:"site"`
	Host      string    `json:"host"`
	CreatedAt time.Time `json:"created_at"`

	// OlderBackups were made before the volume, and Backups are those that have it, once it is deleted.
	OlderBackups []string  `json:"older_backups,omitempty"`
	Backups      []string  `json:"backups,omitempty"`
	DeletedAt    time.Time `json:"deleted_at,omitzero"`
	// Released says that the host has stopped serving a volume that is deleted.
	Released bool `json:"released,omitempty"`
}

// Mount puts a volume at a path in a sandbox. Name is the volume's when the sandbox was created.
type Mount struct {
	Volume string `json:"volume"`
	Name   string `json:"name"`
	Path   string `json:"path"`
}

var volumes = table[Volume]{name: "volume", id: func(v *Volume) string { return v.ID }, indexes: map[string]func(*Volume) []string{
	byName:    func(v *Volume) []string { return keyIf(v.Phase == VolumeReady, v.Team, v.Name) },
	byHost:    func(v *Volume) []string { return keyIf(v.Phase == VolumeReady, v.Host, v.Site) },
	byPending: func(v *Volume) []string { return keyIf(v.Phase != VolumeReady, v.ID) },
}}

// Find returns one of the team's volumes.
func (v VolumeView) Find(team, ref string) (Volume, error) {
	return volumes.byRef(v.txn, "volume", team, ref, func(vol Volume) bool { return vol.Team == team && vol.Phase == VolumeReady })
}

// Get returns a volume of any team, in any phase.
func (v VolumeView) Get(id string) (Volume, bool) { return volumes.first(v.txn, byID, id) }

// OfTeam yields the team's volumes, by name.
func (v VolumeView) OfTeam(team string) iter.Seq[Volume] {
	return volumes.under(v.txn, byName, key(team, ""))
}

// On yields the ready volumes that the host serves.
func (v VolumeView) On(host string) iter.Seq[Volume] {
	return volumes.under(v.txn, byHost, key(host, ""))
}

// CheckNoneOn returns an error that names a volume that still needs the host, if there is one.
func (v VolumeView) CheckNoneOn(host string) error {
	for vol := range v.On(host) {
		remedy := "they move when it is drained or down, and another host is in service"
		if vol.Site != "" {
			remedy = "it has the only copy until it has run this release long enough to upload it"
		}
		return rpc.Errorf(rpc.Conflict, "host %s serves persistent volumes, such as %q of team %s; %s", host, vol.Name, vol.Team, remedy)
	}
	return nil
}

// Homes yields one ready volume for each pair of a host and a site.
func (v VolumeView) Homes() iter.Seq[Volume] {
	return func(yield func(Volume) bool) {
		for after, more := "", true; more; {
			more = false
			for vol := range volumes.from(v.txn, byHost, after, true) {
				after, more = key(vol.Host, vol.Site)+"\x01", yield(vol)
				break
			}
		}
	}
}

// Unready yields those that are being created or deleted.
func (v VolumeView) Unready() iter.Seq[Volume] { return volumes.under(v.txn, byPending, "") }

// BackupIDs names all backups.
func (v View) BackupIDs() (ids []string) {
	for b := range v.Backups() {
		ids = append(ids, b.ID)
	}
	return ids
}

// BackedUp reports whether a backup that is still kept has the deleted volume.
func (v VolumeView) BackedUp(vol Volume) bool {
	return slices.ContainsFunc(vol.Backups, func(id string) bool { return backups.has(v.txn, byID, id) })
}

// Check says why the volume could not be ready with its name.
func (v VolumeView) Check(vol Volume) error {
	if other, ok := volumes.first(v.txn, byName, key(vol.Team, vol.Name)); ok && other.ID != vol.ID {
		return rpc.Errorf(rpc.Conflict, "a volume named %q exists already", vol.Name)
	}
	n := 0
	for other := range v.OfTeam(vol.Team) {
		if other.ID != vol.ID {
			n++
		}
	}
	if n >= MaxVolumes {
		return rpc.Errorf(rpc.Conflict, "the team has its limit of %d volumes", MaxVolumes)
	}
	return nil
}

// PutVolume adds or replaces a volume's record. The leader holds the volume's lock.
type PutVolume struct {
	Volume Volume `json:"volume"`
}

func (c PutVolume) apply(tx *tx) error {
	if c.Volume.Phase != VolumeDeleted {
		if err := tx.view().Volumes().Check(c.Volume); err != nil {
			return err
		}
		if tx.view().Members().Removed(c.Volume.Host) {
			return rpc.Errorf(rpc.Unavailable, "host %s was removed during the call", c.Volume.Host)
		}
	}
	if old, ok := tx.view().Volumes().Get(c.Volume.ID); ok {
		tx.use(old.Team, -1, old.usage())
	}
	tx.use(c.Volume.Team, 1, c.Volume.usage())
	if old, _ := tx.view().Volumes().Get(c.Volume.ID); old.Phase == VolumeReady && !c.Volume.DeletedAt.IsZero() {
		c.Volume.Backups = slices.DeleteFunc(tx.view().BackupIDs(), func(id string) bool { return slices.Contains(old.OlderBackups, id) })
	}
	volumes.put(tx.txn, c.Volume)
	return nil
}

// ForgetVolume removes the record of a volume whose files are gone.
type ForgetVolume struct {
	ID string `json:"id"`
}

func (c ForgetVolume) apply(tx *tx) error {
	if vol, ok := tx.view().Volumes().Get(c.ID); ok && vol.Phase != VolumeReady {
		tx.use(vol.Team, -1, vol.usage())
		volumes.delete(tx.txn, vol)
	}
	return nil
}
