# By name or by ID.
terraform import warren_volume.datasets datasets
