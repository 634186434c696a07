package plan

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file gives a Dockerfile's RUN its meaning.

// proxyArgs are arguments that need no ARG.
var proxyArgs = []string{"HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"}

// proxiesOf returns the proxy variables among the arguments. Each is set in both cases, however it was given.
func proxiesOf(args map[string]string) map[string]string {
	proxies := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(args)) {
		if upper := strings.ToUpper(name); slices.Contains(proxyArgs, upper) && args[name] != "" {
			proxies[upper], proxies[strings.ToLower(name)] = args[name], args[name]
		}
	}
	return proxies
}

// run fills in the step of a RUN.
func (t *translator) run(s *Stage, index int, step *Step, c *instructions.RunCommand) error {
	step.Run, step.Proxies = s.command(c.ShellDependantCmdLine), t.proxies
	step.Run.Exact, step.Run.NoNetwork = true, instructions.GetNetwork(c) == instructions.NetworkNone
	for _, m := range instructions.GetMounts(c) {
		var err error
		switch m.Type {
		case instructions.MountTypeSecret:
			err = t.mountSecret(step, m)
		case instructions.MountTypeSSH: // one that is optional is left out, as when Docker has no --ssh
			if m.Required {
				err = errors.New("a build has no SSH agent for a mount of type ssh; pass the key as a secret")
			}
		default:
			err = t.mount(index, step, m)
			s.hasCaches = s.hasCaches || m.Type == instructions.MountTypeCache
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// command follows BuildKit: a lone heredoc is the script, and any other is left to the shell.
func (s *Stage) command(c instructions.ShellDependantCmdLine) *hostrpc.Run {
	if !c.PrependShell {
		return &hostrpc.Run{Argv: c.CmdLine}
	}
	shell := []string{"/bin/sh", "-c"}
	if len(s.Shell) > 0 {
		shell = slices.Clone(s.Shell)
	}
	script := strings.Join(c.CmdLine, " ")
	if lone, _ := parser.ParseHeredoc(strings.TrimSpace(script)); lone != nil && len(c.Files) == 1 { // the parser has accepted it
		if script = c.Files[0].Data; c.Files[0].Chomp {
			script = parser.ChompHeredocContent(script)
		}
		if strings.HasPrefix(script, "#!") {
			return &hostrpc.Run{Argv: shell, Script: script}
		}
	} else {
		for _, f := range c.Files {
			script += "\n" + f.Data + f.Name
		}
	}
	return &hostrpc.Run{Argv: append(shell, script)}
}

// withOwner returns a mount with the owner and the mode that m gives, or else with root and the usual mode.
func withOwner(mount hostrpc.StepMount, m *instructions.Mount, usual uint64) hostrpc.StepMount {
	mount.UID, mount.GID = int(*cmp.Or(m.UID, new(uint64))), int(*cmp.Or(m.GID, new(uint64)))
	mount.Mode = uint32(*cmp.Or(m.Mode, &usual)) & 0o777
	return mount
}

// mount adds a bind, cache or tmpfs mount.
func (t *translator) mount(index int, step *Step, m *instructions.Mount) error {
	if m.Target == "" || path.Clean(m.Target) == "/" {
		return fmt.Errorf("a mount of type %s needs a target other than /", m.Type)
	}
	mount := hostrpc.StepMount{Kind: string(m.Type), Target: m.Target, ReadOnly: m.ReadOnly, SizeBytes: m.SizeLimit}
	source, hasFiles := path.Join("/", m.Source), m.Type == instructions.MountTypeBind
	if m.Type == instructions.MountTypeCache {
		mount = withOwner(mount, m, 0o755)
		mount.ID = cmp.Or(m.CacheID, path.Clean(m.Target))
		// In BuildKit an owner or a mode replaces the root of from with an empty directory.
		hasFiles = m.From != "" && (source != "/" || m.UID == nil && m.GID == nil && m.Mode == nil)
		if source != "/" {
			mount.ID += " " + source
		}
	}
	if hasFiles {
		from, err := t.source(m.From, index, []string{source})
		if err != nil {
			return err
		}
		mount.Files = &hostrpc.Copy{Selection: hostrpc.Selection{Sources: []string{source}, Exact: true}}
		step.Sources = append(step.Sources, from)
	}
	step.Run.Mounts = append(step.Run.Mounts, mount)
	return nil
}

// mountSecret adds a secret by its ID alone. A step that ran without the secret thus has another key in the cache.
func (t *translator) mountSecret(step *Step, m *instructions.Mount) error {
	id := cmp.Or(m.Source, m.CacheID, path.Base(m.Target))
	mount := withOwner(hostrpc.StepMount{Kind: hostrpc.SecretMount, ID: id, Target: m.Target, ReadOnly: true}, m, 0o400)
	if m.Env != nil {
		mount.Variable = cmp.Or(*m.Env, id)
	} else if m.Target == "" {
		mount.Target = "/run/secrets/" + path.Base(id)
	}
	if !slices.Contains(t.recipe.Secrets, id) {
		if m.Required {
			return fmt.Errorf("the secret %.100q is required, and the build was not given it", id)
		}
		if mount = (hostrpc.StepMount{Kind: hostrpc.SecretMount, Variable: mount.Variable}); m.Env == nil {
			return nil // a variable is still set, to nothing
		}
	}
	step.Run.Mounts = append(step.Run.Mounts, mount)
	return nil
}
