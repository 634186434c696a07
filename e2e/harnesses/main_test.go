// Package harnesses runs published evaluation harnesses, unmodified, as their guides in the manual say.
//
// The tests share one `warren dev`, and each has a team of its own. A local mirror of Docker Hub
// serves stand-ins for the images that the guides and the tasks name.
package harnesses

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

// mirrorAddress is in the tests' internet, so that a dockerd in a guest reaches it too.
const mirrorAddress = testnet.WebIP + ":5000"

func TestMain(m *testing.M) {
	if err := os.Setenv("WARREN_REGISTRY_MIRROR", "docker.io=http://"+mirrorAddress); err != nil {
		panic(err)
	}
	os.Exit(harness.Main(m))
}

var (
	must   = ensure.NoError
	mirror it.Memory
)

// startMirror serves the mirror until the process ends. Warren's base disk stands in for debian:12.
var startMirror = sync.OnceValue(func() error {
	base, err := it.TarOfDisk(assetdir.DebianIn(cmp.Or(os.Getenv("WARREN_ASSETS_DIR"), assetdir.Default)).BaseImage())
	if err != nil {
		return err
	}
	mirror.Put("library/debian:12", it.Image{Layers: []it.Layer{it.Plain(base)}, Env: []string{"FROM_THE_IMAGE=yes"}}.Manifest())
	return testnet.Internet().Do(func() error {
		l, err := net.Listen("tcp4", mirrorAddress)
		if err == nil {
			go func() { _ = (&http.Server{Handler: &mirror, ReadHeaderTimeout: time.Minute}).Serve(l) }()
		}
		return err
	})
})

// telemetryOff also keeps libraries from fetching their tables of models.
var telemetryOff = []string{"HARBOR_TELEMETRY=off", "OPENAI_AGENTS_DISABLE_TRACING=1", "LITELLM_LOCAL_MODEL_COST_MAP=True", "DO_NOT_TRACK=1"}

// user is someone who has installed a harness, and follows its guide in a directory of their own.
type user struct {
	dev   *harness.Dev
	team  string
	dir   string
	guide string
	env   []string
	// api has the key that the harness is given.
	api *client.Client
}

// newUser makes a team. The name is that of the guide in docs/using, and of the Python environment.
func newUser(t *testing.T, name string, quota client.Resources) *user {
	t.Helper()
	testsize.OnlyFull(t, "it runs a whole harness")
	u := &user{dev: harness.Shared(t), dir: t.TempDir(), guide: readFile(t, harness.Root(t), "docs/using", name+".md")}
	must(t, startMirror())
	u.team = strings.ToLower(t.Name())
	u.team = u.team[:min(len(u.team), 63)]
	must(t, ensure.ErrorOf(u.dev.Client.CreateTeam(harness.Context(t), client.TeamSpec{Name: u.team, Quota: quota})))
	u.env = append(slices.Clone(telemetryOff), "PATH="+harness.PythonBin(t, name)+":"+os.Getenv("PATH"))

	install := "pip install " + regexp.MustCompile(`(?m)^# Requires: (.*)$`).FindStringSubmatch(readFile(t, harness.Root(t), "scripts/harnesses", name+".txt"))[1]
	if !strings.Contains(u.guide, "\n"+install+"\n") {
		t.Errorf("the guide does not install what is tested: %s", install)
	}
	return u
}

// useRole gives the harness a new key.
func (u *user) useRole(t *testing.T, role client.Role) {
	t.Helper()
	key, err := u.dev.Client.CreateKey(harness.Context(t), client.CreateKeyRequest{Team: u.team, Role: role})
	must(t, err)
	u.env = append(u.env, "E2B_API_KEY="+key.Secret, "WARREN_API_KEY="+key.Secret)
	u.api, err = client.New(client.Config{Endpoint: u.dev.Endpoint, APIKey: key.Secret})
	must(t, err)
}

// startOnce starts an image as the guides advise, since its first start can take longer than an SDK waits.
func (u *user) startOnce(t *testing.T, image string) {
	t.Helper()
	harness.Eventually(t, func() error {
		sb, err := u.api.CreateSandbox(harness.Context(t), client.CreateSandboxRequest{Template: image})
		if err != nil {
			return err
		}
		return u.api.DeleteSandbox(harness.Context(t), sb.ID)
	})
}

// block returns the guide's one block of code that holds the text, without its `pip install` lines.
func (u *user) block(t *testing.T, text string) string {
	t.Helper()
	var found []string
	for _, m := range regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(u.guide, -1) {
		if strings.Contains(m[1], text) {
			found = append(found, regexp.MustCompile(`(?m)^pip install .*\n`).ReplaceAllString(m[1], ""))
		}
	}
	if len(found) != 1 {
		t.Fatalf("the guide has %d blocks with %q", len(found), text)
	}
	return found[0]
}

func (u *user) write(t *testing.T, name, content string) {
	t.Helper()
	must(t, os.WriteFile(filepath.Join(u.dir, name), []byte(content), 0o600))
}

// run runs a script in the user's directory. The script must leave no sandbox behind.
func (u *user) run(t *testing.T, script string, env ...string) harness.Result {
	t.Helper()
	cmd := u.dev.Command(t, "bash", "-euc", script)
	cmd.Dir, cmd.Env = u.dir, slices.Concat(cmd.Env, u.env, env)
	result := harness.Exec(t, cmd)
	left, err := u.api.Sandboxes(harness.Context(t), client.SandboxFilter{})
	must(t, err)
	for _, sb := range left.Items {
		t.Errorf("sandbox %s is left %s, with %v", sb.ID, sb.State, sb.Metadata)
		must(t, u.api.DeleteSandbox(harness.Context(t), sb.ID))
	}
	return result
}

// knownFailure is a check that fails by the harness's own doing.
type knownFailure struct {
	// shows is a part of the error, so that the check cannot fail for another cause unnoticed.
	shows, cause string
}

// runChecks runs a program of this directory, which prints "NAME ok" or "NAME ERROR" for each check.
func (u *user) runChecks(t *testing.T, program string, count int, known map[string]knownFailure) {
	t.Helper()
	outcomes := map[string]string{}
	for line := range strings.SplitSeq(u.run(t, fmt.Sprintf("python %q", filepath.Join(harness.Root(t), "e2e/harnesses", program))).OK(t), "\n") {
		name, outcome, _ := strings.Cut(line, " ")
		outcomes[name] = outcome
	}
	passed := 0
	for _, name := range slices.Sorted(maps.Keys(outcomes)) {
		switch failure, isKnown := known[name]; {
		case !isKnown && outcomes[name] == "ok":
			passed++
		case isKnown && strings.Contains(outcomes[name], failure.shows):
			t.Logf("%s fails, because %s", name, failure.cause)
		case isKnown:
			t.Errorf("%s: got %s, want a failure with %q", name, outcomes[name], failure.shows)
		default:
			t.Errorf("%s: %s", name, outcomes[name])
		}
	}
	if len(outcomes) != count || passed != count-len(known) {
		t.Errorf("%d of %d checks passed, want %d of %d", passed, len(outcomes), count-len(known), count)
	}
}

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(data)
}
