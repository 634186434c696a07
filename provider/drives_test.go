package provider_test

import (
	"testing"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestDrivesRoundTripAndTheirDriftIsMended(t *testing.T) {
	api := &faultyAPI{outcome: client.BuildReady}
	config := template(`drives = [
		{ image = "a:1", path = "/a", read_only = true },
		{ image = "b:1", path = "/b", read_only = false },
		{ image = "c:1", path = "/c" },
	]`)
	run(t, api,
		resource.TestStep{Config: template(`drives = [{ image = "a:1", path = "data" }]`), ExpectError: says("must be absolute")},
		resource.TestStep{Config: config},
		resource.TestStep{
			PreConfig: api.then(func() { api.template.Spec.Drives[0].ReadOnly = false }),
			Config:    config, ConfigPlanChecks: plans(plancheck.ResourceActionUpdate),
		},
	)
}
