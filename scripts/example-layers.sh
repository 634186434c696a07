#!/usr/bin/env bash
# Installs each example's packages into a copy of the base image, and keeps the files that this adds
# as a layer. The examples' tests start from those, since they have no network and emulated guests
# are slow to install anything. The lab gets systemd so too, and the tests of Docker get dockerd.
# It needs root, and `warren setup` before it.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly assets=${WARREN_ASSETS_DIR:-/var/cache/warren}
readonly debian=$assets/debian-v1

# make_layer LIST SCRATCH runs in mount and PID namespaces of its own, and writes SCRATCH/layer.tar.
make_layer() {
	local list=$1 scratch=$2 root=$2/root file
	mkdir "$scratch/base"
	mount -o loop,ro,noload "$debian/base.ext4" "$scratch/base"
	cp -a "$scratch/base" "$root"
	printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d" # start no service
	{
		echo force-unsafe-io
		printf 'path-exclude=/usr/share/%s/*\n' doc info lintian locale man
	} >"$root/etc/dpkg/dpkg.cfg.d/layer"
	for file in /dev /etc/hosts /etc/resolv.conf; do
		mount --rbind "$file" "$root$file"
	done
	mount -t proc proc "$root/proc"
	touch "$scratch/began"

	chroot "$root" apt-get update -qq --error-on=any
	DEBIAN_FRONTEND=noninteractive LC_ALL=C xargs -a "$list" chroot "$root" apt-get install -qq -y --no-install-recommends >/dev/null

	cd "$root"
	find . -mindepth 1 \( -path ./dev -o -path ./proc -o -path ./var/cache/apt -o -path ./var/lib/apt/lists \
		-o -path ./etc/hosts -o -path ./etc/resolv.conf \) -prune -o -cnewer "$scratch/began" -print0 |
		tar --create --file "$scratch/layer.tar" --numeric-owner --no-recursion --null --files-from -
}

if (($#)); then
	make_layer "$@"
	exit
fi

[[ -s $debian/base.ext4 ]] || { echo "the base image is missing: run sudo warren setup" >&2; exit 1; }
# The layers lie beside the base image, and go with it.
mkdir -p "$debian/layers"
for list in examples/*/template/packages.txt e2e/lab/systemd-packages.txt testkit/imagetest/docker-packages.txt; do
	layer=$debian/layers/$(sha256sum <"$list" | cut -d' ' -f1).tar
	[[ -e $layer ]] && continue
	echo "Installing $list into a layer" >&2
	scratch=$(mktemp -d "$debian/layers/scratch.XXXXXX")
	trap 'rm -rf --one-file-system "$scratch"' EXIT
	unshare --mount --pid --fork --kill-child scripts/example-layers.sh "$list" "$scratch"
	mv "$scratch/layer.tar" "$layer"
	rm -rf --one-file-system "$scratch"
done
