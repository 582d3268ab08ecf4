package bloomsync

import (
	"context"
	"encoding/binary"

	"github.com/cespare/xxhash/v2"
	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// recordSize is a block and its checksum.
const recordSize = blockSize + 8

// bitmap is the store of [RedisBitmap]: one string of records. Redis reads a missing
// bit as zero, which would deny a row, so a block counts only with its checksum.
type bitmap struct {
	shelf  *shelf
	layout layout
	key    string
}

func (b *bitmap) add(context.Context, consistency.Tag) {}

// save writes the last chunk first, so that Redis allocates the string once, with no room to spare.
func (b *bitmap) save(ctx context.Context, bits *bitset) (prober, int, error) {
	for end := b.layout.Blocks; end > 0; {
		start := end - min(end, chunkBlocks)
		records := make([]byte, 0, (end-start)*recordSize)
		for index := start; index < end; index++ {
			block := bits.block(index)
			records = binary.LittleEndian.AppendUint64(append(records, block...), b.checksum(index, block))
		}
		if err := b.shelf.bulk(ctx, b.shelf.expiring(ctx, "setrange", b.key, start*recordSize, records)); err != nil {
			return nil, 0, err
		}
		end = start
	}
	return b, int(b.layout.Blocks * recordSize), nil
}

func (b *bitmap) open(ctx context.Context) (prober, error) { return verified(ctx, b) }

func (b *bitmap) keys() []string { return []string{b.key} }

func (b *bitmap) lacks(ctx context.Context, values []consistency.Tag) ([]bool, error) {
	reads := make([]*redis.StringCmd, len(values))
	commands := make([]redis.Cmder, len(values))
	for i, value := range values {
		start := b.layout.blockOf(value) * recordSize
		reads[i] = redis.NewStringCmd(ctx, "getrange", b.key, start, start+recordSize-1)
		commands[i] = reads[i]
	}
	if err := b.shelf.probe(ctx, b.key, len(values), commands); err != nil {
		return nil, err
	}
	lacked := make([]bool, len(values))
	for i, value := range values {
		record := []byte(reads[i].Val())
		if len(record) != recordSize {
			return nil, errLost
		}
		block, checksum := record[:blockSize], binary.LittleEndian.Uint64(record[blockSize:])
		if checksum != b.checksum(b.layout.blockOf(value), block) {
			return nil, errLost
		}
		lacked[i] = b.layout.blockLacks(block, value)
	}
	return lacked, nil
}

// checksum ties a block to its build and its place.
func (b *bitmap) checksum(index uint64, block []byte) uint64 {
	var digest xxhash.Digest
	digest.ResetWithSeed(b.layout.hash(forChecksum, index))
	_, _ = digest.Write(block) // never fails
	return digest.Sum64()
}
