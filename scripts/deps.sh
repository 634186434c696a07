#!/usr/bin/env bash
# Installs what the named groups need and this machine lacks.
#
#   scripts/deps.sh build|demo|test|examples|harnesses|validators|browser|lint|docs|dist ...
#
# Debian packages go on the system. Every other program is installed under .tools, or linked there
# if the machine has a suitable one, so .tools/bin is all that a caller adds to PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly terraform_version=1.15.5 opentofu_version=1.11.5
readonly node_version=24.16.0
readonly golangci_version=2.12.2
readonly minio_version=2025.01.20.14.49.07 minio_release=RELEASE.2025-01-20T14-49-07Z
readonly goreleaser_version=2.11.2
readonly kubernetes_version=1.34 etcd_version=3.4.16 compose_version=5.5.1 actionlint_version=1.7.12
readonly docker_cli_version=29.5.2
readonly tfplugindocs_version=v0.25.0

readonly tools=$PWD/.tools
mkdir -p "$tools/bin"
# sudo resets PATH, and an ordinary user's lacks sbin.
readonly system_path=${PATH//"$tools/bin:"/}:/usr/local/go/bin:/usr/local/bin:/usr/sbin:/sbin:/snap/bin
export PATH=$tools/bin:$system_path CHECKPOINT_DISABLE=1

say() { echo "deps: $*" >&2; }
die() { say "$*"; exit 1; }
have() { command -v "$1" >/dev/null; }
at_least() { printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort; }
first_version() { grep -oE '[0-9]+\.[0-9]+\.[0-9]+' | sed -n 1p; }

# apt_install PACKAGE... installs Debian packages.
apt_install() {
	(($#)) || return 0
	have apt-get || die "install the equivalents of these Debian packages: $*"
	((EUID == 0)) || die "run this with sudo, or install these packages: $*"
	say "installing $*"
	apt-get update -qq || say "some package lists could not be updated"
	DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# system PROBE=PACKAGE... installs each package whose probe, a program or an absolute path, is absent.
system() {
	local pair missing=()
	for pair; do
		have "${pair%=*}" || [[ $pair == /* && -e ${pair%=*} ]] || missing+=("${pair#*=}")
	done
	apt_install "${missing[@]}"
}

# adopt NAME CHECK succeeds if .tools/bin/NAME passes CHECK, linking the machine's own there if need be.
adopt() {
	local name=$1 check=$2 candidate
	"$check" "$tools/bin/$name" 2>/dev/null && return
	while read -r candidate; do
		if "$check" "$candidate" 2>/dev/null; then
			ln -sfn "$candidate" "$tools/bin/$name"
			return
		fi
	done < <(PATH=$system_path type -aP "$name")
	return 1
}

# from_conda PACKAGE VERSION PROGRAM installs from conda-forge, and fails if that is not possible.
from_conda() {
	have micromamba || return 1
	say "installing $1 $2 from conda-forge"
	rm -rf "${tools:?}/$1"
	micromamba create --quiet --yes --prefix "$tools/$1" --override-channels --channel conda-forge "$1=$2" >/dev/null &&
		ln -sfn "$tools/$1/bin/$3" "$tools/bin/$3"
}

# from_release NAME PROGRAM URL SUMS_URL [DEPTH] installs a maker's release, checked against the SHA-256
# that the maker publishes. PROGRAM is its path below the archive's top directory; DEPTH 0 says there is none.
from_release() {
	local name=$1 program=$2 url=$3 sums_url=$4
	local dir=$tools/$name file=${url##*/} sum
	local advice="install $name yourself and put it on PATH, or install micromamba"
	[[ $(uname -sm) == "Linux x86_64" ]] || die "$advice"
	system curl=curl /etc/ssl/certs/ca-certificates.crt=ca-certificates
	say "downloading $url"
	rm -rf "$dir" && mkdir -p "$dir"
	local get=(curl --fail --silent --show-error --location --retry 2 --connect-timeout 20)
	"${get[@]}" --output "$dir/$file" "$url" || die "cannot download $name: $advice"
	sum=$("${get[@]}" "$sums_url" | awk -v file="$file" 'NF == 1 || $2 == file { print $1 }') ||
		die "cannot download $sums_url: $advice"
	sha256sum --check --status <<<"$sum  $dir/$file" || die "$file does not have the checksum in $sums_url"
	case $file in
	*.zip) system unzip=unzip && unzip -q "$dir/$file" -d "$dir" ;;
	*.tar.gz) tar -xzf "$dir/$file" -C "$dir" --strip-components="${5:-1}" --no-same-owner ;;
	*) install "$dir/$file" "$dir/$program" ;;
	esac
	rm "$dir/$file"
	ln -sfn "$dir/$program" "$tools/bin/${program##*/}"
}

# An older Go passes only if it can fetch the toolchain that go.mod names.
go_ok() { "$1" list -m >/dev/null; }
terraform_ok() { at_least "$("$1" version | first_version)" 1.12.0; }
node_ok() { at_least "$("$1" --version | first_version)" 22.19.0 && [[ -x $(dirname "$(realpath "$1")")/npm ]]; }
minio_ok() { "$1" --version >/dev/null; }
# The build from conda-forge does not know its version.
goreleaser_ok() { [[ $1 -ef $tools/goreleaser/bin/goreleaser ]] || at_least "$("$1" --version | first_version)" "$goreleaser_version"; }
python312_ok() { [[ $("$1" --version) == "Python 3.12."* ]]; }
golangci_ok() { "$1" config path >/dev/null && "$1" help formatters >/dev/null; }

need_go() {
	adopt go go_ok && return
	local version
	version=$(awk '$1 == "go" { print $2 }' go.mod)
	local url=https://dl.google.com/go/go$version.linux-amd64.tar.gz
	from_release go bin/go "$url" "$url.sha256"
}

need_host() {
	system qemu-system-x86_64=qemu-system-x86 mmdebstrap=mmdebstrap mkfs.ext4=e2fsprogs ip=iproute2 unshare=util-linux \
		/usr/share/keyrings/debian-archive-keyring.gpg=debian-archive-keyring
}

# from_deb PACKAGE PROGRAM unpacks a Debian package into .tools. Installing it could start a service,
# or replace another package.
from_deb() {
	[[ -x $tools/bin/$2 ]] && return
	say "unpacking $1"
	rm -rf "${tools:?}/$1"
	mkdir -p "$tools/$1"
	(
		cd "$tools/$1"
		apt-get download --quiet "$1" || { apt-get update --quiet && apt-get download --quiet "$1"; }
		dpkg-deb --extract ./*.deb .
	) >/dev/null 2>&1
	ln -sfn "$(find "$tools/$1" -type f -path "*/bin/$2" -print -quit)" "$tools/bin/$2"
}

need_image_tools() {
	from_deb docker-registry docker-registry
	from_deb umoci umoci
	from_deb busybox-static busybox
}

# Debian 13 has the CLI in a package of its own, and earlier releases have it with the daemon.
need_docker_cli() {
	have docker || from_conda docker-cli "$docker_cli_version" docker ||
		from_deb "$(apt-cache show docker-cli 2>/dev/null | grep '^Version' >/dev/null && echo docker-cli || echo docker.io)" docker
}

need_terraform() {
	local base=https://releases.hashicorp.com/terraform/$terraform_version/terraform_$terraform_version
	adopt terraform terraform_ok || from_conda terraform "$terraform_version" terraform ||
		from_release terraform terraform "${base}_linux_amd64.zip" "${base}_SHA256SUMS"
}

need_minio() {
	local url=https://dl.min.io/server/minio/release/linux-amd64/archive/minio.$minio_release
	adopt minio minio_ok || from_conda minio-server "$minio_version" minio ||
		from_release minio minio "$url" "$url.sha256sum"
}

need_golangci() {
	local base=https://github.com/golangci/golangci-lint/releases/download/v$golangci_version/golangci-lint-$golangci_version
	adopt golangci-lint golangci_ok || from_conda golangci-lint "$golangci_version" golangci-lint ||
		from_release golangci-lint golangci-lint "$base-linux-amd64.tar.gz" "$base-checksums.txt"
}

need_goreleaser() {
	local base=https://github.com/goreleaser/goreleaser/releases/download/v$goreleaser_version
	adopt goreleaser goreleaser_ok || from_conda goreleaser "$goreleaser_version" goreleaser ||
		from_release goreleaser goreleaser "$base/goreleaser_Linux_x86_64.tar.gz" "$base/checksums.txt" 0
}

# want PACKAGE VERSION PROGRAM installs a program without which a test skips.
want() {
	have "$3" || from_conda "$@" || say "cannot install $3, so its test will skip: put it on PATH, or install micromamba"
}

need_tfplugindocs() {
	[[ $(go version -m "$tools/bin/tfplugindocs" 2>/dev/null) == *"terraform-plugin-docs	$tfplugindocs_version"* ]] && return
	say "building tfplugindocs $tfplugindocs_version"
	CGO_ENABLED=0 GOBIN=$tools/bin go install "github.com/hashicorp/terraform-plugin-docs/cmd/tfplugindocs@$tfplugindocs_version"
}

# need_python REQUIREMENTS installs a lock file into .tools/venv, which keeps a copy as a receipt.
need_python() {
	local receipt=$tools/venv/${1##*/}
	if ! "$tools/venv/bin/python" -c 'import pip' 2>/dev/null; then
		python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
		python3 -m venv --clear "$tools/venv"
	fi
	cmp -s "$1" "$receipt" && return
	say "installing $1"
	"$tools/venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --requirement "$1"
	cp "$1" "$receipt"
}

# need_harnesses installs each scripts/harnesses/NAME.txt into .tools/harnesses/NAME. The harnesses
# pin different versions of the same packages, so they cannot share an environment.
need_harnesses() {
	need_python scripts/requirements-uv.txt
	adopt python3.12 python312_ok || from_conda python 3.12 python3.12 || say "uv will download Python 3.12"
	local uv=("$tools/venv/bin/uv" --quiet --system-certs) python lock dir
	# An environment records these paths, so they must outlive any link that leads to them.
	python=$(realpath --quiet --canonicalize-existing "$tools/bin/python3.12") || python=3.12
	for lock in scripts/harnesses/*.txt; do
		dir=$(realpath --canonicalize-missing "$tools/harnesses/$(basename "$lock" .txt)")
		cmp -s "$lock" "$dir/receipt.txt" && [[ -x $dir/bin/python ]] && continue
		say "installing $lock"
		"${uv[@]}" venv --clear --python "$python" "$dir"
		"${uv[@]}" pip install --python "$dir/bin/python" --no-deps --requirement "$lock"
		if [[ $lock == */swe-rex.txt ]]; then # its server runs in a guest, on the base image's Python
			"${uv[@]}" pip install --python "$dir/bin/python" --no-deps --requirement "$lock" \
				--target "$dir/guest" --python-version 3.11 --python-platform x86_64-manylinux_2_28
			python3 -m compileall -qq "$dir/guest" || true # only saves the emulator time
		fi
		cp "$lock" "$dir/receipt.txt"
	done
}

# need_harbor_source unpacks Harbor without its dependencies, for mypy to check examples/harbor against.
need_harbor_source() {
	local pin dir=$tools/harbor-source
	pin=$(grep '^harbor==' scripts/harnesses/harbor.txt)
	[[ -d $dir/${pin/==/-}.dist-info ]] && return
	say "unpacking $pin"
	rm -rf "$dir"
	"$tools/venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --ignore-requires-python \
		--target "$dir" "$pin"
}

need_node() {
	local base=https://nodejs.org/dist/v$node_version
	adopt node node_ok || from_conda nodejs "$node_version" node ||
		from_release node bin/node "$base/node-v$node_version-linux-x64.tar.gz" "$base/SHASUMS256.txt"
	cmp -s package-lock.json node_modules/.installed-lock && return
	say "installing package-lock.json"
	"$(dirname "$(realpath "$tools/bin/node")")/npm" ci --ignore-scripts --no-audit --no-fund --loglevel=error >/dev/null
	cp package-lock.json node_modules/.installed-lock
}

# Ubuntu has Chromium only as a snap, which cannot run in the tests' network namespace.
need_chromium() {
	if grep -qx 'ID=debian' /etc/os-release; then
		system chromium=chromium
	elif ! have chromium; then
		say "the console's tests will skip: put chromium on PATH"
	fi
}

(($#)) || die "name one or more of: build demo test examples harnesses validators browser lint docs dist"
need_go
for group; do
	case $group in
	build) ;;
	demo | test)
		need_host
		need_terraform
		need_python scripts/requirements.txt
		;;&
	demo) ;;
	test)
		system gcc=gcc /usr/include/stdlib.h=libc6-dev # for the race detector
		need_minio
		need_image_tools
		need_node
		;;
	examples) scripts/example-layers.sh ;;
	harnesses)
		need_harnesses
		system git=git
		need_docker_cli
		;;
	validators)
		system curl=curl
		want goreleaser "$goreleaser_version" goreleaser
		want kubernetes-server "$kubernetes_version" kube-apiserver
		want kubernetes-client "$kubernetes_version" kubectl
		want etcd "$etcd_version" etcd
		want docker-compose "$compose_version" docker-compose
		want actionlint "$actionlint_version" actionlint
		want opentofu "$opentofu_version" tofu
		;;
	browser)
		need_node
		need_chromium
		from_deb vim-tiny vim.tiny # a guest runs it in the console's terminal
		;;
	lint)
		need_golangci
		need_terraform
		need_python scripts/requirements.txt
		need_python scripts/requirements-lint.txt
		need_harbor_source
		need_node
		;;
	docs)
		need_terraform
		need_tfplugindocs
		;;
	dist) need_goreleaser ;;
	*) die "unknown group $group" ;;
	esac
done
