package bloomsync

import (
	"context"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// chunks is the store of [InProcess]: the bitset, cut up and sealed, for others to copy.
type chunks struct {
	shelf  *shelf
	layout layout
}

func (c *chunks) add(context.Context, consistency.Tag) {}

func (c *chunks) save(ctx context.Context, bits *bitset) (prober, int, error) {
	var part uint64
	for chunk := range slices.Chunk(bits.bytes, chunkBlocks*blockSize) {
		vault := c.shelf.vault(c.layout, part)
		if err := c.shelf.bulk(ctx, c.shelf.set(ctx, &vault, chunk)); err != nil {
			return nil, 0, err
		}
		part++
	}
	return bits, len(bits.bytes), nil
}

func (c *chunks) open(ctx context.Context) (prober, error) {
	bits := newBitset(c.layout)
	var part uint64
	for chunk := range slices.Chunk(bits.bytes, chunkBlocks*blockSize) {
		vault := c.shelf.vault(c.layout, part)
		get := redis.NewStringCmd(ctx, "get", vault.Name)
		if err := c.shelf.bulk(ctx, get); err != nil {
			return nil, err
		}
		plain, ok := vault.Open([]byte(get.Val()))
		if !ok || copy(chunk, plain) != len(chunk) {
			return nil, errLost
		}
		part++
	}
	return bits, nil
}

func (c *chunks) keys() (keys []string) {
	for part := range (c.layout.Blocks + chunkBlocks - 1) / chunkBlocks {
		keys = append(keys, c.shelf.vault(c.layout, part).Name)
	}
	return keys
}
