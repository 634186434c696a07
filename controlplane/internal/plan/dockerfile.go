package plan

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// templatePrefix begins the name of a template where a Dockerfile expects an image.
const templatePrefix = "template:"

// translator plans the stages that the target needs, each once.
type translator struct {
	*dockerfile
	recipe  state.Recipe
	sources Sources
	arch    string
	globals map[string]string
	proxies map[string]string
	planned map[int]*Stage
	bases   map[string]Base
}

// lineFault is an error that already names its line.
type lineFault struct{ error }

func (f lineFault) Unwrap() error { return f.error }

func atLine(line int, err error) error {
	if err == nil || errors.As(err, new(lineFault)) {
		return err
	}
	return lineFault{lineError(line, err)}
}

func fromDockerfile(r state.Recipe, sources Sources) (*Stage, error) {
	d, err := parse(r.Dockerfile)
	if err != nil {
		return nil, err
	}
	last, err := d.target(r.Target)
	if err != nil {
		return nil, err
	}
	t := &translator{dockerfile: d, recipe: r, sources: sources, proxies: proxiesOf(r.BuildArgs), planned: map[int]*Stage{}, bases: map[string]Base{}}
	if t.arch, err = sources.Arch(); err != nil {
		return nil, err
	}
	t.predefine(cmp.Or(r.Target, d.stages[last].Name, "default"))
	for _, c := range d.args {
		if err := t.declare(t.globals, &c, func() map[string]string { return t.globals }); err != nil {
			return nil, atLine(c.Location()[0].Start.Line, err)
		}
	}
	s, err := t.stage(last)
	if err == nil && s.hasCaches {
		s.add(Step{ID: FinalizeStep, Title: "removing the cache mounts' files", Action: hostrpc.Action{DropCaches: true}})
	}
	return s, err
}

// predefine sets the global arguments that need no ARG. The caller's values beat them.
func (t *translator) predefine(target string) {
	t.globals = map[string]string{"TARGETSTAGE": target}
	for name, value := range map[string]string{"PLATFORM": "linux/" + t.arch, "OS": "linux", "OSVERSION": "", "ARCH": t.arch, "VARIANT": ""} {
		t.globals["BUILD"+name], t.globals["TARGET"+name] = value, value
	}
	for name := range t.globals {
		if value, ok := t.recipe.BuildArgs[name]; ok {
			t.globals[name] = value
		}
	}
}

// declare applies an ARG. The caller's value beats the default, which beats the one before the first FROM.
func (t *translator) declare(into map[string]string, c *instructions.ArgCommand, scope func() map[string]string) error {
	for _, arg := range c.Args {
		value, ok := t.recipe.BuildArgs[arg.Key]
		if !ok && arg.Value != nil {
			var err error
			if value, err = expander(t.escape, false, scope())(*arg.Value); err != nil {
				return err
			}
		} else if !ok {
			if value, ok = t.globals[arg.Key]; !ok {
				continue
			}
		}
		into[arg.Key] = value
		if err := (&Stage{args: into}).checkEnv(); err != nil {
			return err
		}
	}
	return nil
}

func (t *translator) stage(i int) (*Stage, error) {
	if s := t.planned[i]; s != nil {
		return s, nil
	}
	line := t.stages[i].Location[0].Start.Line
	s, err := t.from(i)
	if err == nil {
		err = t.runTriggers(s, i, line)
	}
	if err != nil {
		return nil, atLine(line, err)
	}
	for _, c := range t.stages[i].Commands {
		line := c.Location()[0].Start.Line
		if err := t.instruction(s, i, newStep(line, t.text[line]), c); err != nil {
			return nil, atLine(line, err)
		}
	}
	t.planned[i] = s
	return s, nil
}

func newStep(line int, text string) Step {
	step := Step{ID: strconv.Itoa(line), Title: title(fmt.Sprint("line ", line), text)}
	step.Defaults.Workdir = "/" // unless the stage has one
	return step
}

func (t *translator) from(i int) (*Stage, error) {
	expand := expander(t.escape, false, t.globals)
	name, err := expand(t.stages[i].BaseName)
	if err != nil {
		return nil, err
	}
	platform, err := expand(t.stages[i].Platform)
	if err != nil {
		return nil, err
	}
	if err := checkPlatform(platform, t.arch); err != nil {
		return nil, err
	}
	j := t.stageNamed(name, i)
	if j < 0 {
		return t.external(name)
	}
	parent, err := t.stage(j)
	if err != nil {
		return nil, err
	}
	s := new(*parent)
	s.Parent, s.Steps, s.ownCmd = parent, nil, nil
	s.Defaults.Env, s.BuildEnv, s.args = merge(parent.Defaults.Env), merge(parent.BuildEnv), merge(parent.args)
	// The parent's arguments carry over, but a variable that one of them hid is in force again.
	maps.DeleteFunc(s.args, func(name, _ string) bool {
		_, isSet := s.Defaults.Env[name]
		return isSet || name == "PATH"
	})
	return s, nil
}

// external returns a new stage on an image or a template.
func (t *translator) external(name string) (_ *Stage, err error) {
	base, ok := t.bases[name]
	if ref, isTemplate := strings.CutPrefix(name, templatePrefix); !ok && isTemplate {
		base, err = t.sources.Template(ref)
	} else if !ok {
		base, err = t.sources.Image(name)
	}
	t.bases[name] = base
	return newStage(base), err
}

func (t *translator) instruction(s *Stage, index int, step Step, command instructions.Command) error {
	scope := func() map[string]string { return merge(map[string]string{"PATH": defaultPath}, s.env()) }
	if c, ok := command.(*instructions.ArgCommand); ok {
		s.add(step)
		return t.declare(s.args, c, scope)
	}
	switch c := command.(type) {
	case *instructions.EnvCommand, *instructions.WorkdirCommand, *instructions.UserCommand, *instructions.CopyCommand, *instructions.AddCommand,
		*instructions.RunCommand: // of a RUN, only the mounts
		if c, ok := c.(instructions.SupportsSingleWordExpansion); ok {
			if err := c.Expand(expander(t.escape, false, scope())); err != nil {
				return err
			}
		}
		if c, ok := c.(instructions.SupportsSingleWordExpansionRaw); ok {
			if err := c.ExpandRaw(expander('\\', true, scope())); err != nil {
				return err
			}
		}
	}
	switch c := command.(type) {
	case *instructions.RunCommand:
		if err := t.run(s, index, &step, c); err != nil {
			return err
		}
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			delete(s.BuildEnv, pair.Key)
			delete(s.args, pair.Key)
			s.Defaults.Env[pair.Key] = pair.Value
		}
	case *instructions.WorkdirCommand:
		s.changeDir(c.Path, "/")
		step.MakeWorkdir = true
	case *instructions.UserCommand:
		s.Defaults.User = c.User
	case *instructions.ShellCommand:
		s.Shell = c.Shell
	case *instructions.OnbuildCommand:
		s.OnBuild = append(s.OnBuild, c.Expression)
	case *instructions.CopyCommand:
		return t.copy(s, index, step, copying{CopyCommand: *c})
	case *instructions.AddCommand:
		return t.copy(s, index, step, fromAdd(c))
	case *instructions.CmdCommand:
		s.setCmd(c)
	case *instructions.EntrypointCommand:
		s.setEntrypoint(c)
	default:
		step.Title += " has no effect on a template"
	}
	s.add(step)
	return s.checkEnv()
}
