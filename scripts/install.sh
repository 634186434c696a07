#!/bin/sh
# Installs a release of Warren, after checking each file against the release's checksums.
#
#   install.sh VERSION SOURCE [PREFIX]
#
# SOURCE is the URL or the directory that holds the files of `make dist`. PREFIX is /usr/local by
# default. Nothing is started or restarted. Nothing outside PREFIX is written, except a file that keeps
# needrestart, where it is installed, from restarting the storage server.
set -eu

die() {
	echo "install: $*" >&2
	exit 1
}

# get NAME puts a file of the release into $work.
get() {
	case $source in
	http://* | https://*)
		command -v curl >/dev/null || die "curl is needed to download from $source"
		curl --fail --silent --show-error --location --retry 2 --connect-timeout 20 --output "$work/$1" "$source/$1"
		;;
	*) cp -- "$source/$1" "$work/$1" ;;
	esac || die "cannot get $1 from $source"
}

# get_checked NAME SUMS gets a file and compares it with its line in the file SUMS.
get_checked() {
	get "$2"
	want=$(awk -v name="$1" '{ sub(/\r$/, "") } $2 == name { print $1 }' "$work/$2")
	[ -n "$want" ] || die "$2 has no checksum for $1"
	get "$1"
	if command -v sha256sum >/dev/null; then
		got=$(sha256sum <"$work/$1")
	else
		got=$(shasum -a 256 <"$work/$1")
	fi
	[ "${got%% *}" = "$want" ] || die "$1 does not have the checksum in $2; nothing was installed"
}

# put MODE FILE DIRECTORY renames the copy into place, so a program that is running is undisturbed.
put() {
	{ mkdir -p "$3" && install -m "$1" "$2" "$3/.warren-new" && mv -f "$3/.warren-new" "$3/${2##*/}"; } ||
		die "cannot write to $3: use sudo, or name another prefix"
	echo "$3/${2##*/}"
}

main() {
	[ $# = 2 ] || [ $# = 3 ] || die "usage: install.sh VERSION URL|DIRECTORY [PREFIX]"
	version=${1#v} source=${2%/} prefix=${3:-/usr/local}
	case $version in
	'' | [!0-9]* | *[!0-9A-Za-z.-]*) die "$1 is not a version such as 1.2.3" ;;
	esac
	case $prefix in
	/*) ;;
	*) prefix=$PWD/$prefix ;;
	esac
	case $(uname -sm) in
	'Linux x86_64') platform=linux_amd64 ;;
	'Linux aarch64') platform=linux_arm64 ;;
	'Darwin x86_64') platform=darwin_amd64 ;;
	'Darwin arm64') platform=darwin_arm64 ;;
	*) die "there is no release for $(uname -sm)" ;;
	esac
	umask 022
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	trap 'exit 1' HUP INT TERM

	programs=warren_${version}_$platform
	provider=terraform-provider-warren_$version
	get_checked "$programs.tar.gz" "warren_${version}_SHA256SUMS"
	get_checked "${provider}_$platform.zip" "${provider}_SHA256SUMS"
	tar -xzf "$work/$programs.tar.gz" -C "$work"

	for file in "$work/$programs"/warren*; do
		put 755 "$file" "$prefix/bin"
	done
	# Terraform and OpenTofu read the same mirror, but each looks under its own registry's name.
	for registry in registry.terraform.io registry.opentofu.org; do
		put 644 "$work/${provider}_$platform.zip" "$prefix/share/terraform/plugins/$registry/warren-vm/warren"
	done
	case $platform in
	linux_amd64) units='server volumes hostd' settings='server host' ;;
	linux_arm64) units=server settings=server ;;
	*) return ;;
	esac
	for name in $units; do
		unit=warren-$name.service
		BIN=$prefix/bin awk '/^Exec[A-Za-z]*=\/usr\/bin\// { split($1, part, "=/usr/bin/"); $1 = part[1] "=\"" ENVIRON["BIN"] "/" part[2] "\"" } 1' \
			"$work/$programs/systemd/$unit" >"$work/$unit"
		put 644 "$work/$unit" "$prefix/lib/systemd/system"
	done
	for name in $settings; do
		put 644 "$work/$programs/systemd/$name.env" "$prefix/share/warren"
	done
	[ "$platform" = linux_amd64 ] || return 0
	put 644 "$work/$programs/systemd/needrestart.conf" "$prefix/share/warren"
	# systemd finds the units under these prefixes only.
	case ${prefix%/} in
	/usr | /usr/local)
		if [ -d /etc/needrestart ] && [ -w /etc/needrestart ]; then
			cp "$work/$programs/systemd/needrestart.conf" "$work/warren.conf"
			put 644 "$work/warren.conf" /etc/needrestart/conf.d
		fi
		;;
	esac
}

# Last, so that a download that was cut short runs nothing.
main "$@"
