#!/usr/bin/env bash
# Runs a command in a new network namespace that has only loopback.
set -euo pipefail

export AWS_EC2_METADATA_DISABLED=true
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY
exec unshare --net -- sh -c 'ip link set lo up && exec "$@"' isolate "$@"
