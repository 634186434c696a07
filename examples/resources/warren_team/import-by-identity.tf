import {
  to       = warren_team.ml
  identity = { id = "ml" }
}
