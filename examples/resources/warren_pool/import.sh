# By name or by ID.
terraform import warren_pool.worker worker
