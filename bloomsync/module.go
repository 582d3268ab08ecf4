package bloomsync

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
)

const (
	// moduleErrorRate is halved by the module for a filter that may grow, which comes to 1.8 bytes a key.
	moduleErrorRate = 0.002
	itemsPerCommand = 1000
	// witnesses is how many secret items prove a filter to be ours and whole. Half
	// go in before the first value, and half after the last.
	witnesses = 8
)

// module is the store of [RedisModule]. The module answers "absent" for a missing
// key, so an answer counts only if the same command finds the witnesses.
type module struct {
	shelf  *shelf
	layout layout
	key    string

	// Only the build uses these.
	reserved bool
	pending  []any
	inserted int64 // as Redis has reported
	err      error
}

func (m *module) add(ctx context.Context, value consistency.Tag) {
	if m.pending = append(m.pending, m.item(forItem, uint64(value))); len(m.pending) == itemsPerCommand {
		m.flush(ctx)
	}
}

func (m *module) flush(ctx context.Context) {
	if !m.reserved {
		m.reserved = true
		capacity := m.layout.Blocks*keysPerBlock*5/4 + witnesses // room for a count that was low
		m.err = m.shelf.bulk(ctx, m.shelf.expiring(ctx, "bf.reserve", m.key, moduleErrorRate, capacity))
		m.insert(ctx, m.witnesses()[:witnesses/2])
	}
	m.insert(ctx, m.pending)
	m.pending = m.pending[:0]
}

// insert never creates the key: one that was evicted must not come back with half its items.
func (m *module) insert(ctx context.Context, items []any) {
	if m.err != nil {
		return
	}
	insert := redis.NewBoolSliceCmd(ctx, append([]any{"bf.insert", m.key, "nocreate", "items"}, items...)...)
	if m.err = m.shelf.bulk(ctx, insert); m.err != nil {
		return
	}
	for _, added := range insert.Val() {
		if added {
			m.inserted++
		}
	}
}

func (m *module) save(ctx context.Context, _ *bitset) (prober, int, error) {
	m.pending = append(m.pending, m.witnesses()[witnesses/2:]...)
	if m.flush(ctx); m.err != nil {
		return nil, 0, m.err
	}
	// A script gets the same reply whichever protocol the client speaks.
	const sizeAndItems = `local info = redis.call('bf.info', KEYS[1]) return {info[4], info[8]}`
	info := redis.NewIntSliceCmd(ctx, "eval", sizeAndItems, 1, m.key)
	if err := m.shelf.bulk(ctx, info); err != nil {
		return nil, 0, err
	}
	// A failover during the build can drop items from between the witnesses.
	if len(info.Val()) != 2 || info.Val()[1] != m.inserted {
		return nil, 0, errLost
	}
	return m, int(info.Val()[0]), nil
}

func (m *module) open(ctx context.Context) (prober, error) { return verified(ctx, m) }

func (m *module) keys() []string { return []string{m.key} }

func (m *module) lacks(ctx context.Context, values []consistency.Tag) ([]bool, error) {
	var reads []*redis.BoolSliceCmd
	var commands []redis.Cmder
	for some := range slices.Chunk(values, itemsPerCommand) {
		args := append([]any{"bf.mexists", m.key}, m.witnesses()...)
		for _, value := range some {
			args = append(args, m.item(forItem, uint64(value)))
		}
		read := redis.NewBoolSliceCmd(ctx, args...)
		reads, commands = append(reads, read), append(commands, read)
	}
	if err := m.shelf.probe(ctx, m.key, len(values), commands); err != nil {
		return nil, err
	}
	lacked := make([]bool, 0, len(values))
	for _, read := range reads {
		found, err := read.Result()
		if err != nil || len(found) != len(read.Args())-2 || slices.Contains(found[:witnesses], false) {
			return nil, errLost
		}
		for _, has := range found[witnesses:] {
			lacked = append(lacked, !has)
		}
	}
	return lacked, nil
}

func (m *module) item(use purpose, n uint64) []byte {
	return binary.LittleEndian.AppendUint64(nil, m.layout.hash(use, n))
}

func (m *module) witnesses() []any {
	items := make([]any, witnesses)
	for i := range items {
		items[i] = m.item(forWitness, uint64(i))
	}
	return items
}
