import {
  to       = warren_registry_credentials.github
  identity = { id = "ghcr.io" }
}
