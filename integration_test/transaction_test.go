package integration_test

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

func TestLockingReadsTakeTheirLocks(t *testing.T) {
	t.Parallel()
	a := newShop(t).start()
	warm(a, byID[Order](1))
	for round, lock := range []read[Order]{
		func(tx *gorm.DB, o *Order) *gorm.DB {
			return tx.Clauses(clause.Locking{Strength: "UPDATE"}).First(o, 1)
		},
		func(tx *gorm.DB, o *Order) *gorm.DB {
			return tx.Raw("SELECT * FROM orders WHERE id = 1\nfor  update").Scan(o)
		},
	} {
		require.Equal(t, 40, a.statements(func() {
			var all sync.WaitGroup
			for range 20 {
				all.Go(func() {
					assert.NoError(t, a.Transaction(func(tx *gorm.DB) error {
						var order Order
						return errors.Join(lock(tx, &order).Error, tx.Model(&order).Update("total", order.Total+1).Error)
					}))
				})
			}
			all.Wait()
		}))
		require.Equal(t, 30+20*round, warm(a, byID[Order](1)).Total)
		bypassed(a, lock)
	}
}

func TestInvalidationWaitsForTheCommit(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		a, b := w.start(mode, func(s *setup) { s.DeleteDelay = time.Nanosecond }), w.start()
		tx := a.Begin()
		rename(t, tx, 1, "anna")
		require.Equal(t, "anna", ask(tx, byID[User](1)).Value.Name)
		require.Equal(t, "ann", warm(b, byID[User](1)).Name)

		// Between the fence and the commit, nothing is served and nothing is stored.
		hold := a.counter.HoldBefore("COMMIT")
		committed := make(chan error)
		go func() { committed <- tx.Commit().Error }()
		hold.Wait(t)
		bypassed(b, byID[User](1))
		hold.Release()
		require.NoError(t, <-committed)
		require.Equal(t, "anna", warm(b, byID[User](1)).Name)
	})
}

func TestRolledBackDataIsNeverServed(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		a := w.start(mode)
		undo := errors.New("undo")
		warm(a, allUsers)
		require.ErrorIs(t, a.Transaction(func(tx *gorm.DB) error {
			rename(t, tx, 1, "never")
			require.Equal(t, "never", ask(tx, allUsers).Value[0].Name)
			return undo
		}), undo)
		hit(a, allUsers)

		require.NoError(t, a.Transaction(func(tx *gorm.DB) error {
			rename(t, tx, 1, "anna")
			require.Error(t, tx.Transaction(func(tx *gorm.DB) error {
				rename(t, tx, 2, "never")
				return tx.Create(&User{Email: "ann@example.com"}).Error
			}))
			return nil
		}))
		users := warm(a, allUsers)
		require.Equal(t, []string{"anna", "bob"}, []string{users[0].Name, users[1].Name})

		ctx, cancel := context.WithCancel(t.Context())
		tx := a.WithContext(ctx).Begin()
		rename(t, tx, 1, "never")
		cancel()
		require.Error(t, tx.Commit().Error)
		hit(a, allUsers)
	})
}

func TestTransactionsKeepTheirOwnSnapshots(t *testing.T) {
	t.Parallel()
	a := newShop(t).start()
	older := a.Begin(&sql.TxOptions{Isolation: sql.LevelRepeatableRead})
	defer older.Rollback()
	require.Len(t, ask(older, allUsers).Value, 3)
	require.NoError(t, a.Create(&User{Email: "4"}).Error)
	uncommitted := a.Begin()
	defer uncommitted.Rollback()
	require.NoError(t, uncommitted.Create(&User{Email: "5"}).Error)

	hold := a.counter.HoldBefore(`FROM "users"`)
	fromPool := make(chan []User)
	go func() { fromPool <- ask(a.DB, allUsers).Value }()
	hold.Wait(t)
	require.Len(t, ask(older, allUsers).Value, 3)
	require.Len(t, ask(uncommitted, allUsers).Value, 5)
	hold.Release()
	require.Len(t, <-fromPool, 4)
	require.Len(t, warm(a, allUsers), 4)
}

func TestEveryWayToCommitInvalidates(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		a, b := w.prepare(mode), w.start()
		early, earlyPrepared := a.WithContext(t.Context()), a.Session(&gorm.Session{PrepareStmt: true})
		const older = "UPDATE users SET age = age + 1 WHERE id = 1"
		require.NoError(t, earlyPrepared.Exec(older).Error)
		require.NoError(t, a.Use(a.cache))
		pool, err := a.DB.DB()
		require.NoError(t, err)
		require.Same(t, a.pool, pool)

		write := func(db *gorm.DB) error { return db.Exec(older).Error }
		// The reader fills its cache again while the write is uncommitted.
		writeAndRefill := func(db *gorm.DB) error {
			err := write(db)
			same(b, byID[User](1))
			return err
		}
		for name, commit := range map[string]func() error{
			"prepared session":    func() error { return a.Session(&gorm.Session{PrepareStmt: true}).Transaction(writeAndRefill) },
			"handle before Use":   func() error { return write(early) },
			"its transaction":     func() error { return early.Transaction(writeAndRefill) },
			"prepared before Use": func() error { return errors.Join(write(earlyPrepared), earlyPrepared.Transaction(writeAndRefill)) },
			"connection":          func() error { return a.Connection(write) },
			"transaction on a connection": func() error {
				return a.Connection(func(conn *gorm.DB) error { return conn.Transaction(writeAndRefill) })
			},
			"BEGIN on a connection": func() error {
				return a.Connection(func(conn *gorm.DB) error {
					return errors.Join(conn.Exec("BEGIN").Error, writeAndRefill(conn), conn.Exec("COMMIT").Error)
				})
			},
			"COMMIT as a statement": func() error {
				tx := a.Begin()
				defer tx.Rollback()
				err := errors.Join(writeAndRefill(tx), tx.Exec("COMMIT").Error)
				same(b, byID[User](1))
				return errors.Join(err, write(tx))
			},
			"the caller's own transaction": func() error {
				tx, err := a.pool.Begin()
				require.NoError(t, err)
				own := a.WithContext(t.Context())
				own.Statement.ConnPool = tx
				for range 20 {
					require.NoError(t, writeAndRefill(own))
				}
				return tx.Commit()
			},
			"the transaction taken out": func() error {
				return a.Transaction(func(db *gorm.DB) error {
					inner := db.Statement.ConnPool
					if prepared, ok := inner.(*gorm.PreparedStmtTX); ok {
						inner = prepared.Tx
					}
					_, err := inner.(*sql.Tx).Exec(older)
					return err
				})
			},
		} {
			t.Log(name)
			changes(b, byID[User](1), commit)
		}
	})
}

func TestFailedAutocommitReportsWhatPlainGORMDoes(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		w.exec("ALTER TABLE companies ADD UNIQUE (name) INITIALLY DEFERRED")
		a := w.start(mode)
		for _, write := range []func(*gorm.DB) error{
			func(db *gorm.DB) error { return db.Create(&Company{Name: "acme"}).Error },
			func(db *gorm.DB) error { return db.Exec("UPDATE companies SET name = 'acme'").Error },
			func(db *gorm.DB) error { return db.Exec("UPDATE companies SET nme = ?", 1).Error },
			func(db *gorm.DB) error { return db.Exec("UPDATE companies SET name = 'unterminated").Error },
		} {
			require.EqualError(t, write(a.DB), write(w.plain).Error())
		}
		require.Zero(t, a.pool.Stats().InUse)
	})
}

func TestPoolOfOneConnection(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		a := newShop(t).prepare(mode)
		a.pool.SetMaxOpenConns(1)
		require.NoError(t, a.Use(a.cache))
		require.NoError(t, a.AutoMigrate(&Greeting{}))
		for range 2 {
			changes(a, allUsers, func() error {
				return a.Transaction(func(tx *gorm.DB) error {
					return errors.Join(allUsers(tx, new([]User)).Error, tx.Model(&User{ID: 1}).Update("age", gorm.Expr("age + 1")).Error)
				})
			})
			changes(a, allUsers, func() error { return a.Exec("UPDATE users SET age = age + ?", 1).Error })
		}
	})
}

func TestRowThatHasOnlyHitFailsInAFailedTransactionAsItWould(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	prepared := func(s *setup) { s.gorm.PrepareStmt = true }
	name := func(db *gorm.DB, name *string) *gorm.DB {
		return &gorm.DB{Error: db.Raw("SELECT name FROM users WHERE id = 1").Row().Scan(name)}
	}
	a := w.start(prepared)
	inBothTiers(w.start(prepared), a, name)
	tx := a.Begin()
	defer tx.Rollback()
	require.Error(t, tx.Exec("SELECT 1 / 0").Error)
	require.Contains(t, ask(tx, name).Error, "current transaction is aborted")
}
