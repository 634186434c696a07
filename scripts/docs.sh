#!/usr/bin/env bash
# Generates the provider's registry pages, docs/index.md, docs/*resources and docs/data-sources, from the
# schema of bin/terraform-provider-warren and from examples/. With --check it only fails if they are stale.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

scripts/terraformrc.sh >"$work/terraformrc"
export TF_CLI_CONFIG_FILE=$work/terraformrc
cp -r examples "$work"

# A page shows only examples that are valid.
for example in "$work"/examples/{resources,ephemeral-resources,data-sources}/*/; do
	cp examples/provider/provider.tf "$example"
	report=$(terraform -chdir="$example" validate -no-color 2>&1) || { echo "$report" >&2; exit 1; }
	rm "$example/provider.tf"
done

# tfplugindocs finds a provider only under its bare name.
terraform -chdir="$work/examples/provider" providers schema -json |
	sed 's|registry.terraform.io/warren-vm/warren|warren|' >"$work/schema.json"
tfplugindocs generate --provider-dir "$work" --provider-name warren --rendered-provider-name Warren \
	--providers-schema "$work/schema.json" >/dev/null

for page in index.md resources ephemeral-resources data-sources; do
	if [[ ${1:-} == --check ]]; then
		diff -ru "docs/$page" "$work/docs/$page" || { echo "docs/$page is stale: run make docs" >&2; exit 1; }
	else
		mkdir -p docs
		rm -rf "docs/${page:?}"
		cp -r "$work/docs/$page" docs/
	fi
done
