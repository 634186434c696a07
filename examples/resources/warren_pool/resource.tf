resource "warren_template" "worker" {
  name = "worker"
}

# Sandbox.create("worker") now takes one of four waiting sandboxes.
resource "warren_pool" "worker" {
  name          = "worker"
  template_id   = warren_template.worker.id
  warm          = 4
  max_sandboxes = 500

  # Callers can narrow this, and cannot widen it.
  deny_out  = ["0.0.0.0/0"]
  allow_out = ["pypi.org", "*.pythonhosted.org"]
}
