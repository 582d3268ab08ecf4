package integration_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/changefeed"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// A cachectl is the built command, and all of its environment.
type cachectl struct {
	t    *testing.T
	path string
	env  []string
}

const secret = "hunter2"

// run requires an exit code, and returns all that was printed.
func (c cachectl) run(code int, args ...string) string {
	c.t.Helper()
	command := exec.Command(c.path, args...)
	command.Env = append([]string{}, c.env...)
	output, _ := command.CombinedOutput() // the code says how it ended
	require.Equal(c.t, code, command.ProcessState.ExitCode(), "%v: %s", args, output)
	require.NotContains(c.t, string(output), secret, args)
	if len(args) > 0 && args[len(args)-1] == "--json" {
		require.True(c.t, json.Valid(output), "%s", output)
		var compact bytes.Buffer
		require.NoError(c.t, json.Compact(&compact, output))
		return compact.String()
	}
	return string(output)
}

func TestCachectl(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "cachectl")
	output, err := exec.Command("go", "build", "-o", path, "../cmd/cachectl").CombinedOutput()
	require.NoError(t, err, "%s", output)
	for name, test := range map[string]func(*testing.T, cachectl){
		"controls the fleet": cachectlControls, "changes nothing by looking": cachectlLooks, "doctor": cachectlDoctor,
		"addresses": cachectlAddresses, "mistakes": cachectlMistakes,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, cachectl{t: t, path: path})
		})
	}
}

func cachectlControls(t *testing.T, c cachectl) {
	w := newWorld(t)
	w.exec(articleTables)
	in := w.start()
	c.env = []string{"DATABASE_URL=" + w.dsn, "REDIS_URL=redis://" + w.redisAddr}
	assert.Contains(t, c.run(0, "status", "--json"), `"state":"open"`)

	for i, args := range [][]string{{"invalidate", "public.ARTICLES"}, {"invalidate", "--all"}} {
		warm(in, byID[Article](1))
		warm(in, rowsOf("others"))
		w.exec(fmt.Sprintf(`UPDATE articles SET name = '%d'`, i))
		c.run(0, args...)
		same(in, byID[Article](1))
		_, statements := same(in, rowsOf("others"))
		assert.Equal(t, i, statements)
	}
	assert.Contains(t, c.run(2, "invalidate", "articles", "nothing"), `there is no table "nothing"`)
	assert.Contains(t, c.run(3, "invalidate", "articles", "--redis", testenv.StartRedis(t).Addr), "does not hold the cache's log")

	warm(in, byID[Article](1))
	c.run(0, "off")
	w.exec(`UPDATE articles SET name = 'while off'`)
	bypassed(in, byID[Article](1))
	assert.Contains(t, c.run(1, "status"), "switched it off")
	assert.Equal(t, `{"result":"on"}`, c.run(0, "on", "--json"))
	warm(in, byID[Article](1))
}

func cachectlLooks(t *testing.T, c cachectl) {
	server := testenv.StartRedis(t)
	w := worldOn(t, testenv.Database(t), server.Addr)
	c.env = []string{"DATABASE_URL=" + w.dsn, "REDIS_ADDR=" + w.redisAddr}
	assert.Contains(t, c.run(1, "status"), "not installed")
	c.run(0, "doctor")
	for _, args := range [][]string{{"off"}, {"on"}, {"invalidate", "--all"}} {
		assert.Contains(t, c.run(3, args...), "check --postgres and --schema")
	}
	w.awaitCount(0, `pg_class WHERE relname = 'cacheplugin_epoch'`)

	require.NoError(t, w.start().cache.Close(t.Context()))
	state := func() (row, writes string) {
		require.NoError(t, w.plain.Raw(`SELECT (xmin, xmax, e)::text FROM cacheplugin_epoch e`).Scan(&row).Error)
		return row, server.Admin.InfoMap(t.Context()).Item("Persistence", "rdb_changes_since_last_save")
	}
	row, writes := state()
	require.NotEmpty(t, writes)
	c.run(0, "status")
	c.run(0, "doctor")
	rowAfter, writesAfter := state()
	assert.Equal(t, []string{row, writes}, []string{rowAfter, writesAfter})

	require.NoError(t, server.Admin.FlushAll(t.Context()).Err())
	assert.Contains(t, c.run(1, "status"), "lost its data")
}

func cachectlDoctor(t *testing.T, c cachectl) {
	server := testenv.StartRedis(t, "--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
	w := worldOn(t, testenv.StartPostgres(t).DSN, server.Addr)
	w.exec(articleTables, `CREATE VIEW recent AS SELECT now(), id FROM articles; ALTER TABLE others ENABLE ROW LEVEL SECURITY;
		CREATE ROLE app LOGIN PASSWORD '`+secret+`'`)
	w.start()
	c.env = []string{"DATABASE_URL=" + w.dsn, "REDIS_ADDR=" + w.redisAddr}
	found := c.run(0, "doctor")
	for _, want := range []string{"allkeys-lru can evict the log", `"recent": function: now()`, `"others": its rows depend on the session`} {
		assert.Contains(t, found, want)
	}
	assert.NotContains(t, found, `"articles"`)

	address, err := url.Parse(w.dsn)
	require.NoError(t, err)
	address.User = url.UserPassword("app", secret)
	assert.Contains(t, c.run(1, "doctor", "--postgres", address.String(), "--json"), "GRANT SELECT, INSERT, UPDATE ON")

	for rule, want := range map[string]string{"-info": "needs INFO", "-@scripting": "EVAL", "-zadd": "may not run ZADD"} {
		require.NoError(t, server.Admin.Do(t.Context(), "acl", "setuser", "app", "reset", "on", ">"+secret, "~*", "+@all", rule).Err())
		assert.Contains(t, c.run(1, "doctor", "--redis", "redis://app:"+secret+"@"+server.Addr), want)
	}

	w.exec(`CREATE TABLE keyless (id int); CREATE UNLOGGED TABLE scratch (id int)`)
	w.startFed(changefeed.Config{})
	assert.Contains(t, c.run(0, "doctor"), "running, but not for unlogged tables: scratch\n")
}

func cachectlAddresses(t *testing.T, c cachectl) {
	cluster, sentinel, locked := testenv.StartCluster(t), testenv.StartSentinel(t), testenv.StartRedis(t)
	require.NoError(t, locked.Admin.Do(t.Context(), "acl", "setuser", "app", "on", ">"+secret, "~*", "+@all").Err())
	for _, server := range []struct {
		options   redis.UniversalOptions
		addresses []string
	}{
		{redis.UniversalOptions{Addrs: cluster.Addrs}, []string{cluster.Addrs[1], "redis://" + cluster.Addrs[0] + "?addr=" + cluster.Addrs[2]}},
		{redis.UniversalOptions{Addrs: sentinel.Addrs, MasterName: sentinel.MasterName}, []string{"redis://" + sentinel.Addrs[0] + "?master_name=" + sentinel.MasterName}},
		{redis.UniversalOptions{Addrs: []string{locked.Addr}, DB: 2}, []string{" redis://app@" + locked.Addr + "/2 "}},
	} {
		client := redis.NewUniversalClient(&server.options)
		t.Cleanup(func() { _ = client.Close() })
		w := newWorld(t)
		w.exec(articleTables)
		in := w.start(func(s *setup) { s.Redis = client })
		dsn, err := url.Parse(w.dsn)
		require.NoError(t, err)
		password, _ := dsn.User.Password()
		c.env = []string{"PGUSER=" + dsn.User.Username(), "PGPASSWORD=" + password}
		if server.options.DB != 0 {
			c.env = append(c.env, "REDISCLI_AUTH="+secret)
		}
		keywords := fmt.Sprintf("host=%s port=%s dbname='%s' TimeZone=UTC", dsn.Hostname(), dsn.Port(), dsn.Path[1:])
		for _, address := range server.addresses {
			warm(in, byID[Article](1))
			w.exec(`UPDATE articles SET name = name || '!'`)
			c.run(0, "--postgres", keywords, "-redis="+address, "invalidate", "articles")
			same(in, byID[Article](1))
			c.run(0, "--postgres", keywords, "--redis", address, "doctor")
		}
		c.run(0, "status", "--postgres", testenv.StartPgBouncer(t, w.dsn))
	}
}

func cachectlMistakes(t *testing.T, c cachectl) {
	assert.Contains(t, c.run(0, "--help"), "Exit status")
	assert.Contains(t, c.run(0, "status", "-h"), "Exit status")

	hung := testenv.NewProxy(t, testenv.RedisAddr(t))
	hung.Hang()
	dsn := testenv.Database(t)
	c.env = []string{"DATABASE_URL=" + dsn}
	unreachable := "postgres://app:" + secret + "@" + hung.Addr + "/shop"
	for _, args := range []string{
		"", "start", "status now", "invalidate", "invalidate articles --all", "invalidate articles", "status --timeout 0s", "status --verbose --json",
		unreachable, "status " + unreachable, "status --timeout " + unreachable, "status --json=" + unreachable, "---postgres=" + unreachable,
		"status --postgres host=x password=" + secret,
		"status --postgres postgres://app:" + secret + "%zz@" + hung.Addr,
		"status --postgres postgres://127.0.0.1:1/" + secret + "@" + hung.Addr,
		"status --redis redis://app:" + secret + "/x@" + hung.Addr,
		"status --postgres host=/nowhere;Password=" + secret, "status --redis /nowhere,password=" + secret,
		"status --redis http://app:" + secret + "@" + hung.Addr,
	} {
		assert.NotEmpty(t, c.run(2, strings.Fields(args)...))
	}
	timeout := (300 * time.Millisecond).String()
	assert.Contains(t, c.run(3, "status", "--postgres", unreachable, "--timeout", timeout, "--json"), `{"error":"cannot reach PostgreSQL`)
	hung.Refuse()
	found := c.run(1, "doctor", "--postgres", unreachable, "--redis", "redis://:"+secret+"@"+hung.Addr)
	assert.Contains(t, found, "cannot reach PostgreSQL")
	assert.Contains(t, found, "cannot reach Redis")
}
