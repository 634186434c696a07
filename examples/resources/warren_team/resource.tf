resource "warren_team" "ml" {
  name          = "ml"
  max_sandboxes = 500
  max_memory_mb = 512 * 1024
  max_snapshots = 2000
}
