package integration_test

import (
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestRollingDeploy(t *testing.T) {
	scenarios{
		"different configs": func(t *testing.T) {
			w := newShop(t)
			reader := w.start()
			for i, config := range []func(*setup){
				func(s *setup) { s.Tables = []cacheplugin.Table{{Model: &User{}, Skip: true}} },
				func(s *setup) { s.Tables, s.OnlyListed = []cacheplugin.Table{{Model: &Role{}}}, true },
				func(s *setup) { s.TTL, s.DeleteDelay, s.MemoryBytes = time.Second, time.Millisecond, -1 },
				func(s *setup) { s.NoRedisTier, s.gorm.PrepareStmt = true, true },
				func(s *setup) { s.Shadow = true },
			} {
				other := w.start(config)
				changes(reader, byID[User](1), func() error { return other.Model(&User{ID: 1}).Update("age", i).Error })
				same(other, byID[User](1))
				require.NoError(t, reader.Model(&User{ID: 1}).Update("age", 99).Error)
				same(other, byID[User](1))
			}
		},
		// The old instance has never heard that age is a key column.
		"different catalogs": func(t *testing.T) {
			w := newShop(t)
			old := w.start()
			w.exec("CREATE INDEX ON users (age)")
			byAge := func(db *gorm.DB, users *[]User) *gorm.DB { return db.Find(users, "age = ?", 70) }
			newer := w.start()
			changes(newer, byAge, func() error { return old.Model(&User{ID: 1}).Update("age", 70).Error })
			changes(old, byAge, func() error { return newer.Model(&User{ID: 1}).Update("age", 71).Error })
		},
		"a fence in a later format": func(t *testing.T) {
			w := worldOn(t, testenv.Database(t), testenv.StartRedis(t).Addr)
			w.stock()
			in, admin := w.start(), redis.NewClient(&redis.Options{Addr: w.redisAddr})
			defer admin.Close()
			changes(in, byID[User](1), func() error {
				w.exec("UPDATE users SET name = 'new' WHERE id = 1")
				slot := strings.TrimSuffix(admin.Keys(t.Context(), "*}:head").Val()[0], "head")
				_, err := admin.TxPipelined(t.Context(), func(pipe redis.Pipeliner) error {
					pipe.RPush(t.Context(), slot+"log", "F0123456789abcdef\x02of a later version")
					pipe.HIncrBy(t.Context(), slot+"head", "seq", 1)
					return nil
				})
				time.Sleep(5 * time.Millisecond) // its wait for read leases
				return err
			})
		},
		"the first deploy, through shadow mode": func(t *testing.T) {
			w := newShop(t)
			shadow := w.start(func(s *setup) { s.Shadow = true })
			same(shadow, byID[User](1))
			rename(t, w.plain, 1, "from an instance without the plugin")
			same(shadow, byID[User](1))
			same(shadow, byID[User](2))
			rename(t, w.plain, 2, "its last write")

			require.NoError(t, shadow.cache.Invalidate(t.Context()))
			changes(w.start(), byID[User](2), func() error { return shadow.Model(&User{ID: 2}).Update("name", "new").Error })
		},
	}.run(t)
}
