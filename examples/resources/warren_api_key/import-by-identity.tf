import {
  to       = warren_api_key.rollouts
  identity = { id = "<ID>" }
}
