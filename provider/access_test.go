package provider_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"
	"github.com/hashicorp/terraform-plugin-testing/terraform"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
)

// controlPlane starts a real one. Teams, keys and logins need no host.
func controlPlane(t *testing.T) client.Config {
	dir := t.TempDir()
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() {
		done <- controlplane.Run(ctx, controlplane.Config{DataDir: dir, Listen: "127.0.0.1:0", ClusterListen: "127.0.0.1:0", Logger: slog.New(slog.DiscardHandler)})
	}()
	t.Cleanup(func() { cancel(); <-done })
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		var at struct{ API string }
		if data, err := os.ReadFile(filepath.Join(dir, "addresses.json")); err == nil && json.Unmarshal(data, &at) == nil {
			return client.Config{Endpoint: at.API, APIKey: strings.TrimSpace(string(ensure.Value(os.ReadFile(filepath.Join(dir, "admin.key")))))}
		}
	}
	t.Fatal("the control plane did not start")
	return client.Config{}
}

func actions(want map[string]plancheck.ResourceActionType) (checks resource.ConfigPlanChecks) {
	for address, action := range want {
		checks.PreApply = append(checks.PreApply, plancheck.ExpectResourceAction(address, action))
	}
	return checks
}

func TestTeamsKeysAndLoginsThroughTheirLives(t *testing.T) {
	cfg, ctx := controlPlane(t), t.Context()
	api := ensure.Value(client.New(cfg))
	const team, key, login = "warren_team.t", "warren_api_key.k", "warren_registry_credentials.r"
	config := func(name, role string, version int) string {
		return fmt.Sprintf(`
resource "warren_team" "t" {
  name          = %q
  max_sandboxes = %d
  max_disk_mb   = %[2]d
}
resource "warren_api_key" "k" {
  name = "ci"
  team = warren_team.t.id
  role = %q
}
resource "warren_registry_credentials" "r" {
  host                = "%[1]s.test"
  username            = "robot"
  password_wo         = "hush-%[2]d"
  password_wo_version = %[2]d
}`, name, version, role)
	}
	var sent time.Time
	holds := func(name string, role client.Role, version int) resource.TestCheckFunc {
		return func(s *terraform.State) error {
			holder := cfg
			holder.APIKey = s.RootModule().Resources[key].Primary.Attributes["secret"]
			me, logins := ensure.Value(ensure.Value(client.New(holder)).WhoAmI(ctx)), ensure.Value(api.Registries(ctx))
			if me.Team != name || me.Role != role || ensure.Value(api.Team(ctx, name)).Spec.Quota != (client.Resources{Sandboxes: version, DiskMB: version}) ||
				len(ensure.Value(api.Keys(ctx, name))) != 1 ||
				len(logins) != 1 || !logins[0].UpdatedAt.After(sent) || strings.Contains(fmt.Sprint(s.RootModule().Resources[login].Primary.Attributes), "hush") {
				return fmt.Errorf("the key is %+v, and the logins are %+v", me, logins)
			}
			sent = logins[0].UpdatedAt
			return nil
		}
	}
	imports := func(address string, ignore ...string) resource.TestStep {
		return resource.TestStep{ResourceName: address, ImportState: true, ImportStateVerify: true, ImportStateVerifyIgnore: ignore}
	}
	type want = map[string]plancheck.ResourceActionType
	const create, update, replace = plancheck.ResourceActionCreate, plancheck.ResourceActionUpdate, plancheck.ResourceActionReplace
	runAt(t, cfg.Endpoint, cfg.APIKey,
		resource.TestStep{Config: config("ml", "root", 1), PlanOnly: true, ExpectError: says("must be one of")},
		resource.TestStep{Config: config("ml", "user", 1), Check: holds("ml", "user", 1)},
		imports(team), imports(key, "secret"), imports(login, "password_wo_version"),
		resource.TestStep{Config: config("ml", "operator", 2), ConfigPlanChecks: actions(want{team: update, key: replace, login: update}), Check: holds("ml", "operator", 2)},
		resource.TestStep{Config: config("rl", "operator", 2), ConfigPlanChecks: actions(want{team: replace, key: replace, login: replace}), Check: holds("rl", "operator", 2)},
		resource.TestStep{
			PreConfig: func() { ensure.Value(0, errors.Join(api.DeleteTeam(ctx, "rl"), api.DeleteRegistry(ctx, "rl.test"))) },
			Config:    config("rl", "operator", 2), ConfigPlanChecks: actions(want{team: create, key: create, login: create}), Check: holds("rl", "operator", 2),
		},
	)
	if teams, logins := ensure.Value(api.Teams(ctx)), ensure.Value(api.Registries(ctx)); len(teams) != 1 || len(logins) != 0 {
		t.Errorf("after the destroy there are %+v and %+v", teams, logins)
	}
}
