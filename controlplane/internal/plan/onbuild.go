package plan

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// runTriggers applies the ONBUILD instructions of a stage's base, as if they followed its FROM on that line.
func (t *translator) runTriggers(s *Stage, index, line int) error {
	triggers := s.OnBuild
	s.OnBuild = nil
	const disable = "BUILDKIT_DISABLE_ONBUILD"
	if off, _ := strconv.ParseBool(merge(t.globals, t.recipe.BuildArgs)[disable]); off { // any other value leaves them on
		return nil
	}
	if len(triggers) > MaxSteps {
		return fmt.Errorf("the base has %d ONBUILD instructions, and the limit is %d", len(triggers), MaxSteps)
	}
	for _, text := range triggers {
		c, err := parseTrigger(text)
		if err == nil {
			err = t.instruction(s, index, newStep(line, "ONBUILD "+text), c)
		}
		if err != nil {
			return fmt.Errorf("the base's ONBUILD %.200q: %w", text, err)
		}
	}
	return nil
}

func parseTrigger(text string) (instructions.Command, error) {
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	if len(parsed.AST.Children) != 1 {
		return nil, errors.New("it is not exactly one instruction")
	}
	if err := checkNode(parsed.AST.Children[0]); err != nil {
		return nil, err
	}
	return instructions.ParseCommand(parsed.AST.Children[0])
}
