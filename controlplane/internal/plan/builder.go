package plan

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file gives the steps of E2B's template builder their meaning.

// builderUser is the account that E2B's clients expect in every image.
const builderUser = "user"

// installTools installs what E2B's steps and ready checks rely on. Each entry is a program and its
// package. It fails only where another try may succeed, since a failure is not cached.
const installTools = `missing=
for tool in sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps update-ca-certificates:ca-certificates; do
	command -v "${tool%:*}" >/dev/null || missing="$missing ${tool#*:}"
done
if command -v apt-get >/dev/null && ! [ -x /lib/systemd/systemd ]; then missing="$missing systemd systemd-sysv dbus"; fi
[ -n "$missing" ] || exit 0
if command -v apt-get >/dev/null; then
	export DEBIAN_FRONTEND=noninteractive
	apt-get -qq -o Acquire::Retries=0 -o Acquire::http::Timeout=15 update && apt-get -qq -y --no-install-recommends install $missing && exit
elif command -v apk >/dev/null; then
	apk add --quiet --no-cache $missing && exit
else
	echo "The image has neither apt-get nor apk, so these packages could not be installed:$missing"
	exit 0
fi
echo "These packages could not be installed:$missing"
exit 1`

var variablePattern = regexp.MustCompile(`\$(\w+|\{\w+\})`)

// CheckSteps says what is wrong with steps of E2B's builder, as far as that needs no base.
func CheckSteps(steps []state.Step) error {
	if len(steps) > MaxSteps {
		return fmt.Errorf("there are %d steps, and the limit is %d", len(steps), MaxSteps)
	}
	return newStage(Base{}).addBuilderSteps(state.Recipe{Steps: steps})
}

func (s *Stage) addBuilderSteps(r state.Recipe) error {
	if r.Image != "" {
		root := hostrpc.Defaults{User: "root"}
		workdir := s.Defaults.Workdir
		s.Defaults.Workdir = ""
		account := &hostrpc.AddUser{Name: builderUser, Sudo: true, OpenDirs: []string{"/code", "/usr/local"}}
		s.add(Step{ID: BaseStep, Title: `adding the account "user"`, Action: hostrpc.Action{Defaults: root, AddUser: account}})
		install := &hostrpc.Run{Argv: []string{"/bin/sh", "-c", "PATH=$PATH:" + defaultPath + "\n" + installTools}, Optional: true}
		s.add(Step{ID: BaseStep, Title: "installing missing tools", Action: hostrpc.Action{Defaults: root, Run: install}})
		if s.Defaults.User = builderUser; workdir != "/" {
			s.Defaults.Workdir = workdir
		}
	}
	for i, given := range r.Steps {
		step := Step{ID: strconv.Itoa(i + 1)}
		step.Title = title("step "+step.ID, given.Type+" "+strings.Join(given.Args, " "))
		if err := s.addBuilderStep(step, given); err != nil {
			return &Error{step.ID, fmt.Errorf("%s: %w", step.Title, err)}
		}
	}
	return nil
}

func (s *Stage) addBuilderStep(step Step, given state.Step) (err error) {
	arg := func(i int) string {
		if i < len(given.Args) {
			return given.Args[i]
		}
		return ""
	}
	if arg(0) == "" || strings.Contains(strings.Join(given.Args, ""), "\x00") {
		return errors.New("it has no argument, or one that holds a NUL")
	}
	switch step.Force = given.Force; strings.ToUpper(given.Type) {
	case "RUN":
		step.Run, step.Defaults.User = loginShell(arg(0)), arg(1)
	case "COPY":
		if arg(1) == "" || given.Files == "" {
			return errors.New("it needs a source, a destination and filesHash")
		}
		step.Sources = []Source{{Upload: given.Files}}
		step.Copy = &hostrpc.Copy{
			Selection: hostrpc.Selection{Sources: []string{fixedPrefix(arg(0))}, Literal: true},
			Dest:      arg(1), Owner: cmp.Or(arg(2), s.Defaults.User),
		}
		step.Copy.Mode, err = parseMode(arg(3))
	case "ENV":
		err = s.setBuildEnv(given.Args)
	case "WORKDIR":
		s.changeDir(arg(0), "/")
		step.MakeWorkdir = true
	case "USER":
		s.Defaults.User, step.AddUser = arg(0), &hostrpc.AddUser{Name: arg(0), Sudo: arg(1) == "true"}
	default:
		return errors.New("the type must be RUN, COPY, ENV, WORKDIR or USER")
	}
	s.add(step)
	return err
}

// setBuildEnv expands $NAME and ${NAME} from the variables as they were before the step.
func (s *Stage) setBuildEnv(pairs []string) error {
	if len(pairs)%2 != 0 {
		return errors.New("it needs a value for each name")
	}
	before := &variables{limit: maxEnvBytes, values: merge(map[string]string{"PATH": defaultPath, "HOME": home(s.Defaults.User)}, s.env())}
	for i := 0; i < len(pairs); i += 2 {
		s.BuildEnv[pairs[i]] = variablePattern.ReplaceAllStringFunc(pairs[i+1], func(ref string) string {
			value, _ := before.Get(strings.Trim(ref, "${}"))
			return value
		})
	}
	if before.exceeded() {
		return fmt.Errorf("its values expand to more than %d KiB", maxEnvBytes>>10)
	}
	return s.checkEnv()
}

// home is that of an account that the builder made.
func home(user string) string {
	if user == "" || user == "root" {
		return "/root"
	}
	return "/home/" + user
}

// fixedPrefix returns the directories before a pattern's first wildcard. The client has done the matching.
func fixedPrefix(pattern string) string {
	if i := strings.IndexAny(pattern, "*?[{"); i >= 0 {
		return path.Dir(pattern[:i] + "x")
	}
	return pattern
}
