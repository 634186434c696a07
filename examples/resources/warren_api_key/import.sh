# By ID. The secret is not imported.
terraform import warren_api_key.rollouts "$KEY_ID"
