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

resource "warren_template" "postgres" {
  name          = "postgres"
  dockerfile    = file("${path.module}/template/Dockerfile")
  context       = "${path.module}/template"
  build_args    = { PACKAGES = var.packages }
  cpu_count     = 1
  memory_mb     = 512
  start_command = "pg_ctl start --timeout 600 --log postgres.log"
  ready_command = "pg_isready"
}
