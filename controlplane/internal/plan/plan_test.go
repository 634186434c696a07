package plan

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

type sources struct{}

func (sources) Arch() (string, error) { return "amd64", nil }

func (sources) Template(ref string) (Base, error) {
	return Base{Capture: state.Capture{ID: ref}, Defaults: hostrpc.Defaults{User: "user"}, Traits: state.Traits{BuildEnv: map[string]string{"OLD": "kept"}}}, nil
}

func (sources) Image(ref string) (Base, error) {
	base := Base{Capture: state.Capture{ID: ref}, Defaults: hostrpc.Defaults{Env: map[string]string{"PATH": "/bin"}}}
	switch ref {
	case "missing":
		return base, errors.New("no such image")
	case "triggers":
		base.Config.OnBuild = []string{"RUN x"}
	case "bad-triggers":
		base.Config.OnBuild = []string{"RUN --device=gpu x"}
	}
	return base, nil
}

func planned(t *testing.T, r state.Recipe) *Stage {
	t.Helper()
	s, err := Make(r, "parent", sources{})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// actions gives a line for each step that changes a disk.
func actions(s *Stage) (lines []string) {
	if s.Parent != nil {
		lines = actions(s.Parent)
	}
	for _, step := range s.Steps {
		for _, source := range step.Sources {
			if source.Stage != nil {
				lines = append(append(lines, "from "+source.Stage.Base.Capture.ID), actions(source.Stage)...)
			}
		}
		if text, _ := json.Marshal(step.Action); !step.Empty() {
			lines = append(lines, strings.ReplaceAll(string(text), `"`, ""))
		}
	}
	return lines
}

func wantActions(t *testing.T, s *Stage, want string) {
	t.Helper()
	if got := strings.Join(actions(s), "\n"); got != strings.TrimSpace(want) {
		t.Errorf("the actions are\n%s\nwant\n%s", got, want)
	}
}

const clean = `ARG TAG=1
FROM missing AS unused
FROM tools:$TAG AS tools
RUN ["make", "all"]
FROM debian AS middle
ARG TAG
ARG WHO=nobody
ENV PATH=/app:$PATH DIR="a b"
WORKDIR /srv
FROM middle
WORKDIR $DIR
COPY --from=tools --chown=7 --chmod=755 /x /y .
USER $WHO
COPY <<END note
$TARGETARCH "$TAG"
END
RUN one two
RUN <<END
three
END
CMD ["serve"]
`

func TestADockerfileBecomesSteps(t *testing.T) {
	s := planned(t, state.Recipe{Dockerfile: clean, BuildArgs: map[string]string{"WHO": "app", "UNDECLARED": "x"}})
	const running = `{defaults:{user:app,workdir:/srv/a b,env:{DIR:a b,PATH:/app:/bin,TAG:1,WHO:app}},`
	wantActions(t, s, `
{defaults:{workdir:/srv},make_workdir:true}
{defaults:{workdir:/srv/a b},make_workdir:true}
from tools:1
{defaults:{workdir:/,env:{PATH:/bin}},run:{argv:[make,all],exact:true}}
{defaults:{workdir:/srv/a b},copy:{sources:[/x,/y],dest:.,owner:7,mode:493,rules:dockerfile}}
{defaults:{user:app,workdir:/srv/a b},copy:{text: \1\\n,sources:[END],dest:note,rules:dockerfile}}
`+running+`run:{argv:[/bin/sh,-c,one two],exact:true}}
`+running+`run:{argv:[/bin/sh,-c,three\n],exact:true}}`)
	want := hostrpc.Defaults{User: "app", Workdir: "/srv/a b", Env: map[string]string{"DIR": "a b", "PATH": "/app:/bin"}}
	if !reflect.DeepEqual(s.Defaults, want) {
		t.Errorf("sandboxes get %+v", s.Defaults)
	}
	if tools := planned(t, state.Recipe{Dockerfile: clean, Target: "TOOLS"}); len(actions(tools)) != 1 {
		t.Errorf("the target has %q", actions(tools))
	}
}

func TestUntidyDockerfilesPlanLikeCleanOnes(t *testing.T) {
	lower := strings.NewReplacer("ARG ", "arg ", "FROM", "from", " AS ", " as ", "RUN", "run", "COPY", "copy", "ENV", "env", "USER", "user")
	for name, text := range map[string]string{
		"CRLF":               strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                 strings.ReplaceAll(clean, "\n", "\r"),
		"a byte-order mark":  "\uFEFF" + clean,
		"lower case":         lower.Replace(clean),
		"continuations":      strings.Replace(clean, "one two", "one \\\n# why\n\ntwo", 1),
		"CRLF continuations": strings.Replace(clean, "one two", "one \\ \r\ntwo", 1),
		"another escape":     "\uFEFF# escape=`\r\n" + strings.Replace(clean, "one two", "one `\ntwo", 1),
		"indentation":        strings.ReplaceAll(clean, "\nRUN ", "\n\n\t  RUN\t"),
		"a chomped heredoc":  strings.Replace(clean, "<<END\nthree\nEND", "<<-END\n\tthree\n\tEND", 1),
		"no last newline":    strings.TrimSpace(clean),
	} {
		t.Run(name, func(t *testing.T) {
			wantActions(t, planned(t, state.Recipe{Dockerfile: text}), strings.Join(actions(planned(t, state.Recipe{Dockerfile: clean})), "\n"))
		})
	}
}

func TestWhatADockerfileCannotDoIsRefusedWithItsLine(t *testing.T) {
	for instruction, want := range map[string]string{
		"FETCH x":                                        "FETCH",
		"RUN --device=gpu x":                             "--device",
		"RUN --mount=type=cache x":                       "target",
		"RUN --mount=type=nfs,target=/a x":               "nfs",
		"RUN --mount=target=/a x":                        "context",
		"RUN --mount=type=ssh,required x":                "SSH",
		"RUN --mount=type=secret,id=a,required x":        `secret "a" is required`,
		"ADD https://example.com/a.git#v1 /a":            "Git",
		"ADD git@example.com:a/b /a":                     "Git",
		"ADD --checksum=md5:00 https://example.com/a /a": "sha256",
		"ADD --checksum=sha256:00 a /a":                  "URL",
		"COPY https://example.com/a /a":                  "use ADD",
		"COPY a":                                         "two arguments",
		"COPY a /b":                                      "context",
		"COPY --from=0 a /b":                             "earlier stage",
		"COPY --from=x --chmod=u+q a /b":                 "octal",
		"COPY --from=x --chmod=17777 a /b":               "octal",
		"COPY --from=x --exclude=[ a /b":                 "--exclude",
		"RUN <<END":                                      "no space after",
		"ENV A=${B:?unset}":                              "unset",
		"FROM --platform=linux/arm64 debian":             "platform",
		"FROM missing":                                   "no such image",
		"FROM bad-triggers":                              "--device",
	} {
		_, err := Make(state.Recipe{Dockerfile: "FROM debian AS first\n\n" + instruction + "\n"}, "", sources{})
		if text := fmt.Sprint(err); !strings.HasPrefix(text, "line 3 ") || !strings.Contains(text, want) {
			t.Errorf("%s: got %v, want line 3 and %q", instruction, err, want)
		}
	}
	for _, growth := range []string{"ENV A=$A$A$A$A\n", "ENV A=${A//x/${A//x/$A}}\n"} {
		_, err := Make(state.Recipe{Dockerfile: "FROM debian\nENV A=xx\n" + strings.Repeat(growth, 100)}, "", sources{})
		if !strings.Contains(fmt.Sprint(err), "KiB") {
			t.Errorf("variables that grow without end give %v", err)
		}
	}
}

func TestBuilderStepsRunAsTheUserAndKeepTheirVariablesToTheBuild(t *testing.T) {
	step := func(kind string, args ...string) state.Step { return state.Step{Type: kind, Args: args, Files: "hash"} }
	s := planned(t, state.Recipe{Builder: true, Steps: []state.Step{
		step("ENV", "A", `"$OLD" ${NONE}$(x)`), step("RUN", "one", "root"), step("COPY", "src/**/*.py", "app", "", "0644"),
		step("USER", "app"), step("WORKDIR", "/srv"), step("WORKDIR", "x"),
	}})
	wantActions(t, s, `
{defaults:{user:root,env:{A:\kept\ $(x),OLD:kept}},run:{argv:[/bin/bash,-l,-c,one]}}
{defaults:{user:user},copy:{sources:[src],literal:true,dest:app,owner:user,mode:420}}
{defaults:{user:app},add_user:{name:app}}
{defaults:{user:app,workdir:/srv},make_workdir:true}
{defaults:{user:app,workdir:/srv/x},make_workdir:true}`)
	if len(s.Defaults.Env) != 0 || len(s.BuildEnv) != 2 {
		t.Errorf("sandboxes get %v, and the start command %v", s.Defaults.Env, s.BuildEnv)
	}
	if s := planned(t, state.Recipe{Builder: true, Image: "debian"}); s.Defaults.User != "user" || s.Steps[0].AddUser.Name != "user" {
		t.Errorf("an image gives %+v", s)
	}
}
