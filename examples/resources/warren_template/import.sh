# By name or by ID.
terraform import warren_template.web web
