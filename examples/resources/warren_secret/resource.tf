variable "openai_key" {
  type      = string
  ephemeral = true
}

resource "warren_secret" "openai" {
  name             = "openai"
  value_wo         = var.openai_key
  value_wo_version = 1
  domains          = ["api.openai.com"]
}

resource "warren_template" "agent" {
  name  = "agent"
  image = "python:3.12"
}

# The pool's sandboxes call the API with no key of their own.
resource "warren_pool" "agent" {
  name        = "agent"
  template_id = warren_template.agent.id
  headers = {
    "api.openai.com" = { Authorization = "Bearer ${warren_secret.openai.placeholder}" }
  }
}
