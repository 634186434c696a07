#!/usr/bin/env bash
# Builds a release with GoReleaser: the programs' archives, Debian packages, and the provider's files
# under the names that the Terraform registry expects. Nothing is signed or published.
#
#   [QUICK=1] scripts/dist.sh VERSION [DIRECTORY]
#
# QUICK builds for x86-64 Linux alone, and without -trimpath, so that it shares `make build`'s cache.
set -euo pipefail
export VERSION=${1:?give the version, such as 1.2.3}
[[ $VERSION =~ ^[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$ ]] || { echo "dist: $VERSION is not a version such as 1.2.3" >&2; exit 1; }
root=$(realpath "$(dirname "$0")/..")
dist=$(realpath -m "${2:-$root/dist}")
cd "$root"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
[[ ${QUICK:-} ]] || export GOFLAGS="${GOFLAGS:-} -trimpath"

# As a snapshot it needs no tag, remote or token. Its output directory can be set only in its file.
{ cat .goreleaser.yaml && echo "dist: $work/built"; } >"$work/goreleaser.yaml"
goreleaser release --snapshot --config "$work/goreleaser.yaml" --timeout 2h

provider=terraform-provider-warren_$VERSION
mkdir -p "$dist"
rm -f "$dist"/{,terraform-provider-}warren_*
mv "$work"/built/*.{tar.gz,deb,zip} "$dist"
cp terraform-registry-manifest.json "$dist/${provider}_manifest.json"
install -m 755 scripts/install.sh "$dist"
cd "$dist"
sha256sum warren_*.{tar.gz,deb} install.sh >"warren_${VERSION}_SHA256SUMS"
sha256sum "$provider"_*.{zip,json} >"${provider}_SHA256SUMS"
ls
