package images

import (
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	"github.com/moby/moby/api/types/network"
)

// defaultPath is the PATH of an image that sets none.
const defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// settings follows what a Dockerfile's instructions do to an image's configuration. What they do to
// its files is the cluster's work.
type settings struct {
	config dockerspec.DockerOCIImageConfig
	author string
	lex    *shell.Lex
	// variables are the ENVs and ARGs so far, as NAME=VALUE. Of two with one name, the later counts.
	variables []string
	// ownCmd says that the CMD is not inherited, so that an ENTRYPOINT leaves it.
	ownCmd bool
}

// newSettings starts from a copy of a configuration.
func newSettings(base dockerspec.DockerOCIImageConfig, escape rune) *settings {
	s := &settings{config: base, lex: shell.NewLex(escape), variables: append([]string{defaultPath}, base.Env...)}
	c := &s.config
	c.Env, c.Labels, c.ExposedPorts, c.Volumes = slices.Clone(c.Env), copyOf(c.Labels), copyOf(c.ExposedPorts), copyOf(c.Volumes)
	c.OnBuild = slices.Clone(c.OnBuild)
	return s
}

// copyOf never returns nil.
func copyOf[V any](m map[string]V) map[string]V {
	c := map[string]V{}
	maps.Copy(c, m)
	return c
}

func (s *settings) expand(word string) (string, error) {
	word, _, err := s.lex.ProcessWord(word, shell.EnvsFromSlice(s.variables))
	return word, err
}

func withoutVariable(env []string, name string) []string {
	return slices.DeleteFunc(env, func(pair string) bool { return strings.HasPrefix(pair, name+"=") })
}

// parseInstructions reads instructions that stand outside a Dockerfile.
func parseInstructions(lines []string) (commands []instructions.Command, _ error) {
	if len(lines) == 0 {
		return nil, nil
	}
	parsed, err := parser.Parse(strings.NewReader(strings.Join(lines, "\n")))
	if err != nil {
		return nil, err
	}
	for _, node := range parsed.AST.Children {
		command, err := instructions.ParseCommand(node)
		if err != nil {
			return nil, err
		}
		commands = append(commands, command)
	}
	return commands, nil
}

// apply reports whether the instruction is one that only sets configuration.
func (s *settings) apply(command instructions.Command) (known bool, err error) {
	switch command.(type) {
	case *instructions.EnvCommand, *instructions.LabelCommand, *instructions.WorkdirCommand, *instructions.UserCommand,
		*instructions.VolumeCommand, *instructions.StopSignalCommand:
		if c, ok := command.(instructions.SupportsSingleWordExpansion); ok {
			if err := c.Expand(s.expand); err != nil {
				return true, err
			}
		}
	}
	config := &s.config
	switch c := command.(type) {
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			config.Env, s.variables = withoutVariable(config.Env, pair.Key), withoutVariable(s.variables, pair.Key)
			if !c.Unset {
				config.Env, s.variables = append(config.Env, pair.String()), append(s.variables, pair.String())
			}
		}
	case *instructions.LabelCommand:
		for _, pair := range c.Labels {
			if config.Labels[pair.Key] = pair.Value; c.Unset {
				delete(config.Labels, pair.Key)
			}
		}
	case *instructions.VolumeCommand:
		for _, volume := range c.Volumes {
			if config.Volumes[volume] = struct{}{}; c.Unset {
				delete(config.Volumes, volume)
			}
		}
	case *instructions.WorkdirCommand:
		if path.IsAbs(c.Path) {
			config.WorkingDir = ""
		}
		config.WorkingDir = path.Join("/", config.WorkingDir, c.Path)
	case *instructions.CmdCommand:
		config.Cmd, s.ownCmd = s.argv(c.ShellDependantCmdLine), true
	case *instructions.EntrypointCommand:
		if config.Entrypoint = s.argv(c.ShellDependantCmdLine); !s.ownCmd {
			config.Cmd = nil
		}
	case *instructions.ExposeCommand:
		return true, s.expose(c.Ports)
	case *instructions.UserCommand:
		config.User = c.User
	case *instructions.ShellCommand:
		config.Shell = c.Shell
	case *instructions.StopSignalCommand:
		config.StopSignal = c.Signal
	case *instructions.HealthCheckCommand:
		config.Healthcheck = c.Health
	case *instructions.OnbuildCommand:
		config.OnBuild = append(config.OnBuild, c.Expression)
	case *instructions.MaintainerCommand:
		s.author = c.Maintainer
	default:
		return false, nil
	}
	return true, nil
}

func (s *settings) argv(c instructions.ShellDependantCmdLine) []string {
	switch {
	case !c.PrependShell:
		return c.CmdLine
	case len(s.config.Shell) > 0:
		return append(slices.Clone(s.config.Shell), strings.Join(c.CmdLine, " "))
	}
	return []string{"/bin/sh", "-c", strings.Join(c.CmdLine, " ")}
}

func (s *settings) expose(words []string) error {
	all, err := s.expand(strings.Join(words, " "))
	if err != nil {
		return err
	}
	for word := range strings.FieldsSeq(all) {
		ports, err := network.ParsePortRange(word[strings.LastIndexByte(word, ':')+1:]) // Docker drops a host's part
		if err != nil {
			return fmt.Errorf("EXPOSE: %w", err)
		}
		for port := range ports.All() {
			s.config.ExposedPorts[port.String()] = struct{}{}
		}
	}
	return nil
}

func (s *settings) encoded() json.RawMessage {
	data, _ := json.Marshal(s.config) // it holds only strings and numbers
	return data
}
