package differential_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"gorm.io/gorm"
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

func TestSavepointRescuesAPreparedStatement(t *testing.T) {
	t.Parallel()
	w := newWorld(t, samplesSchema, mode{Protocol: "cache_statement", PrepareStmt: true})
	w.compare(0, operation{name: "a read while the transaction has failed, and after", run: func(c *call) {
		const read = "SELECT id FROM samples WHERE id = 1"
		find[[]int](c, c.db.Raw(read))
		reconnect(c.db) // so that the transaction has to prepare it again
		tx := c.db.Begin().SavePoint("here").Session(&gorm.Session{NewDB: true})
		c.on(tx).exec("SELECT 1 / 0")
		find[[]int](c, tx.Raw(read))
		c.done(tx.RollbackTo("here"))
		find[[]int](c, tx.Raw(read))
		c.done(tx.Commit())
	}})
}
