# By name.
terraform import warren_team.ml ml
