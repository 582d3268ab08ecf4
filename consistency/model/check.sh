#!/bin/sh
# Searches every state of each model with Spin. The protocol must yield no stale
# hit, must be able to hit after a commit (WITNESS), and must yield a stale hit
# with any one WITHOUT_ switch.
set -eu

models=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# search MODEL SWITCH OPTIMISATION
search() {
	spin -D"$2" -a "$models/$1" >out
	${CC:-cc} "$3" -w -DSAFETY -DNOREDUCE -DNOFAIR -o pan pan.c
	./pan -n -m2000000 -w24 >out
}

fail() {
	cat out
	echo "FAIL $1" >&2
	exit 1
}

for model in log.pml epoch.pml; do
	search $model AS_BUILT -O2
	if ! grep -q 'errors: 0' out || grep -q 'too small\|not completed' out; then
		fail "$model: the search found a fault, or did not finish"
	fi
	echo "ok   $model: no stale hit in $(awk '/states, stored/ { print $1 }' out) states"

	search $model WITNESS -O0
	grep -q 'assertion violated' out || fail "$model: never hits after a commit"
	echo "ok   $model: hits after a commit"

	for switch in $(grep -o 'WITHOUT_[A-Z_]*' "$models/$model" | sort -u); do
		search $model "$switch" -O0
		grep -q 'assertion violated' out || fail "$model: no stale hit $switch"
		echo "ok   $model: a stale hit $switch"
	done
done
