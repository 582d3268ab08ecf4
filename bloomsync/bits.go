package bloomsync

import (
	"context"
	"encoding/binary"
	"math/bits"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// All the bits of a value lie in one block, so a probe reads one cache line, or one
// range of a Redis string. These numbers give about 0.1% false positives.
const (
	blockSize    = 64
	keysPerBlock = 32
	bitsPerValue = 7
	bitIndexSize = 9 // log2 of the bits in a block
)

// A layout says where the bits of a value are.
type layout struct {
	// Salt is random, and identifies the build. A value that is a false positive
	// in one build is unlikely to be one in the next.
	Salt   uint64
	Blocks uint64
}

// A purpose keeps the hashes of one number apart.
type purpose byte

const (
	forBlock purpose = iota
	forBits
	forChecksum
	forItem
	forWitness
)

func (l layout) hash(use purpose, n uint64) uint64 {
	text := [17]byte{byte(use)}
	binary.LittleEndian.PutUint64(text[1:], l.Salt)
	binary.LittleEndian.PutUint64(text[9:], n)
	return xxhash.Sum64(text[:])
}

func (l layout) blockOf(value consistency.Tag) uint64 {
	index, _ := bits.Mul64(l.hash(forBlock, uint64(value)), l.Blocks)
	return index
}

// bitsOf yields each bit of a value, as a byte of its block and a mask.
func (l layout) bitsOf(value consistency.Tag) func(yield func(at uint64, mask byte) bool) {
	return func(yield func(uint64, byte) bool) {
		hash := l.hash(forBits, uint64(value))
		for range bitsPerValue {
			if !yield(hash/8%blockSize, 1<<(hash%8)) {
				return
			}
			hash >>= bitIndexSize
		}
	}
}

// blockLacks reports whether value is certainly not in the block that it belongs to.
func (l layout) blockLacks(block []byte, value consistency.Tag) bool {
	for at, mask := range l.bitsOf(value) {
		if block[at]&mask == 0 {
			return true
		}
	}
	return false
}

// A bitset is a blocked Bloom filter in this process's memory.
type bitset struct {
	layout
	bytes []byte
}

func newBitset(l layout) *bitset { return &bitset{l, make([]byte, l.Blocks*blockSize)} }

func (b *bitset) block(index uint64) []byte { return b.bytes[index*blockSize:][:blockSize] }

func (b *bitset) add(value consistency.Tag) {
	block := b.block(b.blockOf(value))
	for at, mask := range b.bitsOf(value) {
		block[at] |= mask
	}
}

func (b *bitset) lacks(_ context.Context, values []consistency.Tag) (lacked []bool, _ error) {
	for i, value := range values {
		if b.blockLacks(b.block(b.blockOf(value)), value) {
			if lacked == nil {
				lacked = make([]bool, len(values))
			}
			lacked[i] = true
		}
	}
	return lacked, nil
}
