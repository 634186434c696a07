package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/hashicorp/terraform-plugin-framework/providerserver"
	"github.com/hashicorp/terraform-plugin-go/tfprotov6"
	"github.com/hashicorp/terraform-plugin-testing/compare"
	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"
	"github.com/hashicorp/terraform-plugin-testing/statecheck"
	"github.com/hashicorp/terraform-plugin-testing/terraform"
	"github.com/hashicorp/terraform-plugin-testing/tfjsonpath"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/provider"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// terraformCLI is findTerraform for a test that the lab leaves out.
func terraformCLI(t *testing.T) string {
	t.Helper()
	if harness.Lab() {
		t.Skip("the provider is the same on every VMM, and Terraform is slow under nested emulation")
	}
	return findTerraform(t)
}

// findTerraform returns the program to test with. TF_ACC_TERRAFORM_PATH can name OpenTofu.
func findTerraform(t *testing.T) string {
	t.Helper()
	path, err := exec.LookPath(cmp.Or(os.Getenv("TF_ACC_TERRAFORM_PATH"), "terraform"))
	if err != nil {
		lacksTool(t, "`sudo make test` installs Terraform: %v", err)
	}
	return path
}

// terraformCluster returns the shared instance, and points the provider at it.
func terraformCluster(t *testing.T) *harness.Dev {
	t.Helper()
	t.Setenv("TF_ACC_TERRAFORM_PATH", terraformCLI(t))
	t.Setenv("TF_CLI_CONFIG_FILE", os.DevNull)
	d := harness.Shared(t)
	t.Setenv("WARREN_ENDPOINT", d.Endpoint)
	t.Setenv("WARREN_API_KEY", d.APIKey)
	return d
}

// terraformSteps runs the steps, each of which must leave an empty plan, and destroys what is left.
func terraformSteps(t *testing.T, destroyed func() error, steps ...resource.TestStep) {
	t.Helper()
	resource.UnitTest(t, resource.TestCase{
		ProtoV6ProviderFactories: map[string]func() (tfprotov6.ProviderServer, error){
			"warren": providerserver.NewProtocol6WithError(provider.New(provider.Config{Version: "test"})),
		},
		CheckDestroy: func(*terraform.State) error { return destroyed() },
		Steps:        steps,
	})
}

func terraformPlans(address string, action plancheck.ResourceActionType) resource.ConfigPlanChecks {
	return resource.ConfigPlanChecks{PreApply: []plancheck.PlanCheck{plancheck.ExpectResourceAction(address, action)}}
}

// terraformGone returns nil if a read found nothing.
func terraformGone[T any](object T, err error) error {
	if errors.Is(err, client.ErrNotFound) {
		return nil
	}
	return errors.Join(fmt.Errorf("%+v was left behind", object), err)
}

func TestTerraformTemplateLifeCycle(t *testing.T) {
	testsize.OnlyFull(t, "it builds several templates")
	d := terraformCluster(t)
	const address = "warren_template.t"
	config := func(name, step string) string {
		return fmt.Sprintf(`resource "warren_template" "t" {
			name      = %q
			cpu_count = 1
			memory_mb = 256
			env       = { WORD = "it's $HOME" }
			run       = [%q]
		}`, name, step)
	}
	const first, second, failing = `echo "1 $WORD" > ~/built`, `echo "2 $WORD" > ~/built`, "echo out of $((6*7)) gizmos >&2; exit 3"
	sandboxHas := func(name, want string) resource.TestCheckFunc {
		return func(*terraform.State) error {
			sb := d.Create(t, client.CreateSandboxRequest{Template: name})
			defer sb.Delete(t)
			if got := sb.Sh(t, "cat ~/built"); got != want || sb.MemoryMB != 256 {
				return fmt.Errorf("a sandbox has %q and %d MiB, want %q and 256", got, sb.MemoryMB, want)
			}
			return nil
		}
	}
	sameID, sameBuild, newBuild := statecheck.CompareValue(compare.ValuesSame()),
		statecheck.CompareValue(compare.ValuesSame()), statecheck.CompareValue(compare.ValuesDiffer())
	id, build := tfjsonpath.New("id"), tfjsonpath.New("build_id")

	terraformSteps(t, func() error { return terraformGone(d.Client.Template(harness.Context(t), "tf-renamed")) },
		resource.TestStep{
			Config: config("tf-template", first),
			Check:  sandboxHas("tf-template", "1 it's $HOME"),
			ConfigStateChecks: []statecheck.StateCheck{
				sameID.AddStateValue(address, id), sameBuild.AddStateValue(address, build), newBuild.AddStateValue(address, build),
			},
		},
		resource.TestStep{ResourceName: address, ImportState: true, ImportStateId: "tf-template", ImportStateVerify: true},
		resource.TestStep{ResourceName: address, ImportState: true, ImportStateKind: resource.ImportBlockWithResourceIdentity},
		resource.TestStep{
			Config:            config("tf-renamed", first),
			ConfigStateChecks: []statecheck.StateCheck{sameBuild.AddStateValue(address, build)},
		},
		// A failed update stays in the plan, and the old configuration still describes the template.
		resource.TestStep{Config: config("tf-renamed", failing), ExpectError: regexp.MustCompile("out of 42 gizmos")},
		resource.TestStep{Config: config("tf-renamed", failing), PlanOnly: true, ExpectNonEmptyPlan: true},
		resource.TestStep{
			Config:           config("tf-renamed", first),
			ConfigPlanChecks: terraformPlans(address, plancheck.ResourceActionNoop),
			Check:            sandboxHas("tf-renamed", "1 it's $HOME"),
		},
		resource.TestStep{
			Config:            config("tf-renamed", second),
			ConfigPlanChecks:  terraformPlans(address, plancheck.ResourceActionUpdate),
			Check:             sandboxHas("tf-renamed", "2 it's $HOME"),
			ConfigStateChecks: []statecheck.StateCheck{sameID.AddStateValue(address, id), newBuild.AddStateValue(address, build)},
		},
		resource.TestStep{
			PreConfig:          func() { must(t, d.Client.DeleteTemplate(harness.Context(t), "tf-renamed")) },
			RefreshState:       true,
			ExpectNonEmptyPlan: true,
			RefreshPlanChecks:  resource.RefreshPlanChecks{PostRefresh: terraformPlans(address, plancheck.ResourceActionCreate).PreApply},
		},
	)
}

func TestTerraformPoolAndPolicyLifeCycle(t *testing.T) {
	testsize.OnlyFull(t, "it runs Terraform many times")
	d := terraformCluster(t)
	base, err := d.Client.Template(harness.Context(t), "base")
	must(t, err)
	const pool, policy = "warren_pool.p", "warren_snapshot_policy.s"
	config := func(warm int, rules string) string {
		return fmt.Sprintf(`
			resource "warren_snapshot_policy" "s" {
				name = "tf-policy"
				%s
			}
			resource "warren_pool" "p" {
				name               = "tf-pool"
				template_id        = %q
				warm               = %d
				max_sandboxes      = 5
				snapshot_policy_id = warren_snapshot_policy.s.id
				deny_out           = ["0.0.0.0/0"]
				allow_out          = ["example.com", "*.example.com", "198.51.100.0/24"]
			}`, rules, base.ID, warm)
	}
	const allRules = "interval = \"300s\"\nkeep_last = 3\nmax_age = \"24h\"\npause_after_idle = \"2m\"\nwait_durable = true"
	serverHas := func(warm int, want client.SnapshotPolicySpec) resource.TestCheckFunc {
		return func(*terraform.State) error {
			d.AwaitPool(t, "tf-pool", client.PoolStatus{Ready: warm})
			want.Name, want.OnHostLoss = "tf-policy", "end"
			got, err := d.Client.SnapshotPolicy(harness.Context(t), "tf-policy")
			if err == nil && got.Spec != want {
				err = fmt.Errorf("the policy is %+v, want %+v", got.Spec, want)
			}
			return err
		}
	}
	destroyed := func() error {
		ctx := harness.Context(t)
		return errors.Join(terraformGone(d.Client.Pool(ctx, "tf-pool")), terraformGone(d.Client.SnapshotPolicy(ctx, "tf-policy")))
	}

	terraformSteps(t, destroyed,
		resource.TestStep{Config: config(0, `interval = "5m"`), Check: serverHas(0, client.SnapshotPolicySpec{Interval: "5m"})},
		resource.TestStep{Config: config(0, `interval = "300s"`), PlanOnly: true},
		resource.TestStep{Config: config(0, "interval = \"5m\"\nwait_durable = false"), Check: serverHas(0, client.SnapshotPolicySpec{Interval: "5m", QuickPause: true})},
		resource.TestStep{
			Config:           config(1, allRules),
			ConfigPlanChecks: terraformPlans(pool, plancheck.ResourceActionUpdate),
			Check: serverHas(1, client.SnapshotPolicySpec{
				Interval: "5m", KeepLast: 3, MaxAge: "24h", PauseAfterIdle: "2m", WaitDurable: true,
			}),
		},
		resource.TestStep{ResourceName: pool, ImportState: true, ImportStateVerify: true},
		resource.TestStep{ResourceName: policy, ImportState: true, ImportStateVerify: true},
		resource.TestStep{
			PreConfig: func() {
				_, err := d.Client.UpdatePool(harness.Context(t), "tf-pool", client.PoolSpec{Name: "tf-drifted", TemplateID: base.ID})
				must(t, err)
			},
			Config:           config(1, ""),
			ConfigPlanChecks: terraformPlans(pool, plancheck.ResourceActionUpdate),
			Check:            serverHas(1, client.SnapshotPolicySpec{}),
		},
		resource.TestStep{
			PreConfig: func() {
				ctx := harness.Context(t)
				must(t, d.Client.DeletePool(ctx, "tf-pool"))
				must(t, d.Client.DeleteSnapshotPolicy(ctx, "tf-policy"))
			},
			Config:           config(0, ""),
			ConfigPlanChecks: terraformPlans(policy, plancheck.ResourceActionCreate),
			Check:            serverHas(0, client.SnapshotPolicySpec{}),
		},
	)
}

// terraformDir is a working directory in which Terraform runs the built provider, as it does for a user.
type terraformDir struct {
	dev      *harness.Dev
	cli, dir string
}

func newTerraformDir(t *testing.T, config string) terraformDir {
	t.Helper()
	return newTerraformDirFor(t, terraformCLI(t), config)
}

func newTerraformDirFor(t *testing.T, cli, config string) terraformDir {
	t.Helper()
	tf := terraformDir{cli: cli, dev: harness.Shared(t), dir: t.TempDir()}
	plugins := filepath.Dir(harness.Bin(t, "terraform-provider-warren"))
	settings := harness.Exec(t, exec.Command(filepath.Join(harness.Root(t), "scripts", "terraformrc.sh"), plugins)).OK(t)
	for name, text := range map[string]string{"main.tf": config, "terraformrc": settings} {
		must(t, os.WriteFile(filepath.Join(tf.dir, name), []byte(text), 0o600))
	}
	return tf
}

func (tf terraformDir) run(t *testing.T, args ...string) harness.Result {
	t.Helper()
	cmd := tf.dev.Command(t, tf.cli, args...)
	cmd.Dir = tf.dir
	cmd.Env = append(cmd.Env, "TF_CLI_CONFIG_FILE="+filepath.Join(tf.dir, "terraformrc"), "TF_CLI_ARGS=-no-color", "TF_INPUT=0")
	return harness.Exec(t, cmd)
}

func TestTerraformFailingStepFailsTheApplyAndLeavesNothing(t *testing.T) {
	tf := newTerraformDir(t, `
		terraform {
			required_providers {
				warren = { source = "warren-vm/warren" }
			}
		}
		resource "warren_template" "t" {
			name      = "tf-failing"
			memory_mb = 256
			run       = ["true", "echo out of $((6*7)) gizmos; exit 3"]
		}`)
	if got := tf.run(t, "apply", "-auto-approve"); got.Code != 1 || !regexp.MustCompile("out of 42 gizmos").MatchString(got.Stderr) {
		t.Errorf("the apply exited with %d and without the step's output:\n%s", got.Code, got.Stderr)
	}
	if state := tf.run(t, "state", "list").OK(t); state != "" {
		t.Errorf("the state holds %s", state)
	}
	if err := terraformGone(tf.dev.Client.Template(harness.Context(t), "tf-failing")); err != nil {
		t.Error(err)
	}
}
