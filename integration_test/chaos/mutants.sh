#!/bin/sh
# Shows that the chaos test can fail: it must find a stale read with each of four
# rules removed. The source is changed in a build overlay, never on disk.
set -eu

cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# without RULE FILE SED-SCRIPT CHAOS-FLAGS...
without() {
	rule=$1 file=$2
	sed "$3" "$file" >"$work/mutant.go"
	shift 3
	if cmp -s "$file" "$work/mutant.go"; then
		echo "FAIL $file no longer has the line that is $rule" >&2
		exit 1
	fi
	printf '{"Replace": {"%s": "%s"}}' "$PWD/$file" "$work/mutant.go" >"$work/overlay.json"
	go test -overlay "$work/overlay.json" -vet=off -count=1 ./integration_test/chaos -run '^TestChaos$' "$@" >"$work/out" 2>&1 || true
	if ! grep -q 'stale read among' "$work/out"; then
		cat "$work/out"
		echo "FAIL no stale read without $rule" >&2
		exit 1
	fi
	echo "ok   a stale read without $rule"
}

without 'the fence' consistency/mirror.go 's/uint64(fences)<<seqBits/0/' \
	-chaos.faults=0 -chaos.calm=10s -chaos.pause=2ms
without 'the lease wait' consistency/guard.go 's/if opened.knownAt > now()/if false/' \
	-chaos.faults=0 -chaos.calm=20s -chaos.pause=2ms -chaos.processes=2
without 'the epoch check' consistency/view.go 's/stamp.Epoch == v.lease.Epoch && v.mirror.everything/v.mirror.everything/' \
	-chaos.faults=1 -chaos.only=redis-flushed -chaos.calm=15s
without 'the early stamp' internal/store/store.go 's/Stamp: mark.stamp/Stamp: slot.View.Stamp()/' \
	-chaos.faults=8 -chaos.only=one-slow-loads -chaos.pause=5ms
