#!/usr/bin/env bash
# Generates the provider's registry pages, docs/index.md, docs/*resources and docs/data-sources, from the
# schema of bin/terraform-provider-warren and from examples/. With --check it only fails if they are stale.
# Either way it validates those examples, and the ones in docs/terraform.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

scripts/terraformrc.sh >"$work/terraformrc"
export TF_CLI_CONFIG_FILE=$work/terraformrc
cp -r examples "$work"

validate() {
	report=$(terraform -chdir="$1" validate -no-color 2>&1) || { echo "$report" >&2; exit 1; }
}

for example in "$work"/examples/{resources,ephemeral-resources,data-sources}/*/; do
	cp examples/provider/provider.tf "$example"
	validate "$example"
	rm "$example/provider.tf"
done

# The blocks in docs/terraform make one configuration, which builds app/Dockerfile.
mkdir -p "$work/manual/app"
echo 'FROM base' >"$work/manual/app/Dockerfile"
for page in docs/terraform/*.md; do
	sed -n '/^```terraform$/,/^```$/{/^```/!p;}' "$page" >"$work/manual/${page##*/}.tf"
done
validate "$work/manual"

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
