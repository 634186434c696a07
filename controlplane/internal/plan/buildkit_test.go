package plan

import (
	"maps"
	"reflect"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestTheLastOfArgAndEnvDecidesWhatAStepSees(t *testing.T) {
	for _, c := range []struct{ lines, step, sandbox string }{
		{"FROM x; ENV V=old; ARG V", "new", "old"},
		{"FROM x; ARG V; ENV V=set", "set", "set"},
		{"FROM x; ENV V=old; ARG V; ENV V=$V", "new", "new"},
		{"FROM x AS a; ARG V; FROM a", "new", ""},
		{"FROM x AS a; ENV V=old; ARG V; FROM a", "old", "old"},
		{"FROM x; ENV W=old; ARG W; ENV V=$W", "old", "old"},
		{"FROM x; ENV W=old; ARG W=default; ENV V=$W", "default", "default"},
		{"ARG W=global; FROM x; ENV W=old; ARG W; ENV V=$W", "global", "global"},
		{"FROM x AS last; ARG TARGETSTAGE TARGETOS; ENV V=$TARGETSTAGE,$TARGETOS", "last,given", "last,given"},
		{"FROM x; ARG W=1.2.3; ENV V=${W//./_}", "1_2_3", "1_2_3"},
		{"FROM x; ENV V=[$http_proxy]", "[]", "[]"},
		{"FROM x AS a; ENV V=first; FROM x AS a; ENV V=second; FROM a", "second", "second"},
		{"FROM x; ENV V=\"a\rb\"", "a\rb", "a\rb"},
	} {
		args := map[string]string{"V": "new", "TARGETOS": "given", "http_proxy": "http://proxy"}
		s := planned(t, state.Recipe{Dockerfile: strings.ReplaceAll(c.lines+"; RUN x", "; ", "\n"), BuildArgs: args})
		if step, sandbox := s.Steps[len(s.Steps)-1].Defaults.Env["V"], s.Defaults.Env["V"]; step != c.step || sandbox != c.sandbox {
			t.Errorf("after %q a step sees %q and a sandbox %q, want %q and %q", c.lines, step, sandbox, c.step, c.sandbox)
		}
	}
}

func TestProxiesReachCommandsInBothCasesAndStayOutOfTheAction(t *testing.T) {
	step := planned(t, state.Recipe{Dockerfile: "FROM x\nRUN x", BuildArgs: map[string]string{"Http_Proxy": "p", "NO_PROXY": ""}}).Steps[0]
	if !maps.Equal(step.Proxies, map[string]string{"HTTP_PROXY": "p", "http_proxy": "p"}) || len(step.Defaults.Env) != 1 {
		t.Errorf("the step has the proxies %v and the variables %v", step.Proxies, step.Defaults.Env)
	}
}

func TestOnbuildRunsInTheNextStageAlone(t *testing.T) {
	s := planned(t, state.Recipe{Dockerfile: "FROM triggers AS a\nONBUILD RUN y\nRUN one\nFROM a AS b\nRUN two\nFROM b\nONBUILD RUN z\nRUN three"})
	var ran []string
	for _, line := range actions(s) {
		_, command, _ := strings.Cut(line, "-c,")
		command, _, _ = strings.Cut(command, "]")
		ran = append(ran, command)
	}
	if got := strings.Join(ran, " "); got != "x one y two three" || !reflect.DeepEqual(s.OnBuild, []string{"RUN z"}) {
		t.Errorf("the steps run %q, and leave the triggers %q", got, s.OnBuild)
	}
}

func TestAScriptWithAnInterpreterStillStartsThroughTheShell(t *testing.T) {
	run := planned(t, state.Recipe{Dockerfile: "FROM x\nSHELL [\"conda\", \"run\"]\nRUN <<END\n#!/bin/python\nEND"}).Steps[1].Run
	if strings.Join(run.Argv, " ") != "conda run" || run.Script != "#!/bin/python\n" {
		t.Errorf("the step is %+v", run)
	}
}

func TestMountsGetBuildKitsDefaults(t *testing.T) {
	whole := &hostrpc.Copy{Selection: hostrpc.Selection{Sources: []string{"/"}, Exact: true}}
	for flag, want := range map[string][]hostrpc.StepMount{
		"target=.":                             {{Kind: "bind", Target: ".", ReadOnly: true, Files: whole}},
		"from=tools,target=$DIR,rw":            {{Kind: "bind", Target: "/d", Files: whole}},
		"type=cache,target=/c/,sharing=locked": {{Kind: "cache", Target: "/c/", ID: "/c", Mode: 0o755}},
		"type=cache,target=c,id=x,uid=7":       {{Kind: "cache", Target: "c", ID: "x", UID: 7, Mode: 0o755}},
		"type=cache,target=/c,from=tools":      {{Kind: "cache", Target: "/c", ID: "/c", Mode: 0o755, Files: whole}},
		"type=tmpfs,target=/t,size=1m":         {{Kind: "tmpfs", Target: "/t", SizeBytes: 1 << 20}},
		"type=secret,id=key":                   {{Kind: "secret", Target: "/run/secrets/key", ID: "key", ReadOnly: true, Mode: 0o400}},
		"type=secret,target=/a/key,mode=0440":  {{Kind: "secret", Target: "/a/key", ID: "key", ReadOnly: true, Mode: 0o440}},
		"type=secret,id=key,env=KEY":           {{Kind: "secret", Variable: "KEY", ID: "key", ReadOnly: true, Mode: 0o400}},
		"type=secret,id=absent,env=KEY":        {{Kind: "secret", Variable: "KEY"}},
		"type=secret,id=absent":                nil,
		"type=ssh":                             nil,
	} {
		s := planned(t, state.Recipe{Dockerfile: "FROM x\nARG DIR=/d\nRUN --mount=" + flag + " x", Context: "upload", Secrets: []string{"key"}})
		if step := s.Steps[1]; !reflect.DeepEqual(step.Run.Mounts, want) || len(step.Sources) != len(step.Copies()) {
			t.Errorf("--mount=%s gives %+v from %+v", flag, step.Run.Mounts, step.Sources)
		}
		if dropped := s.Steps[len(s.Steps)-1].DropCaches; dropped != strings.Contains(flag, "cache") {
			t.Errorf("after --mount=%s, dropping the caches is %v", flag, dropped)
		}
	}
}

func TestTheFlagsOfCopyAndAddReachTheirSteps(t *testing.T) {
	wantActions(t, planned(t, state.Recipe{Context: "upload", Dockerfile: `FROM x
COPY --link --parents --exclude=*.md a/./b c /d
COPY --link --chmod=+x a /d
ADD a b https://example.com/p/c.tar?v=1 d /e/
ADD --unpack https://example.com/ /e
ADD --unpack=false a /e`}), `
{defaults:{workdir:/},copy:{sources:[a/./b,c],parents:true,exclude:[*.md],dest:/d,rules:link}}
{defaults:{workdir:/},copy:{sources:[a],dest:/d,mode_change:+x,rules:dockerfile}}
{defaults:{workdir:/},copy:{sources:[a,b],extract:true,dest:/e/,rules:dockerfile}}
{defaults:{workdir:/},copy:{sources:[c.tar],exact:true,dest:/e/,rules:dockerfile}}
{defaults:{workdir:/},copy:{sources:[d],extract:true,dest:/e/,rules:dockerfile}}
{defaults:{workdir:/},copy:{sources:[__unnamed__],exact:true,extract:true,dest:/e,rules:dockerfile}}
{defaults:{workdir:/},copy:{sources:[a],dest:/e,rules:dockerfile}}`)
}
