package consistency

import (
	"flag"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "16") // the tests mostly wait for leases
	testenv.Main(m)
}

var (
	users, orders = TableTag("users"), TableTag("orders")
	id, email     = users.Sub("id"), users.Sub("email")
)

func keysOf(column Tag, values ...string) Keys {
	keys := Keys{Column: column, Values: []Tag{}}
	for _, value := range values {
		keys.Values = append(keys.Values, column.Sub(value))
	}
	return keys
}

func written(table Tag, covered ...Keys) *Changes {
	changes := new(Changes)
	changes.Add(table, covered...)
	return changes
}

func TestAColumnIsCoveredOnlyIfEveryWriteCoversIt(t *testing.T) {
	changes := written(users, keysOf(id, "1"), keysOf(email, "a"))
	changes.Add(users, keysOf(id, "2"))
	changes.Add(users, keysOf(id, "3"), keysOf(email, "c"))
	assert.Equal(t, []tableChange{{users, []Keys{keysOf(id, "1", "2", "3")}}}, changes.tables)
}

func TestTooManyKeysInvalidateTheTable(t *testing.T) {
	changes := written(orders, keysOf(orders.Sub("id"), "1"))
	for range 3 * MaxKeys {
		changes.Add(users, keysOf(id, "1"))
	}
	assert.False(t, changes.Covers(written(users)), "repeats do not count")
	for i := range MaxKeys {
		changes.Add(users, Keys{id, []Tag{Tag(i)}})
	}
	assert.True(t, changes.Covers(written(users)))
	assert.False(t, changes.Covers(written(orders)), "other tables keep their keys")
}

func TestTheWiderScopeWins(t *testing.T) {
	changes := written(users)
	changes.Merge(&Changes{scope: allTables})
	assert.True(t, changes.Everything())
	assert.False(t, changes.Schema())
	assert.False(t, changes.Covers(&Changes{scope: wholeSchema}))

	changes.AddSchema()
	changes.AddEverything()
	changes.Merge(written(orders))
	assert.Equal(t, Changes{scope: wholeSchema}, *changes)
}

func TestChangesSurviveEncoding(t *testing.T) {
	changes := written(users, keysOf(id, "2", "1", "2"), keysOf(email))
	changes.Add(orders)
	decoded := decodeChanges(changes.encode())
	assert.Equal(t, 2, decoded.keys)
	assert.ElementsMatch(t, keysOf(id, "1", "2").Values, decoded.tables[0].covered[0].Values)
	assert.Equal(t, changes.encode(), decoded.encode())
}

func TestAnUnreadableRecordIsTheWidestChange(t *testing.T) {
	encoded := written(users, keysOf(id, "1")).encode()
	for _, text := range []string{"", "\x02\x00", "\x01\x03", encoded[:len(encoded)-1], encoded + "x"} {
		assert.Equal(t, Changes{scope: wholeSchema}, decodeChanges(text), "%q", text)
	}
}

func FuzzDecodeChanges(f *testing.F) {
	f.Add(written(users, keysOf(id, "1", "2"), keysOf(email, "a")).encode())
	f.Add((&Changes{scope: allTables}).encode())
	f.Add("\x01\x00tabletag\xff\xff\xff\xff")
	f.Fuzz(func(t *testing.T, text string) {
		changes := decodeChanges(text)
		require.LessOrEqual(t, changes.keys, len(text)/8)
		encoded := changes.encode()
		again, err := parseChanges([]byte(encoded))
		require.NoError(t, err)
		require.Equal(t, encoded, again.encode())
	})
}
