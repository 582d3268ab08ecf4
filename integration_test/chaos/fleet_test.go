//go:build unix

package chaos

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// patience bounds every wait for something that is bound to happen.
const patience = time.Minute

// A fleet is the servers, and the processes that use them.
type fleet struct {
	t          *testing.T
	random     *rand.Rand
	postgres   *testenv.Postgres
	redis      *testenv.Redis
	otherRedis *testenv.Redis
	processes  []*process
	history    *history
	stops      []freeze
	freezes    []freeze // the stops that outlasted a fence
	lives      int64
	complaints bytes.Buffer // what the processes that have ended wrote to standard error
}

// A process reaches each server through a proxy of its own.
type process struct {
	*fleet
	number              int16
	toRedis, toPostgres *testenv.Proxy

	command *exec.Cmd // nil while it is not running
	input   io.Closer
	stderr  bytes.Buffer
	drained chan struct{}
}

func newFleet(t *testing.T) *fleet {
	f := &fleet{
		t:      t,
		random: rand.New(rand.NewPCG(*seed, 0)),
		// A crash must not lose a commit, which would look like a stale read.
		postgres:   testenv.StartPostgres(t, "synchronous_commit=on", "max_connections=500"),
		redis:      testenv.StartRedis(t),
		otherRedis: testenv.StartRedis(t),
		history:    newHistory(),
	}
	var probing sync.WaitGroup // this process has the proxies, so its delays are everyone's
	probing.Go(func() {
		for t.Context().Err() == nil {
			f.history.add(nap(20 * time.Millisecond))
		}
	})
	t.Cleanup(probing.Wait)
	pool, _ := testenv.Open(t, f.postgres.DSN)
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}))
	require.NoError(t, err)
	require.NoError(t, db.AutoMigrate(&Register{}))
	for id := range int64(registers) {
		require.NoError(t, db.Create(register(id+1, 0)).Error)
	}
	for number := range int16(*processes) {
		p := &process{fleet: f, number: number, toRedis: testenv.NewProxy(t, f.redis.Addr), toPostgres: testenv.NewProxy(t, f.postgres.Addr)}
		p.heal()
		p.start(p.toRedis.Addr)
		t.Cleanup(p.kill)
		p.awaitWrite()
		f.processes = append(f.processes, p)
	}
	return f
}

func (p *process) start(redisAddr string) {
	p.lives++
	encoded, err := json.Marshal(orders{
		DSN: testenv.Redirect(p.t, p.postgres.DSN, p.toPostgres.Addr), Redis: redisAddr,
		Mode: int(p.number), Seed: *seed, Life: p.lives, Keys: *keys, Repeats: *repeats, Pause: *pause,
	})
	require.NoError(p.t, err)
	binary, err := os.Executable()
	require.NoError(p.t, err)
	command := exec.Command(binary)
	command.Env = append(os.Environ(), workerVariable+"="+string(encoded), "GORACE=halt_on_error=1")
	if *processes > 8 { // or their idle threads would take most of a small machine
		command.Env = append(command.Env, "GOMAXPROCS=1")
	}
	command.Stderr = &p.stderr
	p.input, err = command.StdinPipe()
	require.NoError(p.t, err)
	output, err := command.StdoutPipe()
	require.NoError(p.t, err)
	require.NoError(p.t, command.Start())

	p.command, p.drained = command, make(chan struct{})
	go func() {
		defer close(p.drained)
		reports, encoded := bufio.NewReaderSize(output, 1<<16), make([]byte, eventSize)
		for {
			if _, err := io.ReadFull(reports, encoded); err != nil {
				return
			}
			e := decodeEvent(encoded)
			e.process = p.number
			p.history.add(e)
		}
	}()
}

func (p *process) signal(signal syscall.Signal) {
	require.NoError(p.t, p.command.Process.Signal(signal))
}

func (p *process) wait() error {
	<-p.drained
	err := p.command.Wait()
	p.command = nil
	_, _ = p.stderr.WriteTo(&p.complaints) // never fails
	return err
}

func (p *process) kill() {
	if p.command != nil {
		p.signal(syscall.SIGKILL)
		assert.EqualError(p.t, p.wait(), "signal: killed", "it had ended by itself:\n%s", &p.complaints)
	}
}

func (p *process) heal() {
	p.toPostgres.Heal()
	p.toRedis.Heal()
	p.toRedis.Delay(*roundTrip / 2)
}

func (f *fleet) stop() {
	for _, p := range f.processes {
		require.NoError(f.t, p.input.Close())
	}
	for _, p := range f.processes {
		require.NoError(f.t, p.wait(), "%s", &f.complaints)
	}
}

// victim is never the first process, whose use of memory is followed through the run.
func (f *fleet) victim() *process { return f.processes[1+f.random.IntN(len(f.processes)-1)] }

// awaitHits returns when the fleet began to hit again, for longer than old leases
// could account for: every process, without a gap.
func (f *fleet) awaitHits() time.Duration {
	const steady = 1200 * time.Millisecond
	gap := 500*time.Millisecond + 8**pause
	began := clock()
	var resumed time.Duration
	for ; ; time.Sleep(20 * time.Millisecond) {
		oldest, now := f.oldestLastHit(), clock()
		switch {
		case oldest < max(began, now-gap):
			resumed = 0
		case resumed == 0:
			resumed = now
		case oldest > resumed+steady:
			return resumed
		}
		require.Less(f.t, now, began+patience, "hits did not resume")
	}
}

func (f *fleet) oldestLastHit() time.Duration {
	f.history.mu.Lock()
	defer f.history.mu.Unlock()
	oldest := clock()
	for _, p := range f.processes {
		oldest = min(oldest, f.history.lastHit[p.number])
	}
	return oldest
}
