package hostrpc

import "slices"

// ImageCommand is the ENTRYPOINT and the CMD of an image or a Dockerfile.
type ImageCommand struct {
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
}

// Argv returns the program and its arguments. It is empty if c is nil, or names no program.
func (c *ImageCommand) Argv() []string {
	if c == nil {
		return nil
	}
	if slices.Equal(c.Entrypoint, []string{""}) { // Docker's way to undo a parent's ENTRYPOINT
		return c.Cmd
	}
	return slices.Concat(c.Entrypoint, c.Cmd)
}

// Command returns what the image runs.
func (c ImageConfig) Command() *ImageCommand {
	return &ImageCommand{Entrypoint: c.Entrypoint, Cmd: c.Cmd}
}
