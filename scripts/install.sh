#!/usr/bin/env bash
# Installs those of the named Debian packages whose program is missing.
# With --check it installs nothing, and fails if one is missing.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

installed() {
	case $1 in
	postgresql) command -v initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' ;;
	docker.io) command -v dockerd ;;
	libc6-dev) [[ -e /usr/include/stdlib.h ]] || ! command -v dpkg ;;
	*) command -v "$1" ;;
	esac >/dev/null
}

check=false
if [[ ${1-} == --check ]]; then
	check=true
	shift
fi

missing=()
for package; do
	installed "$package" || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0
! $check || exit 1

if ! command -v apt-get >/dev/null; then
	echo "Missing: ${missing[*]}. Install them with your package manager, and put their programs on the PATH." >&2
	exit 1
fi
echo "Installing system packages with apt-get: ${missing[*]}" >&2
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
((EUID == 0)) || apt=(sudo "${apt[@]}")
# One unreachable source fails the update, though the others may have all we need.
"${apt[@]}" update || true
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
