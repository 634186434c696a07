terraform {
  required_providers {
    warren = { source = "warren-vm/warren" }
  }
}

provider "warren" {} # endpoint and api_key default to WARREN_ENDPOINT and WARREN_API_KEY

resource "warren_template" "web" {
  name          = "web"
  from_template = "base"
  cpu_count     = 1
  memory_mb     = 512
  run           = ["echo hello > /tmp/index.html"]
  start_command = "python3 -m http.server 8080 -d /tmp"
  ready_command = "curl -fs localhost:8080"
}

resource "warren_snapshot_policy" "rollouts" {
  name             = "rollouts"
  interval         = "5m"
  keep_last        = 3
  max_age          = "24h"
  pause_after_idle = "2m"
}

resource "warren_pool" "web" {
  name               = "web"
  template_id        = warren_template.web.id
  warm               = 2
  max_sandboxes      = 500
  snapshot_policy_id = warren_snapshot_policy.rollouts.id
}
