import {
  to       = warren_volume.datasets
  identity = { id = "<ID>" }
}
