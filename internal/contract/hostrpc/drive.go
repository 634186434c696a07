package hostrpc

// MaxDrives is the number of drives that a VM can have besides its root.
const MaxDrives = 4

// Drive is an extra drive for a build to attach. It then belongs to every capture that descends from
// the build. It replaces one that the build's source has at the same path.
type Drive struct {
	// Capture's root drive is what the drive starts as.
	Capture string `json:"capture"`
	// Path is where the guest mounts it.
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
}
