package testenv

import (
	"bytes"
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/moby/client"
	"github.com/testcontainers/testcontainers-go"
	tclog "github.com/testcontainers/testcontainers-go/log"
)

const (
	officialPostgres = "postgres:15"
	officialRedis    = "redis:8"
)

//go:embed debian-image.sh
var debianImageScript string

// findImages returns the container backend, once Docker has both its images.
func findImages(ctx context.Context) (backend, error) {
	// The reaper is one more image to pull; see runContainer for what replaces it.
	if err := os.Setenv("TESTCONTAINERS_RYUK_DISABLED", "true"); err != nil {
		return nil, err
	}
	tclog.SetDefault(tclog.NewNoopLogger())
	provider, err := testcontainers.NewDockerProvider()
	if err != nil {
		return nil, fmt.Errorf("no Docker engine: %w", err)
	}
	defer provider.Close()
	docker := provider.Client()
	if _, err := docker.Ping(ctx, client.PingOptions{}); err != nil {
		return nil, fmt.Errorf("no Docker engine: %w", err)
	}
	if !strings.HasPrefix(docker.DaemonHost(), "unix://") {
		return nil, fmt.Errorf("the Docker engine at %s may be on another machine", docker.DaemonHost())
	}

	// Test binaries run side by side: one gets the images, and the rest find them.
	lock, err := os.Create(filepath.Join(os.TempDir(), "cacheplugin-images-"+strconv.Itoa(os.Getuid())+".lock"))
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return nil, err
	}

	var images containers
	if images.postgres, err = findImage(ctx, docker, "postgres", officialPostgres); err != nil {
		return nil, err
	}
	if images.redis, err = findImage(ctx, docker, "redis", officialRedis); err != nil {
		return nil, err
	}
	return images, nil
}

// findImage prefers the official image. An image built earlier records that
// the pull failed, so the registry is not tried again.
func findImage(ctx context.Context, docker client.APIClient, server, official string) (string, error) {
	built := fmt.Sprintf("cacheplugin-debian-%s:%.4x", server, sha256.Sum256([]byte(debianImageScript)))
	for _, image := range []string{official, built} {
		if _, err := docker.ImageInspect(ctx, image); err == nil {
			return image, nil
		}
	}
	fmt.Fprintf(os.Stderr, "testenv: pulling %s\n", official)
	pullErr := pullImage(ctx, docker, official)
	if pullErr == nil {
		return official, nil
	}
	fmt.Fprintf(os.Stderr, "testenv: cannot pull %s, building %s from Debian's packages\n", official, built)
	if err := buildImage(ctx, docker, server, built); err != nil {
		return "", fmt.Errorf("pull %s: %w; build %s: %w", official, pullErr, built, err)
	}
	return built, nil
}

// pullImage tries once, where testcontainers would retry for minutes.
func pullImage(ctx context.Context, docker client.APIClient, image string) error {
	pull, err := docker.ImagePull(ctx, image, client.ImagePullOptions{})
	if err != nil {
		return err
	}
	defer pull.Close()
	if err := pull.Wait(ctx); err != nil {
		return err
	}
	_, err = docker.ImageInspect(ctx, image)
	return err
}

func buildImage(ctx context.Context, docker client.APIClient, server, image string) error {
	var complaints bytes.Buffer
	script := exec.CommandContext(ctx, "bash", "-c", debianImageScript, "debian-image.sh", server)
	script.Stderr = &complaints
	files, err := script.Output()
	if err != nil {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(complaints.Bytes()))
	}
	source := client.ImageImportSource{Source: bytes.NewReader(files), SourceName: "-"}
	progress, err := docker.ImageImport(ctx, source, image, client.ImageImportOptions{})
	if err != nil {
		return err
	}
	defer progress.Close()
	report, err := io.ReadAll(progress)
	if _, missing := docker.ImageInspect(ctx, image); missing != nil {
		return errors.Join(fmt.Errorf("import: %s", report), err)
	}
	return nil
}
