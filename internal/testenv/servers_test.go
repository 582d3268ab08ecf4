package testenv_test

import (
	"net/url"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestStartGivesServersUntilClose(t *testing.T) {
	t.Setenv("CACHEPLUGIN_POSTGRES_URL", "")
	t.Setenv("CACHEPLUGIN_REDIS_ADDR", "")
	servers, err := testenv.Start(t.Context())
	require.NoError(t, err)
	defer servers.Close()

	dsn, err := servers.NewDatabase(t.Context())
	require.NoError(t, err)
	db, _ := testenv.Open(t, dsn)
	assert.Equal(t, "logical", scalar[string](t, db, "SHOW wal_level"))
	assert.Equal(t, "on", scalar[string](t, db, "SHOW is_superuser"))
	assert.True(t, scalar[bool](t, db, "SELECT now() AT TIME ZONE 'Asia/Tokyo' > now() AT TIME ZONE 'UTC'"))
	exec(t, db, "CREATE EXTENSION citext; DO $$ BEGIN END $$")
	rdb := redis.NewClient(&redis.Options{Addr: servers.RedisAddr})
	require.NoError(t, rdb.Ping(t.Context()).Err())
	require.NoError(t, rdb.Close())

	require.NoError(t, servers.Close())
	require.NoError(t, servers.Close())
	assert.Error(t, db.Ping())
}

func TestStartLeavesGivenServersAsTheyWere(t *testing.T) {
	given, redisAddr := testenv.Database(t), testenv.RedisAddr(t)
	t.Setenv("CACHEPLUGIN_POSTGRES_URL", given)
	t.Setenv("CACHEPLUGIN_REDIS_ADDR", redisAddr)
	servers, err := testenv.Start(t.Context())
	require.NoError(t, err)
	assert.Equal(t, redisAddr, servers.RedisAddr)
	dsn, err := servers.NewDatabase(t.Context())
	require.NoError(t, err)
	created, err := url.Parse(dsn)
	require.NoError(t, err)

	db, _ := testenv.Open(t, given)
	exists := "SELECT count(*) = 1 FROM pg_database WHERE datname = '" + created.Path[1:] + "'"
	assert.True(t, scalar[bool](t, db, exists))
	require.NoError(t, servers.Close())
	assert.False(t, scalar[bool](t, db, exists))
}

func TestStartNamesABadVariable(t *testing.T) {
	t.Setenv("CACHEPLUGIN_POSTGRES_URL", "")
	t.Setenv("CACHEPLUGIN_REDIS_ADDR", "")
	for variable, want := range map[string]string{
		"CACHEPLUGIN_POSTGRES_URL": "want a URL",
		"CACHEPLUGIN_REDIS_ADDR":   "want host:port",
		"CACHEPLUGIN_SERVERS":      "want native or docker",
	} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "nonsense")
			_, err := testenv.Start(t.Context())
			assert.ErrorContains(t, err, variable)
			assert.ErrorContains(t, err, want)
		})
	}
}
