package differential_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// No write depends on the order in which it meets rows, which the two databases need not share.

func (k keys[K]) newOwner(c *call) *owner[K] {
	return &owner[K]{ID: k.key(c), Email: pick(c.Rand, nil, new(c.email())), Name: c.name(), Level: int16(c.IntN(4)), Mood: c.mood()}
}

func (k keys[K]) newItem(c *call) *item[K] {
	return &item[K]{
		ID: c.itemID(), OwnerID: pick(c.Rand, nil, new(k.key(c)), new(k.key(c))), Shelf: c.shelf(),
		Code: c.code(), Price: float64(c.IntN(40)) / 4, Data: pick(c.Rand, nil, []byte{}, []byte("data")),
	}
}

func (c *call) exec(text string, args ...any) { c.done(c.db.Exec(c.respell(text), args...)) }

func (k keys[K]) writes() menu {
	ctx := context.Background()
	save := func(c *call, db *gorm.DB, value any) { c.done(db.Save(value), value) }
	create := func(c *call, db *gorm.DB, value any) { c.done(db.Create(value), value) }
	return menu{
		"create": func(c *call) {
			create(c, c.db, pick[any](c.Rand, k.newOwner(c), k.newItem(c), &label{ID: c.labelID()}))
		},
		"save owner": func(c *call) { save(c, c.db.Unscoped(), k.newOwner(c)) },
		"save item":  func(c *call) { save(c, c.db, k.newItem(c)) },
		"save label": func(c *call) { save(c, c.db, &label{ID: c.labelID(), Name: c.name()}) },
		"save slice": func(c *call) { save(c, c.db, []*item[K]{k.newItem(c), k.newItem(c), k.newItem(c)}) },
		"save with associations": func(c *call) {
			o := k.newOwner(c)
			o.Items, o.Labels = []item[K]{*k.newItem(c)}, []ownerLabel[K]{{Label: &label{ID: c.labelID(), Name: c.name()}}}
			o.Profile = &profile[K]{Bio: sql.NullString{String: c.name(), Valid: c.oneIn(2)}, Links: []string{c.code()}}
			save(c, c.db.Session(&gorm.Session{FullSaveAssociations: c.oneIn(2)}), o)
		},
		"create from a map": func(c *call) {
			create(c, c.db.Model(&item[K]{}), map[string]any{"OwnerID": k.argument(c), "shelf": c.shelf()})
		},
		"create in batches": func(c *call) {
			items := []*item[K]{k.newItem(c), k.newItem(c), k.newItem(c)}
			for _, item := range items {
				item.ID = 0
			}
			c.done(c.db.CreateInBatches(items, 2), items)
		},
		"upsert": func(c *call) {
			conflict := pick(c.Rand, clause.OnConflict{DoNothing: true}, clause.OnConflict{UpdateAll: true}, clause.OnConflict{
				Columns: []clause.Column{{Name: pick(c.Rand, "id", "email")}}, DoUpdates: clause.AssignmentColumns([]string{"name", "mood", "id"}[:2+c.IntN(2)]),
			})
			create(c, c.db.Clauses(conflict), []*owner[K]{k.newOwner(c), k.newOwner(c)})
		},
		"first or create": func(c *call) {
			var dest label
			c.done(c.db.Where(label{ID: c.labelID()}).Assign(label{Name: c.name()}).FirstOrCreate(&dest), &dest)
		},
		"update by key": func(c *call) {
			o := &owner[K]{ID: k.key(c)}
			c.done(c.db.Model(o).Updates(owner[K]{Email: pick(c.Rand, nil, new(c.email())), Name: c.name(), Level: int16(c.IntN(10))}), o)
		},
		"update owners": func(c *call) {
			c.done(k.owners(c).Updates(pick(c.Rand, map[string]any{"level": gorm.Expr("(level + 1) % 4")}, map[string]any{"name": c.name(), "mood": c.mood()})))
		},
		"update items": func(c *call) {
			c.done(k.items(c).UpdateColumns(pick(c.Rand, map[string]any{"owner_id": k.argument(c)}, map[string]any{"shelf": c.shelf()}, map[string]any{"code": c.code()})))
		},
		"update returning": func(c *call) {
			var dest []item[K]
			c.done(c.db.Model(&dest).Clauses(clause.Returning{}).Where("id = ?", c.itemID()).Update("shelf", c.shelf()), &dest)
		},
		"change an owner's key": func(c *call) { c.done(c.db.Table("owners").Where("id = ?", k.key(c)).Update("id", k.key(c))) },
		"change an item's key":  func(c *call) { c.done(c.db.Table("items").Where("id = ?", c.itemID()).Update("id", c.itemID())) },
		"soft delete":           func(c *call) { c.done(c.db.Delete(&owner[K]{ID: k.key(c)})) },
		"restore":               func(c *call) { c.done(c.db.Unscoped().Model(&owner[K]{}).Where("true").Update("deleted_at", nil)) },
		"delete owner": func(c *call) {
			c.done(pick(c.Rand, c.db, c.db.Select("Profile"), c.db.Select("Labels")).Unscoped().Delete(&owner[K]{ID: k.key(c)}))
		},
		"delete items": func(c *call) { c.done(k.itemFilter(c, c.db).Delete(&item[K]{})) },
		"delete returning": func(c *call) {
			var dest label
			c.done(c.db.Clauses(clause.Returning{Columns: []clause.Column{{Name: "name"}}}).Delete(&dest, c.labelID()), &dest)
		},
		"many to many": func(c *call) {
			labels := c.db.Model(&label{ID: c.labelID()}).Association("Related")
			c.note(pick(c.Rand, labels.Append, labels.Replace, labels.Delete)(&label{ID: c.labelID()}))
		},
		"has many": func(c *call) {
			items := c.db.Model(&owner[K]{ID: k.key(c)}).Association("Items")
			c.note(pick(c.Rand, items.Append, items.Replace, items.Delete)(k.newItem(c)))
		},
		"generic write": func(c *call) {
			written, created := gorm.WithResult(), &item[K]{Shelf: c.shelf()}
			c.note(gorm.G[item[K]](c.db, written).Create(ctx, created), created, written.RowsAffected)
			rows, err := gorm.G[item[K]](c.db, written).Where("id = ?", c.itemID()).Update(ctx, "code", c.code())
			c.note(err, rows, written.RowsAffected)
			if written.Result != nil {
				c.note(nil, fmt.Sprint(written.Result.RowsAffected()), fmt.Sprint(written.Result.LastInsertId()))
			}
		},
		"exec by owner":  func(c *call) { c.exec(pick(c.Rand, writesByOwner...), c.shelf(), k.argument(c)) },
		"exec by number": func(c *call) { c.exec(pick(c.Rand, writesByNumber...), c.labelID()) },
		"write by a read": func(c *call) {
			text := pick(c.Rand, writesByNumber...)
			if c.oneIn(4) {
				var first any
				c.note(c.scanRow(c.db.Raw(text, c.labelID()).Row(), &first), &first)
			} else {
				c.raw(text, c.labelID())
			}
		},
		"several statements": func(c *call) {
			c.exec(fmt.Sprintf("UPDATE labels SET name = ';' WHERE id = %d ; DELETE FROM items WHERE id = %d OR id >= 100", c.labelID(), c.itemID()))
		},
		"block": func(c *call) {
			c.exec(fmt.Sprintf("DO $$ BEGIN UPDATE items SET shelf = %d WHERE id = %d ; END $$", c.shelf(), c.itemID()))
		},
	}
}

var writesByOwner = []string{
	`UPDATE public . "items" AS i SET shelf = ? WHERE i.owner_id = ? ;`,
	`UPDATE items SET ( code , shelf ) = ( name , ? ) FROM owners o WHERE o.id = owner_id AND o.id = ?`,
	`UPDATE low_items SET shelf = ? WHERE owner_id = ?`,
	`DELETE FROM items USING owners WHERE shelf = ? AND owners.id = owner_id AND owners.id = ?`,
	`INSERT INTO owner_labels SELECT o.id , l.id FROM owners o , labels l WHERE l.id > ? AND o.id = ? ON CONFLICT DO NOTHING`,
	`WITH moved AS ( UPDATE items SET shelf = ? WHERE owner_id = ? RETURNING owner_id ) UPDATE profiles SET bio = 'moved' WHERE owner_id IN ( TABLE moved )`,
}

var writesByNumber = []string{
	`UPDATE items SET shelf = ( shelf + 1 ) % 4 WHERE id = ? RETURNING shelf`,
	`UPDATE items SET code = 'b' WHERE id = ? RETURNING *`,
	`UPDATE items SET shelf = 3 - shelf WHERE id = ?`,
	`UPDATE items SET shelf = 1 / ( shelf - 1 ) + 1 WHERE id = ? RETURNING id`,
	`INSERT INTO labels AS l VALUES ( ? , 'x' ) ON CONFLICT ( id ) DO UPDATE SET name = left( 'y' || l.name , 3 ) RETURNING xmax = 0`,
	`INSERT INTO owner_labels SELECT id , ? FROM owners WHERE level = 1 ON CONFLICT DO NOTHING`,
	`WITH gone AS ( DELETE FROM owner_labels WHERE label_id = ? RETURNING 1 ) SELECT count(*) FROM gone`,
	`DELETE FROM profiles WHERE length(bio) = ?`,
	`SELECT tally( name ) FROM labels WHERE id = ? AND name <> ''`,
	`CALL rename_label( ? , 'called' )`,
}

// bulkWrites lock whole tables, so no transaction makes them while the other instance reads.
var bulkWrites = menu{
	"refresh": func(c *call) {
		c.exec("REFRESH MATERIALIZED VIEW " + pick(c.Rand, "", "CONCURRENTLY") + " shelf_totals")
	},
	"truncate": func(c *call) { c.exec("TRUNCATE " + pick(c.Rand, "tallies", "owner_labels", "labels CASCADE")) },
	"refill": func(c *call) {
		c.exec(`INSERT INTO items ( id , owner_id , shelf , code ) SELECT n , ( SELECT id FROM owners ORDER BY md5(id::text || n) LIMIT 1 ) , n % 4 , 'a'
			FROM generate_series( 1 , 20 ) n ON CONFLICT DO NOTHING`)
	},
}

var migrations = menu{
	"index": func(c *call) {
		c.exec(pick(c.Rand, "CREATE INDEX IF NOT EXISTS extra ON "+pick(c.Rand, "items (shelf)", "items (code)", "owners (name)"), "DROP INDEX IF EXISTS extra"))
	},
	"replace a view": func(c *call) {
		c.exec("CREATE OR REPLACE VIEW chosen AS SELECT id::bigint FROM " + pick(c.Rand, "labels", "items", "low_items"))
	},
	"trigger": func(c *call) {
		c.note(c.db.Transaction(func(tx *gorm.DB) error {
			c.on(tx).exec("DROP TRIGGER IF EXISTS extra ON labels")
			if c.oneIn(2) {
				c.on(tx).exec("CREATE TRIGGER extra AFTER UPDATE ON labels EXECUTE FUNCTION audit()")
			}
			c.on(tx).exec("UPDATE labels SET name = ? WHERE id = ?", c.name(), c.labelID())
			return pick(c.Rand, nil, nil, errAbandoned)
		}))
	},
	"column": func(c *call) {
		c.exec("ALTER TABLE labels " + pick(c.Rand, "ADD IF NOT EXISTS extra int DEFAULT 7", "DROP IF EXISTS extra", "ALTER name TYPE text USING upper(name)"))
		// A statement that a connection prepared for the old columns fails once, and
		// only the plain side is certain to have prepared it.
		for _, h := range c.side {
			reconnect(h.DB)
		}
	},
}

var errAbandoned = errors.New("abandoned")

// transactions groups writes in each way that a program can.
func transactions(writes menu) menu {
	// work mixes writes with reads of its own, which see them, and of the other instance, which must not.
	work := func(c *call, db *gorm.DB) error {
		for range 1 + c.IntN(2) {
			c.on(db).perform(writes.draw(c.Rand))
			c.on(db).perform(pick(c.Rand, c.recent...))
			c.on(c.peer).perform(pick(c.Rand, c.recent...))
		}
		return pick(c.Rand, nil, nil, nil, errAbandoned)
	}
	nested := func(c *call, db *gorm.DB) {
		c.note(db.Transaction(func(tx *gorm.DB) error { return work(c, tx) }))
	}
	return menu{
		"transaction": func(c *call) { nested(c, c.db) },
		"nested transactions": func(c *call) {
			c.note(c.db.Transaction(func(tx *gorm.DB) error {
				nested(c, tx)
				nested(c, tx.Session(&gorm.Session{PrepareStmt: c.oneIn(3) && c.mayPrepare}))
				return pick(c.Rand, nil, nil, errAbandoned)
			}))
		},
		"savepoint": func(c *call) {
			tx := c.db.Begin(&sql.TxOptions{Isolation: pick(c.Rand, sql.LevelDefault, sql.LevelSerializable), ReadOnly: c.oneIn(8)})
			c.note(work(c, tx))
			c.note(tx.SavePoint("here").Error)
			c.note(work(c, tx))
			c.note(tx.RollbackTo("here").Error)
			c.note(tx.Commit().Error)
			c.note(nil, fmt.Sprint(tx.Rollback().Error))
		},
		"pinned connection": func(c *call) {
			c.leavePrepared()
			c.note(c.db.Connection(func(conn *gorm.DB) error {
				if conn = conn.Session(&gorm.Session{NewDB: true}); c.oneIn(2) {
					return work(c, conn)
				}
				nested(c, conn)
				return nil
			}))
		},
		"transaction in SQL": func(c *call) {
			c.leavePrepared()
			c.note(c.db.Connection(func(conn *gorm.DB) error {
				conn = conn.Session(&gorm.Session{NewDB: true})
				c.on(conn).exec("BEGIN")
				c.on(conn).exec(pick(c.Rand, writesByNumber...), c.labelID())
				c.on(c.peer).perform(pick(c.Rand, c.recent...))
				c.on(conn).exec(pick(c.Rand, "COMMIT", "END", "ROLLBACK"))
				return nil
			}))
		},
		"caller's own transaction": func(c *call) {
			c.leavePrepared()
			pool, _ := c.db.DB()
			tx, err := pool.Begin()
			if c.note(err); err != nil {
				return
			}
			db := c.db.WithContext(context.Background())
			if db.Statement.ConnPool = tx; work(c, db) == nil {
				c.note(tx.Commit())
			} else {
				c.note(tx.Rollback())
			}
		},
	}
}
