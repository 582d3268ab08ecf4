#!/usr/bin/env bash
# Writes a container's root file system to standard output, as a tar stream:
# the files of this machine's Debian package for postgres or redis, a shell,
# and the libraries that they link. It needs neither root nor a network.
set -euo pipefail
server=$1

server_files() {
	case $server in
	postgres)
		local version
		version=$(dpkg-query --show --showformat='${Version}' postgresql)
		# JIT compilation is optional, and LLVM would triple the image.
		dpkg --listfiles "postgresql-${version%%+*}" tzdata |
			grep -E '^/usr/(lib/postgresql|share/postgresql|share/zoneinfo)/' |
			grep -vE 'llvmjit|/bitcode/|/man/|/localtime$'
		;;
	redis)
		dpkg --listfiles redis-server | grep '/bin/redis-server$'
		;;
	esac
}

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

files=$(server_files)
files+=$'\n/bin/sh'
libraries=$(grep -E '/bin/|\.so$' <<<"$files" | xargs ldd | grep -oE '/\S+ \(0x' | cut -d' ' -f1)
sort -u <<<"$files"$'\n'"$libraries" | cut -c2- |
	tar --create --dereference --no-recursion --directory=/ --files-from=- |
	tar --extract --directory="$root"

mkdir -p "$root"/{etc,tmp,usr/bin}
for program in "$root"/usr/lib/postgresql/*/bin/{initdb,postgres}; do
	[[ ! -e $program ]] || ln -s "${program#"$root"}" "$root/usr/bin/"
done
echo "$server:x:999:999::/tmp:/bin/sh" >"$root/etc/passwd"
chmod -R a+rX "$root"
chmod 1777 "$root/tmp"
tar --create --owner=0 --group=0 --directory="$root" .
