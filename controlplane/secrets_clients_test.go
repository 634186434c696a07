package controlplane_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/terraform"

	"github.com/warren-vm/warren/cli" //nolint:depguard // only tests in this tree can have simulated hosts
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestThePublishedSDKsManageSecrets(t *testing.T) {
	testsize.OnlyFull(t, "the SDKs take seconds to load")
	for program, interpreter := range map[string]string{"secret_api.py": "../.tools/venv/bin/python", "secret_api.ts": "../.tools/bin/node"} {
		t.Run(program, func(t *testing.T) {
			if _, err := os.Stat(interpreter); err != nil {
				t.Skipf("`sudo make deps` installs it: %v", err)
			}
			c := startCluster(t)
			cmd := exec.CommandContext(c.ctx, interpreter, filepath.Join("../e2e/sdk", program))
			cmd.Env = []string{"E2B_API_URL=" + c.endpoint, "E2B_SANDBOX_URL=" + c.endpoint, "E2B_DOMAIN=warren.test", "E2B_API_KEY=" + c.newKey("default", user).Secret}
			if out, err := cmd.CombinedOutput(); err != nil || !strings.HasSuffix(string(out), "done\n") {
				t.Errorf("%v\n%s", err, out)
			}
		})
	}
}

func TestTheCLITakesValuesOnlyFromInputAndFiles(t *testing.T) {
	c, h := startWithProxy(t)
	warren := func(want int, stdin string, args ...string) string {
		t.Helper()
		var out strings.Builder
		code := cli.Run(c.ctx, append([]string{"--endpoint", c.endpoint, "--api-key", c.key}, args...), strings.NewReader(stdin), &out, &out)
		if code != want || strings.Contains(out.String(), "hush") {
			t.Errorf("%q exits with %d: %s", args, code, &out)
		}
		return strings.TrimSpace(out.String())
	}
	warren(2, "", "secret", "set", "key", "hush")
	warren(2, "", "secret", "set", "key=hush")
	warren(1, "\n", "secret", "set", "key")
	warren(1, "hush\nmore\n", "secret", "set", "key")
	placeholder := warren(0, "hush-1\n", "secret", "set", "key", "--domain", "api.test")
	sb := c.get(warren(0, "hush-proxy\n", "start", "--header", "api.test=Authorization: Bearer "+placeholder,
		"--proxy", "proxy.test:1080", "--proxy-username", "u", "--proxy-password-file", "-"))
	h.wantSends(sb, "api.test", "Authorization", "Bearer hush-1")
	if got := must(h.fresh(sb.ID, c.guest(sb).Egress.Forwarding.Proxy.Password)).Value; got != "hush-proxy" {
		t.Errorf("the proxy's password is %q", got)
	}

	file := filepath.Join(t.TempDir(), "value")
	check(t, os.WriteFile(file, []byte("hush-2\r\n"), 0o600))
	warren(0, "", "secret", "set", "key", "--file", file)
	h.wantSends(sb, "api.test", "Authorization", "Bearer hush-2")
	elsewhere := []string{"egress", sb.ID, "--header", "other.test=X-Key:" + placeholder}
	warren(1, "", elsewhere...)
	warren(0, "", "secret", "bind", "key", "other.test", "--header", "x-key")
	warren(0, "", elsewhere...)
	h.wantSends(sb, "other.test", "X-Key", "hush-2")
	if warren(0, "", "secret", "unbind", "key"); strings.Contains(warren(0, "", "secret", "list"), ".test") {
		t.Error("the secret is still bound")
	}
	warren(1, "", "egress", sb.ID)
	warren(1, "", "egress", sb.ID, "--proxy-tls")
	warren(1, "", "egress", sb.ID, "--header", "Authorization: hush")
	warren(0, "", "egress", sb.ID, "--clear")
	c.wantEgress("after --clear", sb, hostrpc.Egress{})
	warren(0, "", "secret", "delete", "key")
	warren(1, "", "secret", "get", "key")
}

func TestTerraformGivesAPoolASecretAndAProxy(t *testing.T) {
	testsize.OnlyFull(t, "it applies four times")
	const config = `
resource "warren_template" "it" {
  name = "web"
}
resource "warren_secret" "it" {
  name             = "key"
  value_wo         = "hush-%[1]d"
  value_wo_version = %[1]d
  %[2]s
}
resource "warren_pool" "it" {
  name        = "web"
  template_id = warren_template.it.id
  %[3]s
}`
	rules := func(version int) string {
		return fmt.Sprintf(`headers = { "api.test" = { authorization = "Bearer ${warren_secret.it.placeholder}" }, "open.test" = {} }
  proxy = { address = "proxy.test:1080", username = "u", password_wo = "hush-proxy-%[1]d", password_wo_version = %[1]d }`, version)
	}
	onBothCLIs(t, func(c *cluster, _ string) resource.TestCase {
		h, work := c.joinProxyHost(c.clusterAddress), c.t.TempDir()
		must(c.CordonHost(c.ctx, c.host.ID()))
		holds := func(version int, domains ...string) resource.TestCheckFunc {
			return func(*terraform.State) error {
				sb := c.create("web")
				defer func() { check(c.t, c.DeleteSandbox(c.ctx, sb.ID)) }()
				got := []any{h.sends(sb, "api.test", "Authorization"), must(h.fresh(sb.ID, c.guest(sb).Egress.Forwarding.Proxy.Password)).Value, must(c.Secret(c.ctx, "key")).Domains}
				if want := []any{fmt.Sprint("Bearer hush-", version), fmt.Sprint("hush-proxy-", version), domains}; !reflect.DeepEqual(got, want) {
					return fmt.Errorf("the cluster has %q, want %q", got, want)
				}
				return noSecretIn(work, "hush")
			}
		}
		return resource.TestCase{WorkingDir: work, Steps: []resource.TestStep{
			{Config: fmt.Sprintf(config, 1, "domains = [\"api.test\"]\nheaders = [\"authorization\"]", rules(1)), Check: holds(1, "api.test")},
			{ResourceName: "warren_pool.it", ImportState: true, ImportStateVerify: true, ImportStateVerifyIgnore: []string{"proxy.password_wo_version"}},
			{Config: fmt.Sprintf(config, 2, "", rules(2)), Check: holds(2)},
			{Config: fmt.Sprintf(config, 2, "", ""), Check: func(*terraform.State) error {
				c.wantEgress("without the pool's rules", c.create("web"), hostrpc.Egress{})
				return nil
			}},
		}}
	})
}
