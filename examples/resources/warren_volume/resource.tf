resource "warren_volume" "datasets" {
  name    = "datasets"
  size_mb = 51200
}
