#!/usr/bin/env bash
# Makes sure that internal/testenv can get a PostgreSQL and a Redis. System
# packages are the last resort: they run natively, or become the images.
set -euo pipefail
cd "$(dirname "$0")/.."

has_official_images() {
	[[ ${CACHEPLUGIN_SERVERS-} != native ]] || return 1
	for image in $(sed -n 's/^\tofficial.*= "\(.*\)"$/\1/p' internal/testenv/images.go); do
		docker image inspect "$image" &>/dev/null || docker pull "$image" 2>/dev/null || return 1
	done
}

if [[ -n ${CACHEPLUGIN_POSTGRES_URL-} && -n ${CACHEPLUGIN_REDIS_ADDR-} ]]; then
	exit 0
fi
scripts/install.sh --check postgresql redis-server ||
	has_official_images ||
	scripts/install.sh postgresql redis-server
