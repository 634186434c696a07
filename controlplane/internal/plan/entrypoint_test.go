package plan

import (
	"fmt"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// commandSources has one image with a command, and templates of a release that recorded none.
type commandSources struct{}

func (commandSources) Image(string) (Base, error) {
	return Base{Defaults: hostrpc.Defaults{Command: &hostrpc.ImageCommand{Entrypoint: []string{"init"}, Cmd: []string{"serve"}}}}, nil
}
func (commandSources) Template(string) (Base, error) { return Base{}, nil }
func (commandSources) Arch() (string, error)         { return "amd64", nil }

func TestEntrypointAndCmdCombineAsInBuildKit(t *testing.T) {
	for dockerfile, want := range map[string]string{
		"FROM i":                                         `["init" "serve"]`,
		"FROM i\nCMD [\"a\"]":                            `["init" "a"]`,
		"FROM i\nCMD []":                                 `["init"]`,
		"FROM i\nENTRYPOINT [\"e\"]":                     `["e"]`,
		"FROM i\nCMD [\"a\"]\nENTRYPOINT [\"e\"]":        `["e" "a"]`,
		"FROM i\nENTRYPOINT []\nCMD echo $A":             `["/bin/sh" "-c" "echo $A"]`,
		"FROM i\nSHELL [\"zsh\", \"-c\"]\nENTRYPOINT e":  `["zsh" "-c" "e"]`,
		"FROM i AS a\nCMD [\"a\"]\nFROM a":               `["init" "a"]`,
		"FROM i AS a\nCMD a\nFROM a\nENTRYPOINT [\"e\"]": `["e"]`,
		"FROM template:old\nCMD [\"a\"]":                 `[]`,
		"FROM template:old\nCMD [\"a\"]\nENTRYPOINT []":  `["a"]`,
	} {
		stage, err := Make(state.Recipe{Dockerfile: dockerfile}, "", commandSources{})
		ensure.NoError(t, err)
		if got := fmt.Sprintf("%q", stage.Defaults.Command.Argv()); got != want {
			t.Errorf("%q runs %s, want %s", dockerfile, got, want)
		}
	}
}
