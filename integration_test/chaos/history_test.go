//go:build unix

package chaos

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

// clock is the monotonic clock that all processes of a machine share.
func clock() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // fails only on an unknown clock
	return time.Duration(now.Nano())
}

type kind uint8

const (
	hit kind = iota
	miss
	furtherRow // of a read that returned several
	attempt    // a write that is about to begin
	write
	failure
	usage // key is the number of goroutines, value the live heap, and the times those of a late wake-up
)

// An event is what a worker reports.
type event struct {
	began, ended time.Duration
	value        int64
	key          int32
	process      int16 // filled in by the receiver
	kind         kind
}

const eventSize = 4 * 8

func (e event) append(out []byte) []byte {
	for _, n := range [...]int64{int64(e.began), int64(e.ended), e.value, int64(e.key)<<8 | int64(e.kind)} {
		out = binary.LittleEndian.AppendUint64(out, uint64(n))
	}
	return out
}

func decodeEvent(in []byte) event {
	n := func(i int) int64 { return int64(binary.LittleEndian.Uint64(in[8*i:])) }
	return event{began: time.Duration(n(0)), ended: time.Duration(n(1)), value: n(2), key: int32(n(3) >> 8), kind: kind(n(3))}
}

func (e event) String() string {
	verb := map[kind]string{hit: "hit", miss: "missed, with", furtherRow: "read", write: "wrote"}[e.kind]
	return fmt.Sprintf("%v to %v: process %d %s %x", e.began, e.ended, e.process, verb, e.value)
}

// A history is every call of a run.
type history struct {
	mu         sync.Mutex
	byRegister [registers + 1][]event
	unanswered map[int64]event // attempts, by value
	failures   []event
	lateWakes  []event
	latestLife int64 // of the processes that have begun a write
	counts     [usage + 1]int
	lastHit    map[int16]time.Duration
	lastUsage  map[int16]event
}

func newHistory() *history {
	return &history{unanswered: map[int64]event{}, lastHit: map[int16]time.Duration{}, lastUsage: map[int16]event{}}
}

func (h *history) add(e event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.counts[e.kind]++
	switch e.kind {
	case attempt:
		h.unanswered[e.value], h.latestLife = e, max(h.latestLife, e.value>>32)
		return
	case failure:
		h.failures = append(h.failures, e)
		return
	case usage:
		if h.lastUsage[e.process] = e; e.ended-e.began > 5*time.Millisecond {
			h.lateWakes = append(h.lateWakes, e)
		}
		return
	case write:
		delete(h.unanswered, e.value)
	case hit:
		h.lastHit[e.process] = max(h.lastHit[e.process], e.began)
	}
	h.byRegister[e.key] = append(h.byRegister[e.key], e)
}

func (h *history) operations() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.counts[hit] + h.counts[miss] + h.counts[write]
}

// settle turns the unanswered attempts into writes. One that nobody saw can be
// left out; any other took effect before the first read that saw it had ended.
func (h *history) settle(events []event) []event {
	seen := map[int64]event{}
	for _, e := range events {
		if attempted, ok := h.unanswered[e.value]; ok {
			if earlier, ok := seen[e.value]; !ok || e.ended < earlier.ended {
				attempted.kind, attempted.ended = write, max(e.ended, attempted.began)
				seen[e.value] = attempted
			}
		}
	}
	for _, e := range seen {
		events = append(events, e)
	}
	return events
}

// A freeze is a process that was stopped.
type freeze struct {
	process      int16
	began, ended time.Duration
}

// excuse drops the reads that the guarantee leaves out: those of a register between
// the thaw of a writer that was frozen past its fence and the return of that write.
func (f freeze) excuse(events []event) []event {
	at := slices.IndexFunc(events, func(e event) bool {
		return e.kind == write && e.process == f.process && e.began < f.began && e.ended > f.ended
	})
	if at < 0 {
		return events
	}
	returned := events[at].ended
	return slices.DeleteFunc(events, func(e event) bool { return e.kind != write && e.ended > f.ended && e.began < returned })
}

// check returns a description of each register whose history is not linearizable.
func (h *history) check(freezes []freeze) (violations []string) {
	for key, events := range h.byRegister {
		events = h.settle(slices.Clone(events))
		for _, f := range freezes {
			events = f.excuse(events)
		}
		if bad := firstViolation(events); bad != "" {
			violations = append(violations, fmt.Sprintf("register %d: %s", key, bad))
		}
	}
	return violations
}

// firstViolation checks piece by piece, since porcupine's memory grows with the
// square of a history. A read that overlaps nothing ends a piece, and gives the next its state.
func firstViolation(events []event) string {
	const shortestPiece = 100
	slices.SortFunc(events, func(a, b event) int { return cmp.Compare(a.began, b.began) })
	var start int
	var state int64
	var busyUntil time.Duration
	for i, e := range events {
		last := i == len(events)-1
		if last || i-start >= shortestPiece && e.kind != write && busyUntil < e.began && e.ended < events[i+1].began {
			piece := events[start : i+1]
			switch linearizable(state, piece) {
			case porcupine.Illegal:
				return "stale read among:\n" + describe(piece)
			case porcupine.Unknown:
				return "porcupine ran out of time"
			}
			start, state = i+1, e.value
		}
		busyUntil = max(busyUntil, e.ended)
	}
	return ""
}

func linearizable(initial int64, events []event) porcupine.CheckResult {
	operations := make([]porcupine.Operation, len(events))
	for i := range events {
		operations[i] = porcupine.Operation{Input: &events[i], Call: int64(events[i].began), Return: int64(events[i].ended)}
	}
	return porcupine.CheckOperationsTimeout(porcupine.Model{
		Init: func() any { return initial },
		Step: func(state, input, _ any) (bool, any) {
			if e := input.(*event); e.kind != write {
				return state == e.value, state
			}
			return true, input.(*event).value
		},
	}, operations, time.Minute)
}

// describe lists the writes, and the reads on either side of a change of value.
func describe(events []event) string {
	var lines []string
	for i, e := range events {
		if e.kind == write || i == 0 || i == len(events)-1 || e.value != events[i-1].value || e.value != events[i+1].value {
			lines = append(lines, "  "+e.String())
		}
	}
	return strings.Join(lines[:min(len(lines), 40)], "\n")
}

func TestTheCheckerTellsAStaleReadFromALateOne(t *testing.T) {
	check := func(events ...event) []string {
		h := newHistory()
		for i := range time.Duration(500) { // several pieces
			h.add(event{kind: hit, key: 1, began: -2000 + 2*i, ended: -1999 + 2*i})
		}
		for _, e := range events {
			e.key = 1
			h.add(e)
		}
		return h.check(nil)
	}
	written := event{kind: write, value: 7, began: 10, ended: 20}
	attempted := event{kind: attempt, value: 7, began: 10}
	assert.Empty(t, check(written, event{kind: hit, began: 19, ended: 30}))
	assert.NotEmpty(t, check(written, event{kind: hit, began: 21, ended: 30}))
	assert.Empty(t, check(attempted, event{kind: hit, began: 21, ended: 30}, event{kind: miss, value: 7, began: 40, ended: 50}))
	assert.NotEmpty(t, check(attempted, event{kind: miss, value: 7, began: 21, ended: 30}, event{kind: hit, began: 40, ended: 50}))
}
