package plan

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// MaxDockerfileBytes bounds a Dockerfile.
const MaxDockerfileBytes = 256 << 10

// supported gives each instruction's flags.
var supported = map[string][]string{
	"FROM": {"platform"},
	"COPY": {"from", "chown", "chmod", "link", "parents", "exclude"},
	"ADD":  {"chown", "chmod", "link", "exclude", "checksum", "unpack", "keep-git-dir"},
	"RUN":  {"mount", "network", "security"},
	"ENV":  nil, "ARG": nil, "WORKDIR": nil, "USER": nil, "SHELL": nil, "ONBUILD": nil,
	// These describe a container, and change no file.
	"CMD": nil, "ENTRYPOINT": nil, "LABEL": nil, "MAINTAINER": nil, "EXPOSE": nil, "VOLUME": nil, "STOPSIGNAL": nil,
	"HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}

type dockerfile struct {
	escape rune
	args   []instructions.ArgCommand
	stages []instructions.Stage
	// text holds each instruction as written, by its first line.
	text map[int]string
}

func lineError(line int, err error) error {
	return fmt.Errorf("line %d of the Dockerfile: %w", line, err)
}

// CheckDockerfile says what is wrong with a Dockerfile, as far as that needs no image.
func CheckDockerfile(text, target string) error {
	d, err := parse(text)
	if err == nil {
		_, err = d.target(target)
	}
	return err
}

func parse(text string) (*dockerfile, error) {
	switch {
	case len(text) > MaxDockerfileBytes:
		return nil, fmt.Errorf("the Dockerfile is larger than %d KiB", MaxDockerfileBytes>>10)
	case strings.Contains(text, "\x00"):
		return nil, errors.New("the Dockerfile holds a NUL byte; save it as UTF-8")
	}
	// The parser would keep carriage returns inside heredocs, where a shell cannot take them.
	if text = strings.TrimPrefix(text, "\uFEFF"); strings.Contains(text, "\n") {
		text = strings.ReplaceAll(text, "\r\n", "\n") // one in the middle of a line is meant
	} else {
		text = strings.ReplaceAll(text, "\r", "\n")
	}
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return nil, located(err)
	}
	if len(parsed.AST.Children) > MaxSteps {
		return nil, fmt.Errorf("the Dockerfile has %d instructions, and the limit is %d", len(parsed.AST.Children), MaxSteps)
	}
	d := &dockerfile{escape: parsed.EscapeToken, text: map[int]string{}}
	for _, node := range parsed.AST.Children {
		if err := checkNode(node); err != nil {
			return nil, lineError(node.StartLine, err)
		}
		d.text[node.StartLine] = node.Original
	}
	if d.stages, d.args, err = instructions.Parse(parsed.AST, nil); err != nil {
		return nil, located(err)
	}
	if len(d.stages) == 0 {
		return nil, errors.New("the Dockerfile has no FROM")
	}
	return d, nil
}

func checkNode(node *parser.Node) error {
	name := strings.ToUpper(node.Value)
	flags, ok := supported[name]
	if !ok {
		return fmt.Errorf("the instruction %.100q is not supported", name)
	}
	for _, flag := range node.Flags {
		if flag, _, _ = strings.Cut(flag, "="); !slices.Contains(flags, strings.TrimPrefix(flag, "--")) {
			return fmt.Errorf("the flag %.100q of %s is not supported", flag, name)
		}
	}
	for arg := node.Next; name == "ADD" && arg != nil && arg.Next != nil; arg = arg.Next {
		if gitAddress.MatchString(arg.Value) {
			return errGit
		}
	}
	return nil
}

// located puts the line of one of the parser's errors first.
func located(err error) error {
	at, ok := errors.AsType[*parser.LocationError](err)
	if !ok || len(at.Locations) == 0 || len(at.Locations[0]) == 0 {
		return fmt.Errorf("the Dockerfile: %.500s", err.Error())
	}
	cause := fmt.Errorf("%.500s", at.Error())
	if strings.HasSuffix(at.Error(), "unterminated heredoc") {
		cause = fmt.Errorf("%w; it must end with a line that has only its delimiter, and no space after that", cause)
	}
	return lineError(max(at.Locations[0][0].Start.Line, 1), cause)
}

// stageNamed returns the last of the first n stages that has the name, or -1.
func (d *dockerfile) stageNamed(name string, n int) int {
	for i, s := range slices.Backward(d.stages[:n]) {
		if s.Name != "" && strings.EqualFold(s.Name, name) {
			return i
		}
	}
	return -1
}

func (d *dockerfile) target(name string) (int, error) {
	if name == "" {
		return len(d.stages) - 1, nil
	}
	if i := d.stageNamed(name, len(d.stages)); i >= 0 {
		return i, nil
	}
	return 0, fmt.Errorf("the Dockerfile has no stage named %.100q", name)
}
