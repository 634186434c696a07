import {
  to       = warren_pool.worker
  identity = { id = "<ID>" }
}
