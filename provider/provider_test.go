package provider_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/hashicorp/terraform-plugin-framework/providerserver"
	"github.com/hashicorp/terraform-plugin-go/tfprotov6"
	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/provider"
)

// These tests cover what a working cluster does not do on request. The rest are in e2e.

// faultyAPI serves one template.
type faultyAPI struct {
	mu       sync.Mutex
	template client.Template
	builds   int
	// outcome is how the next builds end.
	outcome client.BuildStatus
	// down is a method that gets 503.
	down string
}

func (a *faultyAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var reply any = &a.template
	refuse := func(code int, message string) {
		w.WriteHeader(code)
		reply = client.Error{Code: code, Message: message}
	}
	switch {
	case r.Method == a.down:
		refuse(http.StatusServiceUnavailable, "no leader")
	case r.Method == http.MethodPost || r.Method == http.MethodPut:
		a.template.ID, a.template.Spec = "t1", client.TemplateSpec{}
		_ = json.NewDecoder(r.Body).Decode(&a.template.Spec)
		a.builds++
		a.template.Build = client.Build{ID: fmt.Sprint("b", a.builds), Status: a.outcome, Failure: "step 1 broke"}
		if a.outcome == client.BuildReady {
			a.template.ActiveBuildID = a.template.Build.ID
		}
	case a.template.ID == "":
		refuse(http.StatusNotFound, "no such template")
	case r.Method == http.MethodDelete:
		a.template = client.Template{}
	case strings.Contains(r.URL.Path, "/builds/"):
		reply = a.template.Build
	}
	_ = json.NewEncoder(w).Encode(reply)
}

// then returns a PreConfig that changes the API.
func (a *faultyAPI) then(change func()) func() {
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		change()
	}
}

func run(t *testing.T, api *faultyAPI, steps ...resource.TestStep) {
	t.Helper()
	server := httptest.NewServer(api)
	t.Cleanup(server.Close)
	runAt(t, server.URL, "e2b_00\n", steps...)
}

func runAt(t *testing.T, endpoint, key string, steps ...resource.TestStep) {
	t.Helper()
	cli, err := exec.LookPath("terraform")
	if err != nil {
		t.Skipf("`sudo make test` installs Terraform: %v", err)
	}
	t.Setenv("TF_ACC_TERRAFORM_PATH", cli)
	t.Setenv("TF_CLI_CONFIG_FILE", os.DevNull)
	t.Setenv("CHECKPOINT_DISABLE", "1")
	t.Setenv("WARREN_ENDPOINT", endpoint)
	t.Setenv("WARREN_API_KEY", key)
	resource.UnitTest(t, resource.TestCase{
		ProtoV6ProviderFactories: map[string]func() (tfprotov6.ProviderServer, error){
			"warren": providerserver.NewProtocol6WithError(provider.New(provider.Config{Version: "test"})),
		},
		Steps: steps,
	})
}

func template(lines ...string) string {
	return "resource \"warren_template\" \"t\" {\nname = \"t\"\n" + strings.Join(lines, "\n") + "\n}\n"
}

func plans(action plancheck.ResourceActionType) resource.ConfigPlanChecks {
	return resource.ConfigPlanChecks{PreApply: []plancheck.PlanCheck{plancheck.ExpectResourceAction("warren_template.t", action)}}
}

// says matches a diagnostic however Terraform wraps it.
func says(text string) *regexp.Regexp {
	return regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(text), " ", `\s+`))
}

func TestBadInputFailsThePlan(t *testing.T) {
	const pool = "resource \"warren_pool\" \"p\" {\nname = \"p\"\ntemplate_id = \"t\"\n"
	const policy = "resource \"warren_snapshot_policy\" \"s\" {\nname = \"s\"\n"
	var steps []resource.TestStep
	for config, want := range map[string]string{
		`resource "warren_template" "t" { name = "Web" }`:        "lowercase letters",
		template("cpu_count = 0"):                                "cpu_count value must be",
		template("run = [null]"):                                 "null value",
		template(`env = { "A=B" = "c" }`):                        `hold "="`,
		pool + "warm = 3\nmax_sandboxes = 2\n}":                  "at least sum of warm",
		pool + "deny_out = [\"10.0.0.0/33\"]\n}":                 "not an IPv4 address",
		pool + "allow_out = [\"https://a.test\"]\n}":             "must be a domain",
		policy + "max_age = \"7d\"\n}":                           `but is "7d"`,
		policy + "interval = \"-5m\"\n}":                         "at least a second",
		`provider "warren" { api_key = "" }` + "\n" + template(): "WARREN_API_KEY",
	} {
		steps = append(steps, resource.TestStep{Config: config, PlanOnly: true, ExpectError: says(want)})
	}
	unknown := "resource \"terraform_data\" \"d\" {}\n" + policy + "interval = terraform_data.d.id\n}\n" +
		`provider "warren" { endpoint = terraform_data.d.id }`
	run(t, &faultyAPI{}, append(steps, resource.TestStep{Config: unknown, PlanOnly: true, ExpectNonEmptyPlan: true})...)
}

func TestATemplateHasAnImageOrAParent(t *testing.T) {
	api := &faultyAPI{outcome: client.BuildReady}
	config := template(`image = "registry.test/app:1"`)
	run(t, api,
		resource.TestStep{Config: template(`image = "a:1"`, `from_template = "base"`), PlanOnly: true, ExpectError: says("cannot be specified when")},
		resource.TestStep{Config: config, Check: resource.TestCheckResourceAttr("warren_template.t", "image", "registry.test/app:1")},
		resource.TestStep{
			PreConfig: api.then(func() { api.template.Spec.Image = "registry.test/app:2" }),
			Config:    config, ConfigPlanChecks: plans(plancheck.ResourceActionUpdate),
		},
	)
}

func TestEmptyValuesAndOutagesAreNotDrift(t *testing.T) {
	api := &faultyAPI{outcome: client.BuildReady}
	config := template("run = []", "env = {}", `start_command = ""`)
	run(t, api,
		resource.TestStep{Config: config},
		resource.TestStep{PreConfig: api.then(func() { api.down = http.MethodGet }), Config: config, ExpectError: says("no leader")},
		resource.TestStep{PreConfig: api.then(func() { api.down = "" }), Config: config, PlanOnly: true},
	)
}

func TestFailedTemplateThatCannotBeRemovedIsReplacedLater(t *testing.T) {
	api := &faultyAPI{outcome: client.BuildFailed, down: http.MethodDelete}
	run(t, api,
		resource.TestStep{Config: template(), ExpectError: regexp.MustCompile(`(?s)step 1 broke.*could not be removed`)},
		resource.TestStep{
			PreConfig:        api.then(func() { api.outcome, api.down = client.BuildReady, "" }),
			Config:           template(),
			ConfigPlanChecks: plans(plancheck.ResourceActionReplace),
		},
	)
}

func TestBuildThatTimesOutIsRemoved(t *testing.T) {
	api := &faultyAPI{outcome: client.BuildRunning}
	run(t, api, resource.TestStep{Config: template(`timeouts { create = "2s" }`), ExpectError: says("did not finish within 2s")})
	api.then(func() {
		if api.template.ID != "" {
			t.Error("the template was left behind")
		}
	})()
}

func TestTemplateIsBuiltAgainIfNoBuildMatchesItsState(t *testing.T) {
	api := &faultyAPI{outcome: client.BuildReady}
	run(t, api,
		resource.TestStep{Config: template()},
		resource.TestStep{
			// Someone else built something different, and their build of this configuration may yet fail.
			PreConfig: api.then(func() {
				api.template.ActiveBuildID = "theirs"
				api.template.Build = client.Build{ID: "pending", Status: client.BuildRunning}
			}),
			Config:           template(),
			ConfigPlanChecks: plans(plancheck.ResourceActionUpdate),
			Check:            resource.TestCheckResourceAttr("warren_template.t", "build_id", "b2"),
		},
	)
}
