terraform {
  required_providers {
    warren = { source = "warren-vm/warren" }
  }
}

provider "warren" {} # endpoint and api_key default to WARREN_ENDPOINT and WARREN_API_KEY

variable "packages" {
  description = "An image that already has template/packages.txt installed. By default the build installs them."
  type        = string
  default     = "packages"
}

resource "warren_template" "chromium" {
  name          = "chromium"
  dockerfile    = file("${path.module}/template/Dockerfile")
  context       = "${path.module}/template"
  build_args    = { PACKAGES = var.packages }
  cpu_count     = 1
  memory_mb     = 1024
  start_command = "exec start-chromium"
  ready_command = "curl -fs --retry 300 --retry-delay 2 --retry-connrefused 127.0.0.1:9222/json/list | grep -q about:blank"
}
