import {
  to       = warren_snapshot_policy.rollouts
  identity = { id = "<ID>" }
}
