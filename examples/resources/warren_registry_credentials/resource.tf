variable "registry_token" {
  type      = string
  ephemeral = true
}

resource "warren_registry_credentials" "github" {
  host                = "ghcr.io"
  username            = "robot"
  password_wo         = var.registry_token
  password_wo_version = 1
}
