resource "warren_template" "web" {
  name          = "web"
  from_template = "base"
  cpu_count     = 1
  memory_mb     = 512
  env           = { GREETING = "hello" }
  run           = ["echo \"$GREETING\" > /tmp/index.html"]
  start_command = "python3 -m http.server 8080 -d /tmp"
  ready_command = "curl -fs localhost:8080"
}
