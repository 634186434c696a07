# By host. The password is not imported.
terraform import warren_registry_credentials.github ghcr.io
