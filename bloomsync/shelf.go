package bloomsync

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/redisx"
)

const (
	// format is part of every name. It changes with the manifest, the layout or a store.
	format = 1
	// handover is how long a replaced build stays in Redis, for those who still use it.
	handover = 3 * time.Second
	// lockLease is how long the right to scan outlives its holder.
	lockLease = 2 * time.Second
	maxTTL    = 30 * 24 * time.Hour
	// chunkBlocks is how much of a filter one command moves: 256 KiB.
	chunkBlocks = 1 << 12
	bulkTimeout = 2 * time.Second
	// A lookup of more than maxBatched values would hold up the Batcher's other
	// callers. It gets a pipeline of its own, and timePerValue for each.
	maxBatched   = 1000
	timePerValue = 100 * time.Microsecond
)

// A manifest describes one build. It has a fixed size, for encoding/binary.
type manifest struct {
	layout
	Stamp       consistency.Stamp // taken before the scan
	Began       consistency.Time  // likewise
	Took        time.Duration
	Keys, Bytes int64
}

// A store holds the bits of one build in Redis, in the way of one placement.
type store interface {
	// add is told each scanned value. It leaves its errors for save.
	add(ctx context.Context, value consistency.Tag)
	// save completes the build, and returns the means to read it and its size in bytes.
	save(ctx context.Context, bits *bitset) (prober, int, error)
	// open returns the means to read what another process saved.
	open(ctx context.Context) (prober, error)
	keys() []string
}

// A shelf is one filter's place in Redis: a manifest, a lock and the stores of its
// builds. Processes share it if they agree on the column, the placement and MaxAge.
type shelf struct {
	client    redis.UniversalClient
	batcher   *redisx.Batcher
	placement Placement
	ttl       time.Duration

	prefix, identity string
	secret           *[32]byte
	manifest         redisx.Vault
}

func newShelf(config Config, source Source, view consistency.View) *shelf {
	s := &shelf{
		client:    source.Redis,
		batcher:   source.Batcher,
		placement: config.Placement,
		ttl:       min(config.MaxAge, maxTTL) + handover,
		prefix:    view.KeyPrefix() + "bloom:",
		identity:  fmt.Sprintf("bloom %d %q %d %d %d", format, source.Name, source.Column, config.Placement, config.MaxAge),
		secret:    view.Secret(),
	}
	s.manifest = s.vault(layout{}, 0)
	return s
}

// vault returns the place of one part of a build.
func (s *shelf) vault(build layout, part uint64) redisx.Vault {
	id := sha256.Sum256(fmt.Appendf(nil, "%s %d %d %d", s.identity, build.Salt, build.Blocks, part))
	return redisx.NewVault(s.prefix, s.secret, &id)
}

func (s *shelf) store(build layout) store {
	switch s.placement {
	case RedisBitmap:
		return &bitmap{s, build, s.vault(build, 0).Name + ":bitmap"}
	case RedisModule:
		return &module{shelf: s, layout: build, key: s.vault(build, 0).Name + ":module"}
	default:
		return &chunks{s, build}
	}
}

// latest returns the manifest of the last build that was published, or nil.
func (s *shelf) latest(ctx context.Context) *manifest {
	get := redis.NewStringCmd(ctx, "get", s.manifest.Name)
	if s.batcher.Do(ctx, s.manifest.Name, get) != nil {
		return nil
	}
	return s.decode(get)
}

func (s *shelf) decode(get *redis.StringCmd) *manifest {
	plain, _ := s.manifest.Open([]byte(get.Val()))
	build := new(manifest)
	if _, err := binary.Decode(plain, binary.LittleEndian, build); err != nil {
		return nil
	}
	return build
}

// lock takes the right to scan. It counts as taken if a build was published after seen.
func (s *shelf) lock(seen *manifest) (*redisx.Lock, error) {
	get := redis.NewStringCmd(context.Background(), "get", s.manifest.Name)
	lock, err := s.batcher.TryLock(s.manifest.Name+":lock", lockLease, get)
	if err != nil {
		return nil, err
	}
	if latest := s.decode(get); latest != nil && (seen == nil || *latest != *seen) {
		lock.Unlock()
		return nil, redisx.ErrTaken
	}
	return lock, nil
}

// publish makes build the latest, in place of replaced, which may be nil.
func (s *shelf) publish(ctx context.Context, build, replaced *manifest) error {
	plain, err := binary.Append(nil, binary.LittleEndian, build)
	if err != nil {
		return err
	}
	err = s.bulk(ctx, s.set(ctx, &s.manifest, plain))
	if err == nil && replaced != nil {
		s.retire(s.store(replaced.layout), handover)
	}
	return err
}

// retire has a build's keys expire early, so that frequent builds do not fill Redis.
func (s *shelf) retire(build store, after time.Duration) {
	for _, key := range build.keys() {
		s.batcher.Send(key, redis.NewCmd(context.Background(), "pexpire", key, after.Milliseconds()))
	}
}

func (s *shelf) set(ctx context.Context, vault *redisx.Vault, plain []byte) redis.Cmder {
	return redis.NewStatusCmd(ctx, "set", vault.Name, vault.Seal(plain), "px", s.ttl.Milliseconds())
}

// expiring returns a command that may create key, made one step with setting its TTL.
func (s *shelf) expiring(ctx context.Context, command, key string, args ...any) redis.Cmder {
	const script = `redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3)) return redis.call('pexpire', KEYS[1], ARGV[1])`
	return redis.NewCmd(ctx, append([]any{"eval", script, 1, key, s.ttl.Milliseconds(), command}, args...)...)
}

// bulk runs a command that may be too large to share a pipeline with reads.
func (s *shelf) bulk(ctx context.Context, command redis.Cmder) error {
	_, err := redisx.Within(ctx, bulkTimeout, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, s.client.Process(ctx, command)
	})
	return err
}

// probe runs the commands that look up a number of values, in one round trip. An
// error reply is left in its command.
func (s *shelf) probe(ctx context.Context, key string, values int, commands []redis.Cmder) error {
	if values <= maxBatched {
		return s.batcher.Do(ctx, key, commands...)
	}
	_, err := redisx.Within(ctx, min(time.Duration(values)*timePerValue, bulkTimeout), func(ctx context.Context) ([]redis.Cmder, error) {
		return s.client.Pipelined(ctx, func(pipeline redis.Pipeliner) error { return pipeline.BatchProcess(ctx, commands...) })
	})
	if redisx.Answered(err) {
		return nil
	}
	return err
}

// verified returns bits if a probe shows that they are in place.
func verified(ctx context.Context, bits prober) (prober, error) {
	_, err := bits.lacks(ctx, []consistency.Tag{0})
	return bits, err
}
