resource "warren_team" "ml" {
  name = "ml"
}

# The team's ID is unknown until it exists, so the key is not asked for before then.
ephemeral "warren_api_key" "ml" {
  team = warren_team.ml.id
  role = "operator"
}

provider "warren" {
  alias   = "ml"
  api_key = ephemeral.warren_api_key.ml.secret
}

resource "warren_template" "tasks" {
  provider = warren.ml
  name     = "tasks"
  image    = "python:3.12"
}
