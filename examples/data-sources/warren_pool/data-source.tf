data "warren_pool" "web" {
  name = "web"
}

output "sandboxes_in_use" {
  value = data.warren_pool.web.in_use
}
