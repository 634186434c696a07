# By name or by ID.
terraform import warren_snapshot_policy.rollouts rollouts
