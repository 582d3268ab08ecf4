package testenv_test

import (
	"net/url"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestProxyRefusesDelaysAndHangs(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	proxy := testenv.NewProxy(t, server.Addr)
	rdb := redis.NewClient(&redis.Options{Addr: proxy.Addr, MaxRetries: -1, ContextTimeoutEnabled: true})
	defer rdb.Close()
	require.NoError(t, rdb.Ping(t.Context()).Err())

	proxy.Refuse()
	require.Error(t, rdb.Ping(t.Context()).Err(), "an open connection")
	require.Error(t, rdb.Ping(t.Context()).Err(), "a new connection")
	proxy.Heal()
	require.NoError(t, rdb.Ping(t.Context()).Err())

	proxy.Delay(20 * time.Millisecond)
	start := time.Now()
	require.NoError(t, rdb.Ping(t.Context()).Err())
	assert.GreaterOrEqual(t, time.Since(start), 40*time.Millisecond)

	proxy.Hang()
	require.Error(t, rdb.Set(briefly(t), "key", "late", 0).Err())
	assert.Zero(t, server.Admin.Exists(t.Context(), "key").Val())
	proxy.Heal()
	require.Eventually(t, func() bool {
		return server.Admin.Get(t.Context(), "key").Val() == "late"
	}, time.Minute, 10*time.Millisecond)
}

func TestProxyLosesTheReplyToACommit(t *testing.T) {
	t.Parallel()
	dsn := testenv.Database(t)
	target, err := url.Parse(dsn)
	require.NoError(t, err)
	proxy := testenv.NewProxy(t, target.Host)
	db, _ := testenv.Open(t, testenv.Redirect(t, dsn, proxy.Addr))
	exec(t, db, "CREATE TABLE items (id int)")

	dropped := proxy.DropReply("COMMIT\x00")
	tx, err := db.Begin()
	require.NoError(t, err)
	_, err = tx.Exec("INSERT INTO items VALUES (1)")
	require.NoError(t, err)
	require.Error(t, tx.Commit())
	<-dropped
	assert.Equal(t, 1, scalar[int](t, db, "SELECT count(*) FROM items"))
}
