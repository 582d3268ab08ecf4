package differential_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// The same text and arguments can have another answer under each of pgx's protocols.
func TestProtocolsShareNoEntries(t *testing.T) {
	t.Parallel()
	w := newWorld(t, samplesSchema, mode{Protocol: "simple_protocol"}, mode{Protocol: "exec"}, mode{Protocol: "cache_statement"})
	for i := range w.modes {
		read := operation{name: "arguments that depend on the protocol", run: func(c *call) {
			find[[]int](c, c.db.Raw("SELECT id FROM samples WHERE digits = ?", []byte("42")))
			find[[]int](c, c.db.Raw("SELECT id FROM samples WHERE id = 1 AND ? IS NULL", nil))
		}}
		w.compare(i, read)
		assert.Less(t, w.compare(i, read).statements, 2)
	}
}
