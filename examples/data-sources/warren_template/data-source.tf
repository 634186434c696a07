data "warren_template" "base" {
  name = "base"
}

resource "warren_pool" "base" {
  name        = "base"
  template_id = data.warren_template.base.id
  warm        = 2
}
