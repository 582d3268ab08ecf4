package integration_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

func TestWriteIsSeenAtOnceByAnotherInstance(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		a, b := w.start(mode), w.start(mode)
		inBothTiers(a, b, byID[User](1))
		warm(b, byID[User](2))

		rename(t, a.DB, 1, "anna")
		user, _ := same(b, byID[User](1))
		require.Equal(t, "anna", user.Name)
		warm(a, byID[User](1))
		hit(b, byID[User](2))
	})
}

// changes requires that write, on another instance, changes the answer of a read that was hitting.
func changes[T any](reader *instance, r read[T], write func() error) {
	t := reader.world.t
	t.Helper()
	before := warm(reader, r)
	require.NoError(t, write())
	after, _ := same(reader, r)
	require.NotEqual(t, before, after, "the write changed nothing")
}

func allUsers(db *gorm.DB, users *[]User) *gorm.DB { return db.Order("id").Find(users) }

func TestReadsOfSeveralTablesFollowEach(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	w.exec(`CREATE VIEW staff AS SELECT u.id, c.name FROM users u JOIN companies c ON c.id = u.company_id;
		CREATE VIEW outer_staff AS SELECT * FROM staff`)
	a, b := w.start(), w.start()
	round := 0
	renameCompany := func() error {
		round++
		return a.Model(&Company{ID: 1}).Update("name", fmt.Sprint("acme ", round)).Error
	}
	changes(b, func(db *gorm.DB, u *User) *gorm.DB { return db.Joins("Company").First(u, 1) }, renameCompany)
	changes(b, func(db *gorm.DB, u *User) *gorm.DB { return db.Preload("Company").First(u, 1) }, renameCompany)
	for _, query := range []string{
		"SELECT c.name FROM users AS u JOIN companies c ON c.id = u.company_id WHERE u.id = 1",
		"SELECT (SELECT name FROM public.\"companies\" WHERE id = company_id) FROM users WHERE id = 1",
		"with c as (select * from COMPANIES) select c.name from c /* users */ where c.id = 1;",
		"SELECT name FROM outer_staff WHERE id = 1",
	} {
		changes(b, func(db *gorm.DB, name *string) *gorm.DB { return db.Raw(query).Scan(name) }, renameCompany)
	}
}

type Membership struct {
	UserID, RoleID int64 `gorm:"primaryKey"`
	CreatedAt      time.Time
}

func (Membership) TableName() string { return "user_roles" }

func TestAssociations(t *testing.T) {
	t.Parallel()
	for _, variant := range []string{"plain", "join model", "skip hooks"} {
		t.Run(variant, func(t *testing.T) {
			w := newShop(t)
			w.exec("ALTER TABLE user_roles ADD created_at timestamptz")
			a, b := w.start(), w.start()
			writer := a.Session(&gorm.Session{SkipHooks: variant == "skip hooks"})
			if variant == "join model" {
				require.NoError(t, writer.SetupJoinTable(&User{}, "Roles", &Membership{}))
			}
			roleNames := func(db *gorm.DB, names *[]string) *gorm.DB {
				var user User
				result := db.Preload("Roles", func(db *gorm.DB) *gorm.DB { return db.Order("id") }).First(&user, 1)
				var joined []Role
				require.NoError(t, db.Model(&User{ID: 1}).Order("id").Association("Roles").Find(&joined))
				for _, role := range append(user.Roles, joined...) {
					*names = append(*names, role.Name)
				}
				return result
			}
			roles := func() *gorm.Association { return writer.Model(&User{ID: 1}).Association("Roles") }
			members := func() *gorm.Association { return writer.Model(&Role{ID: 1}).Association("Users") }
			for _, write := range []func() error{
				func() error { return roles().Append(&Role{ID: 1}) },
				func() error { return roles().Replace(&Role{ID: 2}) },
				func() error { return roles().Delete(&Role{ID: 2}) },
				func() error { return members().Append(&User{ID: 1}) },
				func() error { return members().Replace(&User{ID: 2}) },
				func() error { return members().Append(&User{ID: 1}) },
				func() error { return members().Delete(&User{ID: 1}) },
				func() error { return roles().Append(&Role{ID: 1}) },
				func() error { return members().Clear() },
				func() error { return roles().Append(&Role{ID: 2}) },
				func() error { return roles().Clear() },
			} {
				changes(b, roleNames, write)
				require.Empty(t, warm(b, byID[User](1)).Roles)
			}
		})
	}
}

func TestRawWrites(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		w.exec(`CREATE FUNCTION birthday() RETURNS int LANGUAGE sql AS 'UPDATE users SET age = age + 1 RETURNING 1';
			CREATE PROCEDURE birthdays() LANGUAGE plpgsql AS $$ BEGIN UPDATE users SET age = age + 1; COMMIT; END $$;
			CREATE VIEW people AS SELECT id, age FROM users`)
		a, b := w.start(mode), w.start(mode)
		const older = "UPDATE users SET age = age + 1 WHERE id = 1"
		writes := []func() error{
			func() error { return a.Raw(older + " RETURNING id").Scan(new(int)).Error },
			func() error { return a.Raw(older + " RETURNING *").Find(new([]User)).Error },
			func() error { return a.Raw(older + " RETURNING id").Row().Scan(new(int)) },
			func() error { return a.Raw(older).Find(new([]User)).Error },
			func() error {
				return a.Raw("WITH w AS (" + older + " RETURNING id) SELECT * FROM w").Scan(new(int)).Error
			},
			func() error { return a.Raw("SELECT birthday()").Scan(new(int)).Error },
			func() error { _, err := a.ConnPool.ExecContext(t.Context(), older); return err },
		}
		statements := []string{
			"/* select */ -- select\n" + older + "; -- done",
			"MERGE INTO users USING (SELECT 1 AS id) s ON users.id = s.id WHEN MATCHED THEN UPDATE SET age = age + 1",
			"UPDATE people SET age = age + 1", "CALL birthdays()", "DO $$ BEGIN " + older + "; END $$", "EXPLAIN ANALYZE " + older,
		}
		if !a.PrepareStmt {
			statements = append(statements, "SELECT 1; "+older, "BEGIN; "+older+"; COMMIT")
		}
		for _, statement := range statements {
			writes = append(writes, func() error { return a.Exec(statement).Error })
		}
		for _, write := range writes {
			changes(b, byID[User](1), write)
			changes(b, byID[User](1), write)
		}

		require.NoError(t, a.Raw("SELECT updated_at FROM users WHERE id = 1").Scan(new(time.Time)).Error)
		changes(b, byID[Order](1), func() error {
			return a.Raw("WITH gone AS (DELETE FROM orders WHERE id = 1 RETURNING id) SELECT count(*) FROM gone").Scan(new(int)).Error
		})
		warm(b, byID[User](1))
		changes(b, byID[Order](2), func() error { return a.Exec("TRUNCATE orders").Error })
		hit(b, byID[User](1))
	})
}

func TestWritesThatNameNoID(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(), w.start()
	for _, write := range []func() *gorm.DB{
		func() *gorm.DB { return a.Model(&User{}).Where("age > ?", 30).Update("name", "senior") },
		func() *gorm.DB {
			return a.Model(&User{}).Where("age > ?", 30).UpdateColumn("age", gorm.Expr("age + 1"))
		},
		func() *gorm.DB {
			upsert := clause.OnConflict{Columns: []clause.Column{{Name: "email"}}, DoUpdates: clause.AssignmentColumns([]string{"name"})}
			return a.Clauses(upsert).CreateInBatches([]User{{Name: "robert", Email: "bob@example.com"}, {Name: "kate", Email: "cat@example.com"}}, 1)
		},
		func() *gorm.DB { return a.Where("age > ?", 30).Delete(&User{}) },
	} {
		warm(b, byID[User](1))
		changes(b, byID[User](2), func() error {
			result := write()
			require.EqualValues(t, 2, result.RowsAffected)
			return result.Error
		})
		hit(b, byID[User](1))
	}
}

func TestAbsenceEndsWithTheInsert(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(), w.start()
	for i, insert := range []func() *gorm.DB{
		func() *gorm.DB { return a.Create(&User{Email: "4"}) },
		func() *gorm.DB { return a.FirstOrCreate(&User{}, User{Email: "5"}) },
		func() *gorm.DB { return a.Table("users").Create(map[string]any{"email": "6"}) },
		func() *gorm.DB { return a.Exec("INSERT INTO users (email) SELECT '7'") },
	} {
		id := 4 + i
		warm(b, byID[User](id))
		require.Zero(t, b.statements(func() { require.ErrorIs(t, byID[User](id)(b.DB, new(User)).Error, gorm.ErrRecordNotFound) }))
		changes(b, func(db *gorm.DB, u *[]User) *gorm.DB { return db.Find(u, id) }, func() error { return insert().Error })
		same(b, byID[User](id))
	}
	require.NoError(t, a.Delete(&User{ID: 1}).Error)
	changes(b, byID[User]("001"), func() error { return a.Unscoped().Model(&User{ID: 1}).Update("deleted_at", nil).Error })
}

func TestTriggersAndCascades(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	w.exec(`CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.updated_at = clock_timestamp(); RETURN NEW; END $$;
		CREATE TRIGGER touch BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION touch()`)
	a, b := w.start(), w.start()
	warm(b, byID[User](2))
	changes(b, byID[User](1), func() error { return a.Exec("UPDATE users SET age = age WHERE id = 1").Error })
	hit(b, byID[User](2))

	// The writer has not heard of this trigger when it starts to write.
	require.NoError(t, b.Exec(`CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS
			$$ BEGIN UPDATE users SET age = age + 1 WHERE id = NEW.user_id; RETURN NEW; END $$;
		CREATE CONSTRAINT TRIGGER tally AFTER INSERT ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION tally()`).Error)
	order := func() error { return a.Create(&Order{UserID: 1}).Error }
	changes(b, byID[User](1), order)
	warm(b, byID[Company](1))
	changes(b, byID[User](1), order)
	changes(b, byID[Order](3), func() error { return a.Unscoped().Delete(&User{ID: 2}).Error })
	hit(b, byID[Company](1))
}

func TestPartitions(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.exec(`CREATE TABLE greetings (id bigint PRIMARY KEY, name text) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF greetings FOR VALUES FROM (0) TO (10);
		CREATE TABLE high PARTITION OF greetings DEFAULT; INSERT INTO greetings VALUES (1, 'hi')`)
	a, b := w.start(), w.start()
	high := func(db *gorm.DB, g *[]Greeting) *gorm.DB { return db.Table("high").Find(g) }
	changes(b, byID[Greeting](1), func() error { return a.Exec("UPDATE low SET name = 'hello'").Error })
	changes(b, high, func() error { return a.Exec("UPDATE greetings SET id = 11").Error })
	changes(b, byID[Greeting](11), func() error { return a.Exec("ALTER TABLE greetings DETACH PARTITION high").Error })
}

func TestMigrations(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newWorld(t)
		a, b := w.start(mode), w.start()
		models := []any{&Company{}, &Role{}, &User{}, &Order{}, &Greeting{}}
		require.NoError(t, a.AutoMigrate(models...))
		require.NoError(t, a.Create(&Greeting{Name: "hi"}).Error)
		warm(b, byID[Greeting](1))

		require.NoError(t, a.AutoMigrate(models...))
		hit(b, byID[Greeting](1))

		changes(b, func(db *gorm.DB, names *[]string) *gorm.DB { return db.Table("greetings").Pluck("name", names) }, func() error {
			return a.Exec("ALTER TABLE greetings ALTER name TYPE text USING upper(name)").Error
		})
		require.NoError(t, a.Exec("CREATE INDEX CONCURRENTLY ON greetings (name)").Error)
		require.NoError(t, a.Exec("VACUUM greetings").Error)

		// The Migrator sees the real catalog, also after a change from outside.
		for _, column := range []string{"one", "two"} {
			w.exec("ALTER TABLE orders ADD " + column + " int")
			require.True(t, b.Migrator().HasColumn(&Order{}, column))
		}
	})
}

type Item struct {
	ID       int64
	TenantID int64  `gorm:"index"`
	Code     string `gorm:"uniqueIndex"`
	Stock    int
}

func TestWritesInOneTenantLeaveTheOthersCached(t *testing.T) {
	t.Parallel()
	const tenants = 50
	w := newWorld(t, &Item{})
	w.exec(fmt.Sprintf("INSERT INTO items (tenant_id, code) SELECT i %% %d, i FROM generate_series(1, %d) i", tenants, 10*tenants))
	a, b := w.start(), w.start()
	readTenant := func(tenant int) (statements int) {
		_, row := same(b, byID[Item](tenants+tenant))
		_, byCode := same(b, func(db *gorm.DB, i *Item) *gorm.DB { return db.First(i, Item{Code: fmt.Sprint(tenants + tenant)}) })
		_, list := same(b, func(db *gorm.DB, i *[]Item) *gorm.DB { return db.Order("id").Find(i, "tenant_id = ?", tenant) })
		_, count := same(b, func(db *gorm.DB, n *int64) *gorm.DB { return db.Model(&Item{}).Where("tenant_id = ?", tenant).Count(n) })
		return row + byCode + list + count
	}
	for tenant := range tenants {
		readTenant(tenant)
	}
	for _, write := range []func() *gorm.DB{
		func() *gorm.DB { return a.Save(&Item{ID: tenants, TenantID: 1, Code: "moved"}) },
		func() *gorm.DB { return a.Create(&Item{Code: "new"}) },
		func() *gorm.DB { return a.Delete(&Item{ID: 2 * tenants}) },
		func() *gorm.DB { return a.Model(&Item{}).Where("tenant_id = 0 AND stock IS NULL").Update("stock", 5) },
	} {
		require.NoError(t, write().Error)
		require.NotZero(t, readTenant(0)+readTenant(1))
		for tenant := 2; tenant < tenants; tenant++ {
			require.Zero(t, readTenant(tenant), "tenant %d", tenant)
		}
	}
}

func TestWriteOfMoreRowsThanCanBeNamed(t *testing.T) {
	t.Parallel()
	w := newWorld(t, &Greeting{}, &Company{})
	w.exec(`INSERT INTO greetings SELECT i, repeat('x', 100) FROM generate_series(1, 30000) i`)
	a, b := w.start(func(s *setup) { s.MaxResultBytes = 1000 }), w.start()
	warm(b, byID[Company](1))
	changes(b, byID[Greeting](30_000), func() error {
		// The rows outgrow the read-ahead, so the commit comes with Close.
		rows, err := a.Raw("UPDATE greetings SET name = upper(name) RETURNING *").Rows()
		require.NoError(t, err)
		require.True(t, rows.Next())
		return rows.Close()
	})
	hit(b, byID[Company](1))
}

func TestSecondDeleteCatchesWhatLandsLate(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(func(s *setup) { s.DeleteDelay = 2 * time.Second }), w.start()
	rename(t, a.DB, 1, "anna")
	require.NoError(t, a.cache.Close(t.Context()))
	warm(b, byID[User](1))
	w.exec("UPDATE users SET name = 'late' WHERE id = 1")
	require.Eventually(t, func() bool { return ask(b.DB, byID[User](1)).Value.Name == "late" }, patience, 10*time.Millisecond)
}
