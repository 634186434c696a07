terraform {
  required_providers {
    warren = { source = "warren-vm/warren" }
  }
}

# For a local cluster: eval "$(warren env --data-dir DIR)"
provider "warren" {}
