#!/usr/bin/env bash
# Builds a release into dist/: the programs' archives, a Debian package, and the provider's files
# under the names that the Terraform registry expects. Nothing is signed.
#
#   scripts/dist.sh VERSION
set -euo pipefail
cd "$(dirname "$0")/.."
version=${1:?give the version, such as 1.2.3}
dist=$PWD/dist
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
rm -rf "$dist" && mkdir "$dist"

# build OS_ARCH DIRECTORY PACKAGE...
build() {
	GOOS=${1%_*} GOARCH=${1#*_} CGO_ENABLED=0 go build -trimpath -buildvcs=false -o "$2/" \
		-ldflags "-s -w -X github.com/warren-vm/warren/internal/version.Version=$version" "${@:3}"
}

# Hosts are x86-64 Linux. Elsewhere the archive holds only the CLI.
for platform in linux_amd64 linux_arm64 darwin_amd64 darwin_arm64; do
	name=warren_${version}_$platform
	build "$platform" "$work/$name" ./cmd/warren
	if [[ $platform == linux_amd64 ]]; then
		build "$platform" "$work/$name" ./cmd/warren-hostd ./cmd/warren-guest
		cp -r examples/systemd "$work/$name"
	fi
	cp LICENSE README.md "$work/$name"
	tar -czf "$dist/$name.tar.gz" -C "$work" --owner=0 --group=0 --sort=name "$name"
done

deb=$work/deb
install -D -t "$deb/usr/bin" "$work/warren_${version}_linux_amd64"/warren*
install -D -m 644 -t "$deb/usr/lib/systemd/system" examples/systemd/*.service
install -D -m 600 -t "$deb/etc/warren" examples/systemd/*.env
install -D -m 644 LICENSE "$deb/usr/share/doc/warren/copyright"
mkdir "$deb/DEBIAN"
find "$deb/etc" -type f -printf '/etc/%P\n' | sort >"$deb/DEBIAN/conffiles"
cat >"$deb/DEBIAN/control" <<CONTROL
Package: warren
Version: ${version/-dev/\~dev}
Architecture: amd64
Maintainer: The Warren project
Section: admin
Priority: optional
Homepage: https://github.com/warren-vm/warren
Depends: e2fsprogs, mmdebstrap, debian-archive-keyring
Suggests: qemu-system-x86
Description: microVM sandboxes that start, pause and fork from captures
CONTROL
dpkg-deb --root-owner-group --build "$deb" "$dist/warren_${version}_amd64.deb" >/dev/null
(cd "$dist" && sha256sum warren_*.tar.gz warren_*.deb >"warren_${version}_SHA256SUMS")

provider=terraform-provider-warren
for platform in linux_amd64 linux_arm64 darwin_amd64 darwin_arm64 windows_amd64; do
	build "$platform" "$work/$platform" "./cmd/$provider"
	built=$(echo "$work/$platform/$provider"*)
	mv "$built" "$work/$platform/${provider}_v$version${built##*"$provider"}"
	zip -qj "$dist/${provider}_${version}_$platform.zip" "$work/$platform"/* LICENSE
done
cp terraform-registry-manifest.json "$dist/${provider}_${version}_manifest.json"
(cd "$dist" && sha256sum "$provider"_*.zip "$provider"_*.json >"${provider}_${version}_SHA256SUMS")
ls "$dist"
