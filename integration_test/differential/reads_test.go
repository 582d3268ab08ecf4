package differential_test

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// Every read has a total order: PostgreSQL may return other rows in any order.

func byID(db *gorm.DB) *gorm.DB { return db.Order("id") }

// respell changes a statement in ways that do not change its meaning.
func (c *call) respell(text string) string {
	var out strings.Builder
	for word := range strings.FieldsSeq(text) {
		if !strings.ContainsAny(word, `'"@`) && c.oneIn(3) {
			word = pick(c.Rand, strings.ToUpper, strings.ToLower)(word)
		}
		out.WriteString(word + pick(c.Rand, " ", " ", " ", " ", "\n\t", " /* , labels /**/ */ ", " -- OR true\n"))
	}
	return out.String()
}

func (k keys[K]) ownerFilter(c *call, db *gorm.DB) *gorm.DB {
	switch c.IntN(12) {
	case 0:
		return db.Where("email = ?", c.email())
	case 1:
		return db.Where(&owner[K]{Mood: c.mood(), Level: int16(c.IntN(3))})
	case 2:
		return db.Where(map[string]any{"name_length": c.IntN(4)})
	case 3:
		return db.Where("owners.id IN ?", []any{k.argument(c), k.key(c)})
	case 4:
		return db.Where("level = ?", c.IntN(4)).Or("owners.id = ?", k.key(c))
	case 5:
		return db.Not("owners.id = ?", k.key(c))
	case 6:
		return db.Unscoped().Where("name = @name", sql.Named("name", c.name()))
	case 7:
		return db.Where("level = ?\nOR mood = ?", c.IntN(4), c.mood()).Where("owners.id = ?", k.key(c))
	case 8:
		return db.Where("level = ?", c.IntN(4))
	}
	return db.Where("owners.id = ?", k.argument(c))
}

func (k keys[K]) itemFilter(c *call, db *gorm.DB) *gorm.DB {
	switch c.IntN(10) {
	case 0:
		return db.Where("shelf = ?", c.shelf())
	case 1:
		return db.Where("code = ?", c.code())
	case 2:
		return db.Where([]uint{c.itemID(), c.itemID(), c.itemID()})
	case 3:
		return db.Where("items.id = ANY(?)", fmt.Sprintf("{%d,%d}", c.itemID(), c.itemID()))
	case 4:
		return db.Where("shelf BETWEEN ? AND 2 AND owner_id = ?", c.shelf(), k.key(c))
	case 5:
		return db.Where(clause.Eq{Column: "owner_id", Value: pick[any](c.Rand, nil, k.key(c))})
	case 6, 7:
		return db.Where("items.id = ?", c.itemID())
	}
	return db.Where("owner_id = ?", k.argument(c))
}

func (k keys[K]) owners(c *call) *gorm.DB { return k.ownerFilter(c, c.db.Model(&owner[K]{})) }
func (k keys[K]) items(c *call) *gorm.DB  { return k.itemFilter(c, c.db.Model(&item[K]{})) }

func find[T any](c *call, db *gorm.DB) {
	var dest T
	c.done(db.Find(&dest), &dest)
}

func (k keys[K]) reads() menu {
	ctx := context.Background()
	return menu{
		"chain": k.chain,
		"first by key": func(c *call) {
			dest := owner[K]{ID: k.key(c), Name: c.name(), Email: new("left over")}
			c.done(pick(c.Rand, c.db.First, c.db.Last, c.db.Take)(&dest), &dest)
		},
		"first by condition": func(c *call) {
			var dest *owner[K]
			c.done(k.ownerFilter(c, c.db).First(&dest), &dest)
		},
		"label": func(c *call) {
			var dest label
			c.done(c.db.First(&dest, pick[any](c.Rand, c.labelID(), fmt.Sprint(c.labelID()), []int32{c.labelID(), 99})), &dest)
		},
		"profile": func(c *call) { find[profile[K]](c, c.db.Where("owner_id = ?", k.argument(c))) },
		"owners":  func(c *call) { find[[]owner[K]](c, k.owners(c).Order("id")) },
		"page": func(c *call) {
			find[[]*item[K]](c, k.items(c).Order("price DESC, id").Limit(c.IntN(5)-1).Offset(c.IntN(2)))
		},
		"select and omit": func(c *call) {
			find[[]item[K]](c, pick(c.Rand, k.items(c).Select("ID", "code"), k.items(c).Omit("data")).Order("id"))
		},
		"smaller struct": func(c *call) {
			find[[]struct {
				Name  string
				Email sql.NullString
			}](c, k.owners(c).Order("id"))
		},
		"maps": func(c *call) {
			find[[]map[string]any](c, k.itemFilter(c, pick(c.Rand, c.db.Table("items"), c.db.Model(&item[K]{}))).Order("id"))
		},
		"renamed columns": func(c *call) {
			find[[]label](c, k.items(c).Select("id", "code").MapColumns(map[string]string{"code": "name"}).Order("id"))
		},
		"reused destination": func(c *call) {
			one, many := item[K]{}, make([]item[K], 1, c.IntN(4)+1)
			for range 2 {
				one.ID = 0
				c.done(k.itemFilter(c, c.db).First(&one), &one)
				c.done(k.itemFilter(c, c.db).Order("id").Find(&many), &many)
			}
		},
		"reused chain": func(c *call) {
			var count int64
			chain := k.owners(c)
			if c.oneIn(2) {
				chain = chain.Session(&gorm.Session{PrepareStmt: c.oneIn(2) && c.mayPrepare})
			}
			c.done(chain.Count(&count), &count)
			find[[]owner[K]](c, chain.Order("id"))
			find[[]owner[K]](c, chain.Order("id").Where("level > ?", 0))
		},
		"count": func(c *call) {
			var count int64
			c.done(pick(c.Rand, k.owners(c), k.items(c), k.items(c).Distinct("shelf"), k.items(c).Group("shelf")).Count(&count), &count)
		},
		"pluck": func(c *call) {
			var codes []string
			c.done(k.items(c).Order("id").Pluck(pick(c.Rand, "code", "ID", "price", "upper(code)"), &codes), &codes)
		},
		"group": func(c *call) {
			var totals []struct{ Shelf, N int }
			c.done(k.items(c).Select("shelf, count(*) AS n").Group("shelf").Having("count(*) > ?", c.IntN(2)).Order("shelf").Scan(&totals), &totals)
		},
		"row": func(c *call) {
			var name, email string
			c.note(c.scanRow(k.owners(c).Select("name", "email").Order("id").Row(), &name, &email), &name, &email)
		},
		"rows": func(c *call) { c.rows(pick(c.Rand, k.owners(c), k.items(c)).Order("id").Rows()) },
		"batches": func(c *call) {
			var batch []item[K]
			c.done(k.items(c).FindInBatches(&batch, 2, func(tx *gorm.DB, n int) error {
				c.note(nil, n, tx.RowsAffected, batch[0].ID)
				return nil
			}), &batch)
		},
		"first or init": func(c *call) {
			var dest label
			c.done(c.db.Where(label{ID: c.labelID()}).Attrs(label{Name: "new"}).FirstOrInit(&dest), &dest)
		},
		"joins": func(c *call) {
			find[[]item[K]](c, k.itemFilter(c, pick(c.Rand, c.db.Joins, c.db.InnerJoins)("Owner")).Order("items.id"))
		},
		"nested joins": func(c *call) {
			find[[]item[K]](c, c.db.Joins("Owner").Joins("Owner.Profile").Where("items.id = ?", c.itemID()))
		},
		"written join": func(c *call) {
			join := pick(c.Rand, "", "LEFT", "RIGHT", "FULL") + " JOIN items ON items.owner_id = owners.id"
			find[[]map[string]any](c, pick(c.Rand, k.ownerFilter, k.itemFilter)(c, c.db.Table("owners")).Joins(join).Select("name, code").Order("1, 2"))
		},
		"preload": func(c *call) {
			find[[]owner[K]](c, k.owners(c).Preload("Items", byID).Preload("Profile").Order("id"))
		},
		"nested preload": func(c *call) {
			find[[]item[K]](c, c.db.Preload("Owner.Labels", "label_id = ?", c.labelID()).Preload("Owner.Labels.Label").Where("id = ?", c.itemID()))
		},
		"many-to-many preload": func(c *call) { find[label](c, c.db.Preload("Related", byID).Where("id = ?", c.labelID())) },
		"association": func(c *call) {
			var labels []label
			c.note(c.db.Model(&label{ID: c.labelID()}).Order("id").Association("Related").Find(&labels), &labels)
			c.note(nil, c.db.Model(&owner[K]{ID: k.key(c)}).Association("Items").Count())
		},
		"subquery": func(c *call) {
			find[[]owner[K]](c, k.owners(c).Where("id IN (?)", k.items(c).Select("owner_id")).Order("id"))
		},
		"derived table": func(c *call) {
			find[[]item[K]](c, c.db.Table("(?) AS items", k.items(c).Select("shelf AS id, id AS shelf")).Where("id = ?", c.shelf()).Order("shelf"))
		},
		"view": func(c *call) {
			find[[]map[string]any](c, pick(c.Rand,
				c.db.Table("holdings").Where("id = ?", k.key(c)), c.db.Table("low_items").Where("id = ?", c.itemID()),
				c.db.Table("shelf_totals").Where("shelf = ?", c.shelf()), c.db.Table("chosen"), c.db.Table("tallies")).Order("1"))
		},
		"times": func(c *call) {
			moment := time.Unix(1_700_000_500, 0).In(time.FixedZone("", 3600*(c.IntN(3)-1)))
			find[[]owner[K]](c, c.db.Where(pick(c.Rand, "created_at", "updated_at")+" < ?", pick[any](c.Rand, moment, &moment, "today")).Order("id"))
		},
		"generic first": func(c *call) {
			found, err := gorm.G[owner[K]](c.db).Where("id = ?", k.argument(c)).Preload("Profile", nil).First(ctx)
			c.note(err, found)
		},
		"generic find": func(c *call) {
			chain := gorm.G[item[K]](c.db).Where("shelf = ?", c.shelf())
			count, err := chain.Count(ctx, "*")
			c.note(err, count)
			found, err := chain.Joins(clause.LeftJoin.Association("Owner"), nil).Order("items.id").Find(ctx)
			c.note(err, found)
		},
		"generic raw": func(c *call) {
			found, err := gorm.G[string](c.db).Raw("SELECT name FROM labels WHERE id = ?", c.labelID()).Find(ctx)
			c.note(err, found)
		},
		"raw by owner": func(c *call) { c.raw(pick(c.Rand, rawByOwner...), k.argument(c)) },
		"raw by number": func(c *call) {
			c.raw(pick(c.Rand, rawByNumber...), pick[any](c.Rand, c.shelf(), c.labelID(), fmt.Sprint(c.shelf())))
		},
		"cancelled": func(c *call) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			id := c.labelID()
			find[label](c, c.db.WithContext(ctx).Where("id = ?", id))
			if c.oneIn(2) {
				cancel()
			}
			find[label](c, c.db.WithContext(ctx).Where("id = ?", id))
		},
	}
}

func (c *call) raw(text string, argument any) {
	db := c.db.Raw(c.respell(text), argument)
	if c.oneIn(2) {
		c.rows(db.Rows())
	} else {
		find[[]map[string]any](c, db)
	}
}

var rawByOwner = []string{
	`SELECT * FROM public . "owners" o WHERE ( ? = o.id )`,
	`SELECT count(*) , sum(shelf) FROM items WHERE owner_id = ? AND shelf <> 1 ;`,
	`SELECT id FROM items WHERE NOT owner_id = ? ORDER BY 1`,
	`SELECT id FROM items WHERE owner_id = ? IS NOT TRUE ORDER BY 1`,
	`SELECT label_id FROM owner_labels WHERE owner_id IN ( ? ) ORDER BY 1`,
	`SELECT b.name FROM owners a , owners b WHERE a.id = ? AND a.level = b.level ORDER BY 1`,
	`SELECT name , ( SELECT count(*) FROM owners ) FROM owners WHERE id = ?`,
	`SELECT bio , code FROM profiles FULL JOIN items USING ( owner_id ) WHERE owner_id = ? ORDER BY 1 , 2`,
	`SELECT name , i.id FROM owners o , LATERAL ( SELECT id FROM items WHERE owner_id = o.id ORDER BY id LIMIT 1 ) i WHERE o.id = ?`,
	`WITH owners AS ( SELECT owner_id AS id , code FROM items ) SELECT code FROM owners WHERE id = ? ORDER BY 1`,
	`SELECT to_jsonb(p) FROM profiles p WHERE owner_id = ?`,
}

var rawByNumber = []string{
	`SELECT id , rank() OVER ( ORDER BY price ) FROM items WHERE shelf = ? ORDER BY 1`,
	`SELECT name FROM labels WHERE id = ? UNION SELECT name FROM owners ORDER BY 1`,
	`SELECT name FROM labels WHERE id = ? + 1`,
	`SELECT id , ? FROM labels WHERE id = 1`,
	`SELECT id , shelved( ? ) FROM labels WHERE id = 1`,
	`SELECT 6 / ( id - ? ) FROM labels WHERE id = 2`,
	`SELECT owner_id FROM owner_labels WHERE label_id = ? ORDER BY 1`,
	`SELECT EXISTS ( SELECT FROM items WHERE shelf = ? AND code = 'b' )`,
	`SELECT missing FROM labels WHERE id = ?`,
	`WITH RECURSIVE chain(n) AS ( SELECT id FROM labels WHERE id = ? UNION SELECT id FROM labels , chain WHERE id = n + 1 ) TABLE chain ORDER BY 1`,
}
