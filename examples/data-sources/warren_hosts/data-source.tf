data "warren_hosts" "zone_a" {
  labels = { zone = "a" }
}

output "ready_hosts" {
  value = [for h in data.warren_hosts.zone_a.hosts : h.hostname if h.ready]
}
