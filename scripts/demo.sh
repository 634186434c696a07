#!/usr/bin/env bash
# Starts a cluster, applies examples/quickstart, runs its Python program, and removes everything.
# `sudo make demo` runs it, after building and installing what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."
repo=$PWD
export PATH=$repo/bin:$PATH

# Not /tmp, which can be held in memory.
work=$(mktemp -d /var/tmp/warren-demo.XXXXXX)
cluster=

step() { printf '\n==> %s\n' "$*"; }

clean_up() {
	local status=$?
	trap '' INT TERM HUP PIPE
	set +e
	if [[ $cluster ]]; then
		step "Stopping the cluster"
		kill "$cluster" 2>/dev/null
		wait "$cluster"
		if ((status != 0 && status < 128)); then
			step "The demo failed. The end of the cluster's log:"
			tail -n 40 "$work/dev.log"
		fi
	fi
	rm -rf --one-file-system "$work"
	exit "$status"
}
trap clean_up EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

healthy() {
	.tools/venv/bin/python -c 'import urllib.request as r; r.urlopen("http://127.0.0.1:8000/health", timeout=5)' 2>/dev/null
}

step "Starting warren dev, which boots the template \"base\" once"
# In a session of its own, Ctrl-C reaches it only through clean_up.
setsid warren dev --data-dir "$work/data" --listen 127.0.0.1:8000 >"$work/dev.log" 2>&1 &
cluster=$!
until healthy; do
	kill -0 "$cluster" 2>/dev/null || { echo "warren dev has exited" >&2; exit 1; }
	((SECONDS < 600)) || { echo "warren dev is not healthy after ten minutes" >&2; exit 1; }
	sleep 1
done
variables=$(warren env --data-dir "$work/data")
eval "$variables"

# A mirror on disk stands in for the registry.
mirror=$work/mirror/registry.terraform.io/warren-vm/warren/0.0.1/linux_$(go env GOARCH)
mkdir -p "$mirror" "$work/quickstart"
ln -s "$repo/bin/terraform-provider-warren" "$mirror/"
cp examples/quickstart/*.tf "$work/quickstart"
: >"$work/terraformrc"
export TF_CLI_CONFIG_FILE=$work/terraformrc TF_IN_AUTOMATION=1 TF_INPUT=0
tf() { terraform -chdir="$work/quickstart" "$@"; }
tf init -plugin-dir="$work/mirror" >/dev/null

step "terraform apply"
tf apply -auto-approve

step "python examples/quickstart/main.py"
.tools/venv/bin/python -u examples/quickstart/main.py

step "terraform destroy"
tf destroy -auto-approve
