resource "warren_api_key" "rollouts" {
  name = "rollouts"
  team = "ml"
  role = "user"
}
