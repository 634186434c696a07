package plan

import (
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// setCmd applies a CMD. If an earlier release built the parent, its ENTRYPOINT is unknown, and so the command stays unknown.
func (s *Stage) setCmd(c *instructions.CmdCommand) {
	s.ownCmd = s.argv(c.ShellDependantCmdLine)
	if inherited := s.Defaults.Command; inherited != nil {
		s.Defaults.Command = &hostrpc.ImageCommand{Entrypoint: inherited.Entrypoint, Cmd: s.ownCmd}
	}
}

// setEntrypoint applies an ENTRYPOINT, which drops any CMD but the stage's own.
func (s *Stage) setEntrypoint(c *instructions.EntrypointCommand) {
	s.Defaults.Command = &hostrpc.ImageCommand{Entrypoint: s.argv(c.ShellDependantCmdLine), Cmd: s.ownCmd}
}

func (s *Stage) argv(c instructions.ShellDependantCmdLine) []string {
	if !c.PrependShell {
		return c.CmdLine
	}
	shell := s.Shell
	if len(shell) == 0 {
		shell = []string{"/bin/sh", "-c"}
	}
	return append(slices.Clone(shell), strings.Join(c.CmdLine, " "))
}
