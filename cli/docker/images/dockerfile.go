package images

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"github.com/warren-vm/warren/cli/docker/engine"
)

// templatePrefix names a template or a snapshot where a Dockerfile expects an image.
const templatePrefix = "template:"

// dockerfile prepares a Dockerfile for the cluster, which knows nothing of the endpoint's tags. It
// puts each image's source in the place of its name, and works out the configuration of the result.
type dockerfile struct {
	lines  []string
	escape rune
	stages []instructions.Stage
	// given holds the build's arguments, and globals the ARGs before the first FROM.
	given   map[string]string
	globals *settings
	find    func(name string) (Image, error)
	done    map[int]*stage
}

// stage is the result of one FROM and its instructions.
type stage struct {
	*settings
	// baseBytes is the size of the image at the root.
	baseBytes int64
}

// prepareDockerfile returns the text to build, and the target's result. It calls find for each image that the target needs.
func prepareDockerfile(text, target string, args map[string]string, find func(name string) (Image, error)) (string, *stage, error) {
	text = strings.TrimPrefix(text, "\uFEFF")
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return "", nil, engine.Invalid("the Dockerfile: %v", err)
	}
	stages, globals, err := instructions.Parse(parsed.AST, nil)
	if err != nil {
		return "", nil, engine.Invalid("the Dockerfile: %v", err)
	}
	d := &dockerfile{
		lines: strings.Split(text, "\n"), escape: parsed.EscapeToken, stages: stages, given: args, find: find, done: map[int]*stage{},
		globals: newSettings(dockerspec.DockerOCIImageConfig{}, parsed.EscapeToken),
	}
	d.globals.variables = nil
	for _, side := range []string{"BUILD", "TARGET"} {
		d.globals.variables = append(d.globals.variables, side+"PLATFORM=linux/"+Architecture, side+"OS=linux", side+"ARCH="+Architecture, side+"VARIANT=")
	}
	for _, c := range globals {
		if err := d.declare(d.globals, &c); err != nil {
			return "", nil, atLine(c.Location(), err)
		}
	}
	last := len(stages) - 1
	if target != "" {
		last = d.stageNamed(target, len(stages))
	}
	if last < 0 {
		return "", nil, engine.Invalid("the Dockerfile has no FROM, or no stage named %.100q", target)
	}
	result, err := d.stage(last)
	return strings.Join(d.lines, "\n"), result, err
}

func atLine(location []parser.Range, err error) error {
	return engine.Invalid("line %d of the Dockerfile: %v", location[0].Start.Line, err)
}

// stageNamed looks among the first n stages, and returns -1 if none has the name.
func (d *dockerfile) stageNamed(name string, n int) int {
	return slices.IndexFunc(d.stages[:n], func(s instructions.Stage) bool { return s.Name != "" && strings.EqualFold(s.Name, name) })
}

// declare applies an ARG. The caller's value beats the default, which beats the one before the first FROM.
func (d *dockerfile) declare(s *settings, c *instructions.ArgCommand) error {
	for _, arg := range c.Args {
		value, ok := d.given[arg.Key]
		if !ok && arg.Value != nil {
			var err error
			if value, err = s.expand(*arg.Value); err != nil {
				return err
			}
		} else if !ok {
			global := slices.IndexFunc(d.globals.variables, func(pair string) bool { return strings.HasPrefix(pair, arg.Key+"=") })
			if global < 0 {
				continue
			}
			_, value, _ = strings.Cut(d.globals.variables[global], "=")
		}
		s.variables = append(withoutVariable(s.variables, arg.Key), arg.Key+"="+value)
	}
	return nil
}

func (d *dockerfile) stage(i int) (*stage, error) {
	if s := d.done[i]; s != nil {
		return s, nil
	}
	s, err := d.from(i)
	if err != nil {
		return nil, err
	}
	triggers, err := parseInstructions(s.config.OnBuild)
	if err != nil {
		return nil, atLine(d.stages[i].Location, fmt.Errorf("ONBUILD: %w", err))
	}
	s.config.OnBuild = nil
	for n, command := range slices.Concat(triggers, d.stages[i].Commands) {
		var sources []string
		switch c := command.(type) {
		case *instructions.ArgCommand:
			err = d.declare(s.settings, c)
		case *instructions.CopyCommand:
			sources = []string{c.From}
		case *instructions.RunCommand:
			err = c.Expand(s.expand) // this reads the mounts
			for _, mount := range instructions.GetMounts(c) {
				sources = append(sources, mount.From)
			}
		default:
			_, err = s.apply(command)
		}
		if err != nil {
			return nil, atLine(command.Location(), err)
		}
		for _, source := range sources {
			if err := d.prepareSource(source, i, command.Location(), n < len(triggers)); err != nil {
				return nil, err
			}
		}
	}
	d.done[i] = s
	return s, nil
}

// from returns what a stage begins with.
func (d *dockerfile) from(i int) (*stage, error) {
	from := d.stages[i]
	name, err := d.globals.expand(from.BaseName)
	switch parent := d.stageNamed(name, i); {
	case err != nil:
		return nil, atLine(from.Location, err)
	case len(from.Reset) > 0:
		return nil, engine.Unsupported("FROM --reset", "Set the values anew after FROM.")
	case name == "scratch", strings.HasPrefix(name, templatePrefix):
		return &stage{settings: newSettings(dockerspec.DockerOCIImageConfig{}, d.escape)}, nil
	case parent >= 0:
		base, err := d.stage(parent)
		if err != nil {
			return nil, err
		}
		s := &stage{newSettings(base.config, d.escape), base.baseBytes}
		s.variables = slices.Clone(base.variables)
		return s, nil
	}
	img, err := d.find(name)
	if err != nil {
		return nil, err
	}
	line := "FROM "
	if from.Platform != "" {
		line += "--platform=" + from.Platform + " "
	}
	if line += dockerfileName(img); from.Name != "" {
		line += " AS " + from.Name
	}
	restated, err := d.restate(img)
	if err != nil {
		return nil, err
	}
	lines := d.linesOf(from.Location)
	clear(lines)
	lines[0] = line + restated
	return &stage{newSettings(img.Config, d.escape), img.record.SizeBytes}, nil
}

func dockerfileName(img Image) string {
	if img.isPulled() {
		return img.Template
	}
	return templatePrefix + img.Template
}

// linesOf returns an instruction's lines, for the caller to change.
func (d *dockerfile) linesOf(location []parser.Range) []string {
	return d.lines[location[0].Start.Line-1 : location[len(location)-1].End.Line]
}

// restate returns instructions for the part of a commit's configuration that its snapshot does not
// carry. Each begins with a line break.
func (d *dockerfile) restate(img Image) (text string, _ error) {
	if !img.isCommitted() {
		return "", nil
	}
	if len(img.Config.OnBuild) > 0 {
		return "", engine.Unsupported("building on a commit that has ONBUILD", "Write those instructions after FROM.")
	}
	if len(img.Config.Shell) > 0 {
		shell, _ := json.Marshal(img.Config.Shell) // they are strings
		text += "\nSHELL " + string(shell)
	}
	escape := string(d.escape)
	quote := func(s string) string {
		return `"` + strings.NewReplacer(escape, escape+escape, `"`, escape+`"`, "$", escape+"$").Replace(s) + `"`
	}
	if len(img.Config.Env) > 0 {
		text += "\nENV"
	}
	for _, pair := range img.Config.Env {
		name, value, _ := strings.Cut(pair, "=")
		if strings.ContainsAny(pair, "\r\n") {
			return "", engine.Unsupported(fmt.Sprintf("building on a commit whose variable %.100q holds a line break", name), "Commit with --change to replace it.")
		}
		text += " " + name + "=" + quote(value)
	}
	return text + "\nWORKDIR " + quote(cmp.Or(img.Config.WorkingDir, "/")) + "\nUSER " + quote(cmp.Or(img.Config.User, "0")), nil
}

// prepareSource prepares the stage or the image, if any, that a COPY or a mount of stage i reads. The
// text of an ONBUILD trigger is not in the Dockerfile, so an image that it names is always a registry's.
func (d *dockerfile) prepareSource(from string, i int, location []parser.Range, trigger bool) error {
	name, err := d.globals.expand(from)
	if err != nil {
		return atLine(location, err)
	}
	source, notNumber := strconv.Atoi(name)
	if notNumber != nil {
		source = d.stageNamed(name, len(d.stages))
	}
	switch {
	case source >= i || notNumber == nil && source < 0:
		return atLine(location, fmt.Errorf("from=%.100s does not name an earlier stage", name))
	case source >= 0:
		_, err := d.stage(source)
		return err
	case name == "" || name == "scratch" || strings.HasPrefix(name, templatePrefix) || trigger:
		return nil
	}
	img, err := d.find(name)
	if err != nil {
		return err
	}
	option := regexp.MustCompile(`(?i:from)=["']?(` + regexp.QuoteMeta(from) + `)(?:$|[\s,"'])`)
	lines := d.linesOf(location)
	for n, line := range lines {
		if at := option.FindStringSubmatchIndex(line); at != nil {
			lines[n] = line[:at[2]] + dockerfileName(img) + line[at[3]:]
			return nil
		}
	}
	return atLine(location, fmt.Errorf("write from=%.100s on one line", from))
}
