# Taken with: warren snapshot create SANDBOX --name prepared
data "warren_snapshot" "prepared" {
  name = "prepared"
}

resource "warren_template" "prepared" {
  name          = "from-prepared"
  from_template = data.warren_snapshot.prepared.id
}
