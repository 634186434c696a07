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

variable "aws_secret_access_key" {
  type      = string
  ephemeral = true
}

resource "warren_registry_credentials" "ecr" {
  host                = "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
  username            = "AKIAIOSFODNN7EXAMPLE"
  password_wo         = var.aws_secret_access_key
  password_wo_version = 1
}

variable "service_account_key" {
  type      = string
  ephemeral = true
}

resource "warren_registry_credentials" "google" {
  host                = "us-docker.pkg.dev"
  username            = "_json_key"
  password_wo         = var.service_account_key
  password_wo_version = 1
}
