#!/usr/bin/env bash
# Prints a Terraform CLI configuration that takes the provider from a directory, bin/ by default.
# With it, `terraform init` is not needed:
#
#   scripts/terraformrc.sh > /tmp/warren.tfrc && export TF_CLI_CONFIG_FILE=/tmp/warren.tfrc
set -euo pipefail

cat <<CONFIG
provider_installation {
  dev_overrides {
    "warren-vm/warren" = "$(cd "${1:-$(dirname "$0")/../bin}" && pwd)"
  }
  direct {}
}
CONFIG
