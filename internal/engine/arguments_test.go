package engine

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/store"
)

// The values lie on both sides of what is laid over a digest, and many encode as zeros.
func TestDifferentReadsHaveDifferentKeys(t *testing.T) {
	values := []any{nil, false, true, 0, 1, -1, 300, 1 << 40, "", "\x00", "a", "a\x00", strings.Repeat("a", 9), []byte("a"), 0.0}
	lists := [][]any{{}}
	for i := 0; len(lists[i]) < 3; i++ {
		for _, value := range values {
			lists = append(lists, append([]any{value}, lists[i]...))
		}
	}
	seen := map[store.Key]string{}
	for _, sql := range []string{"one", "another"} {
		digest := sha256.Sum256([]byte(sql))
		for _, scope := range []string{"", "\x00", "a"} {
			for _, args := range lists {
				for _, prepared := range []bool{false, true} {
					key, ok := finishKey(keyPrefix(nil, &digest, prepared, scope), args...)
					read := fmt.Sprintf("%s %q %t %#v", sql, scope, prepared, args)
					require.True(t, ok, read)
					require.Empty(t, seen[key], "has the key of %s", read)
					seen[key] = read
				}
			}
		}
	}
}
