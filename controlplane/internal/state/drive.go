package state

// Drive is an image that a template mounts.
type Drive struct {
	Image    string `json:"image"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
}
