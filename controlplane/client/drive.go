package client

// Drive is an image's file system, mounted in every sandbox of a template.
type Drive struct {
	// Image is an OCI image's reference. Each build resolves it anew, with the team's stored login.
	Image string `json:"image"`
	// Path is where it is mounted: an absolute path that is not inside another drive's.
	Path string `json:"path"`
	// ReadOnly has the host refuse writes. Otherwise each sandbox writes to a copy of its own.
	ReadOnly bool `json:"read_only,omitempty"`
}
