package provider_test

import (
	"fmt"
	"testing"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"
	"github.com/hashicorp/terraform-plugin-testing/terraform"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestRateLimitsRoundTripAndTheirDriftIsMended(t *testing.T) {
	api := &faultyAPI{outcome: client.BuildReady}
	sent := func(want client.RateLimits) resource.TestCheckFunc {
		return func(*terraform.State) (err error) {
			api.then(func() {
				if got := api.template.Spec.RateLimits; got != want {
					err = fmt.Errorf("the server has %+v, want %+v", got, want)
				}
			})()
			return err
		}
	}
	config := template("max_network_mbps = 1\nmax_disk_mb_per_second = 2\nmax_disk_iops = 30")
	limits := client.RateLimits{MaxNetworkMbps: 1, MaxDiskMBPerSecond: 2, MaxDiskIOPS: 30}
	run(t, api,
		resource.TestStep{Config: config, Check: sent(limits)},
		resource.TestStep{
			PreConfig: api.then(func() { api.template.Spec.MaxDiskIOPS = 0 }),
			Config:    config, ConfigPlanChecks: plans(plancheck.ResourceActionUpdate), Check: sent(limits),
		},
		resource.TestStep{Config: template(""), Check: sent(client.RateLimits{})},
	)
}
