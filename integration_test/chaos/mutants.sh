#!/bin/sh
# Shows that the chaos test can fail: it must find a stale read with each of four
# rules removed. The source is changed in a build overlay, never on disk.
# An argument runs only the rules that contain it.
set -eu

cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
only=${1-} replaced='' status=0

# change FILE SED-SCRIPT
change() {
	mutant=$work/$(basename "$1")
	sed "$2" "$1" >"$mutant"
	if cmp -s "$1" "$mutant"; then
		echo "FAIL $2 no longer matches $1" >&2
		exit 1
	fi
	replaced="$replaced, \"$PWD/$1\": \"$mutant\""
}

# without RULE CHAOS-FLAGS... runs the test with the changes since the last call.
without() {
	rule=$1
	shift
	echo "{\"Replace\": {${replaced#,}}}" >"$work/overlay.json"
	replaced=
	case $rule in *"$only"*) ;; *) return ;; esac
	go test -overlay "$work/overlay.json" -vet=off -count=1 -v ./integration_test/chaos -run '^TestChaos$' "$@" >"$work/out" 2>&1 || true
	if grep -q 'stale read among' "$work/out"; then
		echo "ok   a stale read without $rule"
	else
		cat "$work/out"
		echo "FAIL no stale read without $rule" >&2
		status=1
	fi
}

change consistency/mirror.go 's/uint64(fences)<<seqBits/0/'
without 'the fence' -chaos.faults=0 -chaos.calm=15s -chaos.pause=2ms -chaos.keys=2 -chaos.processes=2 -chaos.rtt=1ms

# On a busy machine a commit outlasts a real read lease, wait or no wait.
change consistency/follower.go 's/ReadLease = /ReadLease = 30 * /'
change consistency/guard.go 's/if opened.knownAt > now()/if false/'
without 'the lease wait' -chaos.faults=0 -chaos.calm=10s -chaos.keys=8

change consistency/view.go 's/stamp.Epoch == v.lease.Epoch && v.mirror.everything/v.mirror.everything/'
without 'the epoch check' -chaos.faults=1 -chaos.only=redis-flushed -chaos.calm=15s

change internal/store/store.go 's/Stamp: mark.stamp/Stamp: slot.View.Stamp()/'
without 'the early stamp' -chaos.faults=8 -chaos.only=one-slow-loads -chaos.pause=10ms -chaos.keys=4

exit $status
