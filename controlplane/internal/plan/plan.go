// Package plan turns a recipe into the steps that hosts run. It settles all that needs no guest:
// variables, users, directories and the order of stages.
package plan

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// MaxSteps bounds the instructions of a Dockerfile, and the steps of E2B's builder.
const MaxSteps = 256

// IDs of the steps before and after the user's own, as E2B's clients know them.
const (
	BaseStep     = "base"
	FinalizeStep = "finalize"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// maxEnvBytes bounds what expansion can make of a stage's variables.
	maxEnvBytes   = 256 << 10
	maxTitleRunes = 200
)

// Base is a disk that a stage starts from.
type Base struct {
	Capture state.Capture
	// Traits are those of a template. An image has only the machine.
	Traits   state.Traits
	Defaults hostrpc.Defaults
	// Config is an image's.
	Config hostrpc.ImageConfig
}

// Sources finds bases.
type Sources interface {
	Image(ref string) (Base, error)
	Template(ref string) (Base, error)
	// Arch is the architecture of the hosts, as Go names it.
	Arch() (string, error)
}

// Stage is a list of steps on one disk.
type Stage struct {
	// Base is what the stage starts from, or what its first ancestor does if it has a Parent.
	Base   Base
	Parent *Stage
	Steps  []Step
	// Defaults are what the steps leave.
	Defaults hostrpc.Defaults
	// BuildEnv holds the variables that steps and the start command see, and sandboxes' commands do not.
	BuildEnv map[string]string

	// Shell and OnBuild are what SHELL and ONBUILD have set, for the stages and templates that are built on this one.
	Shell, OnBuild []string

	// args holds the values of ARG. They hide the variables that were set before them.
	args map[string]string
	// hasCaches says that the disk holds the files of cache mounts.
	hasCaches bool
	// ownCmd is the stage's last CMD.
	ownCmd []string
}

// Source is where a copy's files come from. It has one of its fields, or none if the copy has its own text.
type Source struct {
	// Upload is an upload's name.
	Upload string
	Stage  *Stage
	Fetch  *hostrpc.Fetch
}

// Step is a host's step whose copies do not yet name captures, and whose secrets have no values.
type Step struct {
	ID, Title string
	hostrpc.Action
	// Sources has an entry for each of the action's Copies.
	Sources []Source
	// Proxies are variables that the step gets, and that are no part of its key in the cache.
	Proxies map[string]string
	// Force passes over the cache from this step on.
	Force bool
}

// Error is what is wrong with one step.
type Error struct {
	Step string
	Err  error
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// Make returns the last stage of a recipe. Parent is the ID of the template that it starts from, if any.
func Make(r state.Recipe, parent string, sources Sources) (s *Stage, err error) {
	if r.Dockerfile != "" {
		s, err = fromDockerfile(r, sources)
	} else {
		var base Base
		if r.Image != "" {
			base, err = sources.Image(r.Image)
		} else {
			base, err = sources.Template(parent)
		}
		s = newStage(base)
	}
	if err == nil && r.Builder {
		err = s.addBuilderSteps(r)
	}
	if err != nil {
		return nil, err
	}
	for name, value := range r.Env {
		s.Defaults.Env[name] = value
		delete(s.BuildEnv, name)
	}
	s.args = nil
	for i, script := range r.Run {
		s.add(Step{ID: strconv.Itoa(i + 1), Title: fmt.Sprintf("run step %d (%.200q)", i+1, script), Action: hostrpc.Action{Run: loginShell(script)}})
	}
	return s, nil
}

func newStage(base Base) *Stage {
	s := &Stage{Base: base, Defaults: base.Defaults, BuildEnv: merge(base.Traits.BuildEnv), args: map[string]string{}}
	// A base is an image or a template, so only one of the two has these.
	s.Shell, s.OnBuild = slices.Concat(base.Config.Shell, base.Traits.Shell), slices.Concat(base.Config.OnBuild, base.Traits.OnBuild)
	s.Defaults.Env = merge(base.Defaults.Env)
	return s
}

func merge(layers ...map[string]string) map[string]string {
	all := map[string]string{}
	for _, l := range layers {
		maps.Copy(all, l)
	}
	return all
}

func loginShell(script string) *hostrpc.Run {
	return &hostrpc.Run{Argv: []string{"/bin/bash", "-l", "-c", script}}
}

func (s *Stage) env() map[string]string { return merge(s.Defaults.Env, s.BuildEnv, s.args) }

// add gives the step the stage's present defaults, where it has none of its own. Only a command gets
// the variables, so that changing one leaves copies cached.
func (s *Stage) add(step Step) {
	step.Defaults.User = cmp.Or(step.Defaults.User, s.Defaults.User)
	step.Defaults.Workdir = cmp.Or(s.Defaults.Workdir, step.Defaults.Workdir)
	if step.Run != nil {
		step.Defaults.Env = s.env()
	}
	s.Steps = append(s.Steps, step)
}

func (s *Stage) checkEnv() error {
	size := 0
	for name, value := range s.env() {
		if size += len(name) + len(value) + 2; name == "" || strings.ContainsAny(name, "=\x00") {
			return fmt.Errorf("%.100q cannot be the name of a variable", name)
		}
	}
	if size > maxEnvBytes {
		return fmt.Errorf("the variables take more than %d KiB", maxEnvBytes>>10)
	}
	return nil
}

// changeDir applies a WORKDIR. A relative one starts at root if there was none before.
func (s *Stage) changeDir(dir, root string) {
	if !path.IsAbs(dir) {
		dir = path.Join(cmp.Or(s.Defaults.Workdir, root), dir)
	}
	s.Defaults.Workdir = path.Clean(dir)
}

func parseMode(text string) (*uint32, error) {
	if text == "" {
		return nil, nil
	}
	n, err := strconv.ParseUint(text, 8, 12)
	if err != nil {
		return nil, fmt.Errorf("the mode %.100q is not an octal number from 0 to 7777", text)
	}
	return new(uint32(n)), nil
}

// title puts a step's text on one short line.
func title(name, text string) string {
	if text = strings.Join(strings.Fields(text), " "); len([]rune(text)) > maxTitleRunes {
		text = string([]rune(text)[:maxTitleRunes]) + "..."
	}
	return name + " (" + text + ")"
}
