# It takes effect in the pools that give its ID as snapshot_policy_id.
resource "warren_snapshot_policy" "rollouts" {
  name             = "rollouts"
  interval         = "5m"
  keep_last        = 3
  max_age          = "24h"
  pause_after_idle = "2m"
}
