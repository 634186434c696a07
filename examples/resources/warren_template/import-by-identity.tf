import {
  to       = warren_template.web
  identity = { id = "<ID>" }
}
