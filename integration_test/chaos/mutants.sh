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

# expect OUTCOME PATTERN CHAOS-FLAGS... runs the test with the changes since the last call.
expect() {
	outcome=$1 pattern=$2
	shift 2
	echo "{\"Replace\": {${replaced#,}}}" >"$work/overlay.json"
	replaced=
	case $outcome in *"$only"*) ;; *) return ;; esac
	go test -overlay "$work/overlay.json" -vet=off -count=1 -v ./integration_test/chaos -run '^TestChaos$' "$@" >"$work/out" 2>&1 || true
	if grep -q "$pattern" "$work/out"; then
		echo "ok   $outcome"
	else
		cat "$work/out"
		echo "FAIL expected $outcome" >&2
		status=1
	fi
}

# without RULE CHAOS-FLAGS...
without() {
	rule=$1
	shift
	expect "a stale read without $rule" 'stale read among' "$@"
}

change consistency/mirror.go 's/uint64(fences)<<seqBits/0/'
without 'the fence' -chaos.faults=0 -chaos.calm=15s -chaos.pause=2ms -chaos.keys=2 -chaos.processes=2 -chaos.rtt=1ms

# On a busy machine a commit outlasts a real read lease, wait or no wait.
longer='s/ReadLease = /ReadLease = 30 * /'
change consistency/follower.go "$longer"
expect 'no stale read with a longer lease and the lease wait' '^ok' -chaos.faults=0 -chaos.calm=10s -chaos.keys=8
change consistency/follower.go "$longer"
change consistency/guard.go 's/if opened.knownAt > now()/if false/'
without 'the lease wait' -chaos.faults=0 -chaos.calm=10s -chaos.keys=8

change consistency/view.go 's/stamp.Epoch == v.lease.Epoch && v.mirror.everything/v.mirror.everything/'
without 'the epoch check' -chaos.faults=1 -chaos.only=redis-flushed -chaos.calm=15s

change internal/store/store.go 's/Stamp: mark.stamp/Stamp: slot.View.Stamp()/'
without 'the early stamp' -chaos.faults=8 -chaos.only=one-slow-loads -chaos.pause=10ms -chaos.keys=4

exit $status
