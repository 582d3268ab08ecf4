//go:build install

package integration_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// TestReadmeProgramOutsideTheCheckout installs the last commit as a user would.
// It compiles every dependency afresh, so it has a make target of its own.
func TestReadmeProgramOutsideTheCheckout(t *testing.T) {
	const module, version = "github.com/cacheplugin/cacheplugin", "v0.0.1"
	run := func(t *testing.T, dir string, env []string, args ...string) string {
		command := exec.CommandContext(t.Context(), args[0], args[1:]...)
		command.Dir, command.Env = dir, append(os.Environ(), env...)
		out, err := command.CombinedOutput()
		require.NoError(t, err, "%v: %s", args, out)
		return strings.TrimSpace(string(out))
	}
	readme, err := os.ReadFile("../README.md")
	require.NoError(t, err)
	program := regexp.MustCompile("(?s)```go\n(package main.*?)```").FindSubmatch(readme)[1]

	clone, proxy := t.TempDir(), t.TempDir()
	run(t, "..", nil, "git", "clone", "--quiet", ".", clone)
	run(t, clone, nil, "git", "tag", "--force", version)
	versions := filepath.Join(proxy, module, "@v")
	require.NoError(t, os.MkdirAll(versions, 0o755))
	run(t, clone, nil, "git", "archive", "--prefix="+module+"@"+version+"/", "--output="+filepath.Join(versions, version+".zip"), version)
	run(t, clone, nil, "cp", "go.mod", filepath.Join(versions, version+".mod"))
	require.NoError(t, os.WriteFile(filepath.Join(versions, version+".info"), []byte(`{"Version":"`+version+`"}`), 0o644))
	others := "file://" + run(t, "", nil, "go", "env", "GOMODCACHE") + "/cache/download," + run(t, "", nil, "go", "env", "GOPROXY")

	for source, env := range map[string][]string{
		"module zip": {"GOPROXY=file://" + proxy + "," + others},
		"git URL": {
			"GOPROXY=" + others, "GONOPROXY=" + module, "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
			"GIT_CONFIG_KEY_0=url.file://" + clone + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		},
	} {
		t.Run(source, func(t *testing.T) {
			app := t.TempDir()
			env = append(env, "GOMODCACHE="+t.TempDir(), "GOFLAGS=-modcacherw -trimpath -mod=mod", "GOSUMDB=off", "CGO_ENABLED=0",
				"DATABASE_URL="+testenv.Database(t), "REDIS_ADDR="+testenv.RedisAddr(t))
			require.NoError(t, os.WriteFile(filepath.Join(app, "main.go"), program, 0o644))
			run(t, app, env, "go", "mod", "init", "app")
			run(t, app, env, "go", "get", module+"@"+version)
			run(t, app, env, "go", "build")
			require.Equal(t, "Grace hits: 1 misses: 2", run(t, app, env, "./app"))
			require.NotRegexp(t, "testcontainers|opentelemetry|pglogrepl|testify", run(t, app, env, "go", "version", "-m", "app"))
		})
	}
}
