package provider_test

import (
	"fmt"
	"testing"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"
	"github.com/hashicorp/terraform-plugin-testing/terraform"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestEntrypointRoundTripsAndItsDriftIsMended(t *testing.T) {
	api := &faultyAPI{outcome: client.BuildReady}
	sent := func(want bool) resource.TestCheckFunc {
		return func(*terraform.State) (err error) {
			api.then(func() {
				if api.template.Spec.Entrypoint != want {
					err = fmt.Errorf("the server's entrypoint is not %t", want)
				}
			})()
			return err
		}
	}
	run(t, api,
		resource.TestStep{Config: template("entrypoint = false"), Check: sent(false)},
		resource.TestStep{Config: template("entrypoint = true"), Check: sent(true)},
		resource.TestStep{
			PreConfig: api.then(func() { api.template.Spec.Entrypoint = false }),
			Config:    template("entrypoint = true"), ConfigPlanChecks: plans(plancheck.ResourceActionUpdate), Check: sent(true),
		},
	)
}
