# By name or by ID.
terraform import warren_secret.openai openai
