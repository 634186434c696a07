package controlplane_test

import (
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/hashicorp/terraform-plugin-framework/providerserver"
	"github.com/hashicorp/terraform-plugin-go/tfprotov6"
	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"
	"github.com/hashicorp/terraform-plugin-testing/terraform"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/provider" //nolint:depguard // only tests in this tree can have simulated hosts
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

// onBothCLIs runs the steps that test returns against a cluster of their own, and destroys what is
// left. Each step must leave an empty plan.
func onBothCLIs(t *testing.T, test func(c *cluster, cli string) resource.TestCase) {
	for _, cli := range []string{"terraform", "tofu"} {
		t.Run(cli, func(t *testing.T) {
			if cli == "tofu" {
				testsize.OnlyFull(t, "it repeats the test on OpenTofu")
			}
			path, err := exec.LookPath(cli)
			if err != nil {
				t.Skipf("`sudo make test-full` installs it: %v", err)
			}
			// The variables rule out running in parallel, as startCluster does.
			c := &cluster{t: t, ctx: t.Context(), dir: t.TempDir(), store: &simhost.Store{}, http: &http.Client{Transport: &http.Transport{}}}
			c.start()
			t.Cleanup(c.stop)
			c.host = c.join(simhost.Config{Labels: map[string]string{"zone": "a"}})
			c.awaitHealth()
			t.Setenv("TF_ACC_TERRAFORM_PATH", path)
			t.Setenv("TF_CLI_CONFIG_FILE", os.DevNull)
			t.Setenv("CHECKPOINT_DISABLE", "1")
			if cli == "tofu" {
				t.Setenv("TF_ACC_PROVIDER_HOST", "registry.opentofu.org")
				t.Setenv("TF_ACC_PROVIDER_NAMESPACE", "hashicorp")
			}
			t.Setenv("WARREN_ENDPOINT", c.endpoint)
			t.Setenv("WARREN_API_KEY", `"`+c.key+"\"\r") // as an environment file may leave it
			tc := test(c, cli)
			tc.ProtoV6ProviderFactories = map[string]func() (tfprotov6.ProviderServer, error){
				"warren": providerserver.NewProtocol6WithError(provider.New(provider.Config{Version: "test"})),
				// Aliases would share one server here, and so one key.
				"second": providerserver.NewProtocol6WithError(provider.New(provider.Config{Version: "test"})),
			}
			resource.UnitTest(t, tc)
		})
	}
}

// everyResource takes a version, which changes each resource, and a directory with a build's context.
const everyResource = `
resource "warren_template" "it" {
  name       = "web"
  dockerfile = "FROM template:base\nRUN v%[1]d\nCOPY . /app\n"
  context    = %[2]q
}
resource "warren_snapshot_policy" "it" {
  name      = "web"
  interval  = "1h"
  keep_last = %[1]d
}
resource "warren_pool" "it" {
  name               = "web"
  template_id        = warren_template.it.id
  snapshot_policy_id = warren_snapshot_policy.it.id
  warm               = %[1]d
}
resource "warren_volume" "it" {
  name    = "data"
  size_mb = %[1]d00
}
resource "warren_team" "it" {
  name          = "ml"
  max_sandboxes = %[1]d
}
resource "warren_api_key" "it" {
  name = "ci-%[1]d"
  team = warren_team.it.id
  role = "user"
}
resource "warren_secret" "it" {
  name             = "key"
  value_wo         = "hush-%[1]d"
  value_wo_version = %[1]d
}
resource "warren_registry_credentials" "it" {
  host                = "registry.test"
  username            = "robot"
  password_wo         = "hush-%[1]d"
  password_wo_version = %[1]d
}`

func TestTerraformTakesEveryResourceThroughItsLife(t *testing.T) {
	var addresses []string
	for _, m := range regexp.MustCompile(`resource "(\w+)"`).FindAllStringSubmatch(everyResource, -1) {
		addresses = append(addresses, m[1]+".it")
	}
	if all := provider.New(provider.Config{}).Resources(t.Context()); len(all) != len(addresses) {
		t.Errorf("the provider has %d resources, and this test %d", len(all), len(addresses))
	}
	const key = "warren_api_key.it"
	plans := func(action plancheck.ResourceActionType, except map[string]plancheck.ResourceActionType) (checks resource.ConfigPlanChecks) {
		for _, address := range addresses {
			want, ok := except[address]
			if !ok {
				want = action
			}
			checks.PreApply = append(checks.PreApply, plancheck.ExpectResourceAction(address, want))
		}
		return checks
	}

	onBothCLIs(t, func(c *cluster, cli string) resource.TestCase {
		t, files, work := c.t, c.t.TempDir(), c.t.TempDir()
		config := func(version int) string { return fmt.Sprintf(everyResource, version, files) }
		write := func(word string) { check(t, os.WriteFile(filepath.Join(files, "word"), []byte(word), 0o600)) }
		holds := func(version int) resource.TestCheckFunc {
			return func(*terraform.State) error {
				c.awaitWarm(version)
				got := fmt.Sprintln(must(c.SnapshotPolicy(c.ctx, "web")).Spec.KeepLast, must(c.Volume(c.ctx, "data")).Spec.SizeMB/100,
					must(c.Team(c.ctx, "ml")).Spec.Quota.Sandboxes, must(c.Keys(c.ctx, "ml"))[0].Name, len(must(c.Registries(c.ctx))))
				if want := fmt.Sprintf("%d %[1]d %[1]d ci-%[1]d 1\n", version); got != want {
					return fmt.Errorf("the cluster has %q, want %q", got, want)
				}
				return noSecretIn(work, "hush")
			}
		}
		var stopCreating func() (created int)
		var before string
		disk := func() string {
			sb := c.create("web")
			defer func() { check(t, c.DeleteSandbox(c.ctx, sb.ID)) }()
			return c.guest(sb).Disk
		}

		write("one")
		steps := []resource.TestStep{
			{Config: config(1), Check: holds(1)},
			{Config: config(2), Check: holds(2), ConfigPlanChecks: plans(plancheck.ResourceActionUpdate, map[string]plancheck.ResourceActionType{key: plancheck.ResourceActionReplace})},
			{
				// A changed file builds anew, and the pool rolls under callers who never stop.
				PreConfig: func() {
					before = disk()
					write("two")
					stopCreating = c.keepCreating("web")
				},
				Config:           config(2),
				ConfigPlanChecks: plans(plancheck.ResourceActionNoop, map[string]plancheck.ResourceActionType{"warren_template.it": plancheck.ResourceActionUpdate}),
				Check: func(*terraform.State) error {
					if created, after := stopCreating(), disk(); created == 0 || after == before {
						return fmt.Errorf("%d sandboxes were created meanwhile, and the disk went from %.40q to %.40q", created, before, after)
					}
					return nil
				},
			},
		}
		// These are known only to the configuration, or only at creation.
		unread := []string{"context", "secret", "password_wo_version", "value_wo_version"}
		for _, address := range addresses {
			steps = append(steps, resource.TestStep{ResourceName: address, ImportState: true, ImportStateVerify: true, ImportStateVerifyIgnore: unread})
			if cli == "terraform" && testsize.Full() { // OpenTofu 1.11 has no identities
				steps = append(steps, resource.TestStep{
					ResourceName: address, ImportState: true, ImportStateKind: resource.ImportBlockWithResourceIdentity,
					ExpectNonEmptyPlan: address == "warren_template.it" || address == "warren_registry_credentials.it" || address == "warren_secret.it",
				})
			}
		}
		steps = append(steps,
			resource.TestStep{Taint: addresses, Config: config(2), Check: holds(2), ConfigPlanChecks: plans(plancheck.ResourceActionReplace, nil)},
			resource.TestStep{
				PreConfig: func() {
					check(t, c.DeletePool(c.ctx, "web"))
					check(t, c.DeleteTemplate(c.ctx, "web"))
					check(t, c.DeleteSnapshotPolicy(c.ctx, "web"))
					check(t, c.DeleteVolume(c.ctx, "data"))
					check(t, c.DeleteTeam(c.ctx, "ml"))
					check(t, c.DeleteSecret(c.ctx, "key"))
					check(t, c.DeleteRegistry(c.ctx, "registry.test"))
				},
				Config: config(2), Check: holds(2), ConfigPlanChecks: plans(plancheck.ResourceActionCreate, nil),
			},
		)
		return resource.TestCase{WorkingDir: work, Steps: steps, CheckDestroy: func(*terraform.State) error {
			left := fmt.Sprint(len(must(c.Templates(c.ctx))), len(must(c.Teams(c.ctx))),
				must(c.Pools(c.ctx)), must(c.SnapshotPolicies(c.ctx)), must(c.Volumes(c.ctx)), must(c.Registries(c.ctx)))
			if left != "1 1 [] [] [] []" { // base, and the team default
				return fmt.Errorf("the destroy left %s", left)
			}
			return nil
		}}
	})
}

// keepCreating creates and deletes sandboxes until stop is called. No create may fail.
func (c *cluster) keepCreating(template string) (stop func() (created int)) {
	ctx, cancel := context.WithCancel(c.ctx)
	var wg sync.WaitGroup
	var created int
	wg.Go(func() {
		for ; ctx.Err() == nil; created++ {
			sb, err := c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: template})
			if err == nil {
				err = c.DeleteSandbox(c.ctx, sb.ID)
			}
			if err != nil {
				c.t.Errorf("after %d sandboxes: %v", created, err)
				return
			}
		}
	})
	c.t.Cleanup(wg.Wait)
	return func() int { cancel(); wg.Wait(); return created }
}

// noSecretIn reads the state files themselves, with their private parts and backups.
func noSecretIn(dir, secret string) error {
	read := 0
	err := filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if err == nil && strings.Contains(filepath.Base(path), ".tfstate") {
			if read++; strings.Contains(string(must(os.ReadFile(path))), secret) {
				return fmt.Errorf("%s holds a write-only secret", path)
			}
		}
		return err
	})
	if err == nil && read == 0 {
		return fmt.Errorf("there is no state in %s", dir)
	}
	return err
}

func TestTerraformReadsWhatItDoesNotManage(t *testing.T) {
	onBothCLIs(t, func(c *cluster, _ string) resource.TestCase {
		pool, sb := c.pool(client.PoolSpec{Warm: 1}), c.create("base")
		template, snapshot := must(c.Template(c.ctx, "web")), c.snapshot(sb.ID, "good")
		other := c.join(simhost.Config{Labels: hostrpc.RateLimits{NetworkMbps: 1, DiskMiBps: 1, DiskIOPS: 1}.AddLabels(hostrpc.Labels{"zone": "b"})})
		c.build(client.TemplateSpec{Name: "parent", RateLimits: client.RateLimits{MaxNetworkMbps: 100}})
		limited := c.build(client.TemplateSpec{Name: "limited", FromTemplate: "parent", RateLimits: client.RateLimits{MaxDiskIOPS: 900}})
		must(c.CreatePool(c.ctx, client.PoolSpec{Name: "limited", TemplateID: limited.ID, RateLimits: client.RateLimits{MaxDiskMBPerSecond: 7}}))
		has := resource.TestCheckResourceAttr
		return resource.TestCase{Steps: []resource.TestStep{
			{Config: `data "warren_pool" "it" {}`, ExpectError: regexp.MustCompile(`one \(and only one\)`)},
			{Config: `data "warren_template" "it" { name = "absent" }`, ExpectError: regexp.MustCompile("warren template list")},
			{
				Config: `
data "warren_pool" "it" { name = "web" }
data "warren_template" "it" { id = data.warren_pool.it.template_id }
data "warren_pool" "limited" { name = "limited" }
data "warren_template" "limited" { name = "limited" }
data "warren_snapshot" "it" { name = "good" }
data "warren_hosts" "all" {}
data "warren_hosts" "b" { labels = { zone = "b" } }
data "warren_hosts" "none" { labels = { rack = "" } }`,
				Check: resource.ComposeAggregateTestCheckFunc(
					has("data.warren_pool.it", "id", pool.ID), has("data.warren_pool.it", "ready", "1"),
					has("data.warren_template.it", "name", "web"), has("data.warren_template.it", "build_id", template.ActiveBuildID),
					has("data.warren_template.it", "memory_mb", fmt.Sprint(template.Effective.MemoryMB)),
					has("data.warren_template.limited", "max_network_mbps", "100"), has("data.warren_template.limited", "max_disk_iops", "900"),
					has("data.warren_pool.limited", "max_disk_mb_per_second", "7"), has("data.warren_pool.limited", "max_disk_iops", "0"),
					has("data.warren_snapshot.it", "id", snapshot.ID), has("data.warren_snapshot.it", "sandbox_id", sb.ID),
					has("data.warren_hosts.all", "hosts.#", "2"), has("data.warren_hosts.none", "hosts.#", "0"),
					has("data.warren_hosts.b", "hosts.#", "1"), has("data.warren_hosts.b", "hosts.0.id", other.ID()),
				),
			},
		}}
	})
}

// onlyOpens passes a plan that does nothing but open ephemeral resources.
type onlyOpens struct{}

func (onlyOpens) CheckPlan(_ context.Context, req plancheck.CheckPlanRequest, resp *plancheck.CheckPlanResponse) {
	for _, rc := range req.Plan.ResourceChanges {
		if actions := rc.Change.Actions; !actions.NoOp() && (rc.Mode != "ephemeral" || fmt.Sprint(actions) != "[open]") {
			resp.Error = fmt.Errorf("the plan has %v for %s", actions, rc.Address)
		}
	}
}

func TestTerraformEphemeralKeyActsForAnotherTeamAndIsRevoked(t *testing.T) {
	onBothCLIs(t, func(c *cluster, cli string) resource.TestCase {
		// Before 1.12, OpenTofu lists each ephemeral resource in a plan's JSON, with the action "open".
		// The test framework takes any action for a change, though `tofu plan` reports none.
		listsOpens := cli == "tofu" && strings.HasPrefix(string(must(exec.Command(cli, "version").Output())), "OpenTofu v1.11.")
		noChange, work := []plancheck.PlanCheck{onlyOpens{}}, c.t.TempDir()
		return resource.TestCase{WorkingDir: work, Steps: []resource.TestStep{{
			Config: `
resource "warren_team" "t" { name = "ml" }
ephemeral "warren_api_key" "k" {
  team = warren_team.t.id
  role = "operator"
}
provider "second" {
  api_key = ephemeral.warren_api_key.k.secret
}
resource "warren_snapshot_policy" "p" {
  provider = second
  name     = "theirs"
}`,
			ExpectNonEmptyPlan: listsOpens,
			ConfigPlanChecks:   resource.ConfigPlanChecks{PostApplyPreRefresh: noChange, PostApplyPostRefresh: noChange},
			Check: func(*terraform.State) error {
				keys, log := must(c.Keys(c.ctx, "ml")), must(c.Audit(c.ctx, client.AuditFilter{Team: "ml"})).Items
				if len(keys) != 0 || len(log) != 1 || log[0].Path != "/warren/v1/snapshot-policies" {
					return fmt.Errorf("the team has the keys %+v, and has done %+v", keys, log)
				}
				return noSecretIn(work, "e2b_")
			},
		}}}
	})
}
