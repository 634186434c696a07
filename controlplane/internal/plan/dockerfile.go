package plan

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/buildcontext"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// templatePrefix begins the name of a template where a Dockerfile expects an image.
const templatePrefix = "template:"

// proxyArgs are arguments that need no ARG.
var proxyArgs = []string{"HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"}

// translator plans the stages that the target needs, each once.
type translator struct {
	*dockerfile
	recipe  state.Recipe
	sources Sources
	arch    string
	globals map[string]string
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
	t := &translator{dockerfile: d, recipe: r, sources: sources, globals: map[string]string{}, planned: map[int]*Stage{}, bases: map[string]Base{}}
	if t.arch, err = sources.Arch(); err != nil {
		return nil, err
	}
	for _, side := range []string{"BUILD", "TARGET"} {
		t.globals[side+"PLATFORM"], t.globals[side+"OS"], t.globals[side+"ARCH"], t.globals[side+"VARIANT"] = "linux/"+t.arch, "linux", t.arch, ""
	}
	for _, c := range d.args {
		if err := t.declare(t.globals, &c, func() map[string]string { return t.globals }); err != nil {
			return nil, atLine(c.Location()[0].Start.Line, err)
		}
	}
	last, err := d.target(r.Target)
	if err != nil {
		return nil, err
	}
	return t.stage(last)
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
	s, err := t.from(i)
	if err != nil {
		return nil, atLine(t.stages[i].Location[0].Start.Line, err)
	}
	for _, c := range t.stages[i].Commands {
		line := c.Location()[0].Start.Line
		step := Step{ID: strconv.Itoa(line), Title: title(fmt.Sprint("line ", line), t.text[line])}
		step.Defaults.Workdir = "/" // unless the stage has one
		if err := t.instruction(s, i, step, c); err != nil {
			return nil, atLine(line, err)
		}
	}
	t.planned[i] = s
	return s, nil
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
	var s *Stage
	if j := t.stageNamed(name, i); j >= 0 {
		parent, err := t.stage(j)
		if err != nil {
			return nil, err
		}
		s = &Stage{Base: parent.Base, Parent: parent, Defaults: parent.Defaults, BuildEnv: merge(parent.BuildEnv), args: merge(parent.args), shell: parent.shell}
		s.Defaults.Env = merge(parent.Defaults.Env)
		return s, nil
	}
	if s, err = t.external(name); err != nil {
		return nil, err
	}
	if len(s.Base.Config.OnBuild) > 0 {
		return nil, fmt.Errorf("the image %.200q has ONBUILD instructions, which are not supported", name)
	}
	for name, value := range t.recipe.BuildArgs {
		for _, proxy := range proxyArgs {
			if strings.EqualFold(name, proxy) {
				s.args[name] = value
			}
		}
	}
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
	case *instructions.EnvCommand, *instructions.WorkdirCommand, *instructions.UserCommand, *instructions.CopyCommand, *instructions.AddCommand:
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
		step.Run = s.command(c.ShellDependantCmdLine)
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			delete(s.BuildEnv, pair.Key)
			if s.Defaults.Env[pair.Key] = pair.Value; c.Unset {
				delete(s.Defaults.Env, pair.Key)
			}
		}
	case *instructions.WorkdirCommand:
		s.changeDir(c.Path, "/")
		step.MakeWorkdir = true
	case *instructions.UserCommand:
		s.Defaults.User = c.User
	case *instructions.ShellCommand:
		s.shell = c.Shell
	case *instructions.CopyCommand:
		if c.From != "" {
			var err error
			if step.Stage, err = t.copySource(c.From, index); err != nil {
				return err
			}
		}
		return t.copy(s, step, c.SourcesAndDest, c.Chown, c.Chmod, false)
	case *instructions.AddCommand:
		return t.copy(s, step, c.SourcesAndDest, c.Chown, c.Chmod, true)
	case *instructions.CmdCommand, *instructions.EntrypointCommand:
		step.Title += " is not run: only the template's start command is"
	default:
		step.Title += " has no effect on a template"
	}
	s.add(step)
	return s.checkEnv()
}

// command follows BuildKit: a lone heredoc is the script, and any other is left to the shell.
func (s *Stage) command(c instructions.ShellDependantCmdLine) *hostrpc.Run {
	if !c.PrependShell {
		return &hostrpc.Run{Argv: c.CmdLine}
	}
	script := strings.Join(c.CmdLine, " ")
	if lone, _ := parser.ParseHeredoc(strings.TrimSpace(script)); lone != nil && len(c.Files) == 1 { // the parser has accepted it
		if script = c.Files[0].Data; c.Files[0].Chomp {
			script = parser.ChompHeredocContent(script)
		}
		if strings.HasPrefix(script, "#!") {
			return &hostrpc.Run{Script: script}
		}
	} else {
		for _, f := range c.Files {
			script += "\n" + f.Data + f.Name
		}
	}
	argv := []string{"/bin/sh", "-c"}
	if len(s.shell) > 0 {
		argv = append([]string{}, s.shell...)
	}
	return &hostrpc.Run{Argv: append(argv, script)}
}

func (t *translator) copySource(name string, index int) (*Stage, error) {
	name, err := expander(t.escape, false, t.globals)(name)
	if err != nil {
		return nil, err
	}
	i, err := strconv.Atoi(name)
	if err != nil {
		if i = t.stageNamed(name, len(t.stages)); i < 0 {
			return t.external(name)
		}
	}
	if i < 0 || i >= index {
		return nil, fmt.Errorf("--from=%.100s does not name an earlier stage", name)
	}
	return t.stage(i)
}

func (t *translator) copy(s *Stage, step Step, files instructions.SourcesAndDest, owner, chmod string, isAdd bool) (err error) {
	common := hostrpc.Copy{Dest: files.DestPath, Owner: owner}
	if common.Mode, err = parseMode(chmod); err != nil {
		return err
	}
	if _, err := strconv.ParseUint(owner, 10, 32); err == nil {
		common.Owner += ":" + owner // Docker's rule for a number without a group
	}
	if len(files.SourcePaths)+len(files.SourceContents) > 1 && !strings.HasSuffix(common.Dest, "/") {
		common.Dest += "/"
	}
	if len(files.SourcePaths) > 0 {
		for _, source := range files.SourcePaths {
			if isAdd && isRemote(source) {
				return errRemote
			}
			if step.Stage == nil && buildcontext.IsTerraformState(source) {
				return fmt.Errorf("%.200q is not in the context: Terraform's state and .terraform hold secrets, and are always left out", source)
			}
		}
		c, step := common, step
		if c.Sources, c.Extract, step.Copy = files.SourcePaths, isAdd, &c; step.Stage == nil {
			if step.Upload = t.recipe.Context; step.Upload == "" {
				return errors.New("it copies from the context, and the build has none")
			}
		}
		s.add(step)
	}
	for _, content := range files.SourceContents {
		c := common
		c.Sources, c.Text, step.Copy, step.Stage = []string{content.Path}, &content.Data, &c, nil
		s.add(step)
	}
	return nil
}
