package testenv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"
	"github.com/testcontainers/testcontainers-go"
)

// containers is the backend that runs images through testcontainers.
type containers struct {
	postgres, redis string
}

// A containerSpec works with both the official image and the Debian one.
type containerSpec struct {
	image, user, port string

	script string // starts the server with args as "$@"
	args   []string
	ping   func(ctx context.Context, addr string) error
}

func (c containers) startPostgres(ctx context.Context, s *Servers) (string, error) {
	return runContainer(ctx, s, containerSpec{
		image: c.postgres, user: "postgres", port: "5432/tcp",
		script: `initdb --pgdata=/tmp/data ` + strings.Join(initdbArgs, " ") + ` &&
			echo 'host all all all trust' >/tmp/data/pg_hba.conf &&
			postgres -D /tmp/data -h '*' -k '' "$@"`,
		args: settingFlags(testSettings),
		ping: func(ctx context.Context, addr string) error { return pingPostgres(ctx, superuserDSN(addr)) },
	})
}

func (c containers) startRedis(ctx context.Context, s *Servers) (string, error) {
	return runContainer(ctx, s, containerSpec{
		image: c.redis, user: "redis", port: "6379/tcp",
		// The official image's entry point loads its modules.
		script: `$(command -v docker-entrypoint.sh) redis-server "$@"`,
		args:   []string{"--protected-mode", "no", "--save", "", "--dir", "/tmp"},
		ping:   pingRedis,
	})
}

// runContainer starts a container that lives for as long as this process holds
// its standard input open. So it is removed even if the process is killed.
func runContainer(ctx context.Context, s *Servers, spec containerSpec) (addr string, err error) {
	port := network.MustParsePort(spec.port)
	loopback := netip.MustParseAddr("127.0.0.1")
	ctr, err := testcontainers.Run(ctx, spec.image,
		testcontainers.WithEntrypoint("sh", "-c", "{ "+spec.script+"; } & read eof", "sh"),
		testcontainers.WithCmd(spec.args...),
		testcontainers.WithExposedPorts(spec.port),
		testcontainers.WithConfigModifier(func(config *container.Config) {
			config.User = spec.user
			config.OpenStdin, config.StdinOnce = true, true
			config.Volumes = map[string]struct{}{"/tmp": {}} // faster than the image's layers
		}),
		testcontainers.WithHostConfigModifier(func(host *container.HostConfig) {
			host.AutoRemove = true
			host.ShmSize = 256 << 20
			host.PortBindings = network.PortMap{port: {{HostIP: loopback}}}
		}),
	)
	if err == nil {
		err = tether(ctx, s, ctr.GetContainerID())
	}
	if err != nil {
		return "", errors.Join(err, testcontainers.TerminateContainer(ctr, testcontainers.StopTimeout(0)))
	}
	mapped, err := ctr.MappedPort(ctx, spec.port)
	if err != nil {
		return "", err
	}
	addr = net.JoinHostPort(loopback.String(), mapped.Port())
	if err := poll(ctx, func(ctx context.Context) error { return spec.ping(ctx, addr) }); err != nil {
		return "", fmt.Errorf("%s: %w\n%s", spec.image, err, containerLog(ctx, ctr))
	}
	return addr, nil
}

// tether holds a container's standard input open until s is closed.
func tether(ctx context.Context, s *Servers, id string) error {
	docker, err := testcontainers.NewDockerClientWithOpts(ctx)
	if err != nil {
		return err
	}
	s.onClose(docker.Close)
	stdin, err := docker.ContainerAttach(ctx, id, client.ContainerAttachOptions{Stream: true, Stdin: true})
	if err != nil {
		return err
	}
	s.onClose(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		removed := docker.ContainerWait(ctx, id, client.ContainerWaitOptions{Condition: container.WaitConditionRemoved})
		stdin.Close()
		select {
		case <-removed.Result:
			return nil
		case err := <-removed.Error:
			return fmt.Errorf("remove container %.12s: %w", id, err)
		}
	})
	return nil
}

func containerLog(ctx context.Context, ctr testcontainers.Container) []byte {
	log, err := ctr.Logs(ctx)
	if err != nil {
		return nil
	}
	defer log.Close()
	text, _ := io.ReadAll(log)
	return text
}
