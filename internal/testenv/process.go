package testenv

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"
)

// patience bounds every wait. It is long because it only ever ends a run that
// has already failed, and a busy machine must not cause that.
const patience = time.Minute

// A daemon is a native server that can be started more than once, always on
// the same address and in the same directory.
type daemon struct {
	dir   string
	port  string
	owner *syscall.Credential // nil: this process's user

	// quit ends the server and its children at once.
	quit syscall.Signal

	process *os.Process
	exited  chan struct{}
}

func newDaemon(name string, quit syscall.Signal) (*daemon, error) {
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	owner, err := unprivileged()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "cacheplugin-"+name+"-")
	if err != nil {
		return nil, err
	}
	d := &daemon{dir: dir, port: port, owner: owner, quit: quit}
	if err := d.own(dir); err != nil {
		return nil, errors.Join(err, d.remove())
	}
	return d, nil
}

func (d *daemon) addr() string { return net.JoinHostPort("127.0.0.1", d.port) }

func (d *daemon) path(name string) string { return filepath.Join(d.dir, name) }

func (d *daemon) own(path string) error {
	if d.owner == nil {
		return nil
	}
	return os.Chown(path, int(d.owner.Uid), int(d.owner.Gid))
}

func (d *daemon) writeFile(name, text string) error {
	return errors.Join(os.WriteFile(d.path(name), []byte(text), 0o600), d.own(d.path(name)))
}

func (d *daemon) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = d.dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: d.owner}
	return cmd
}

// run runs a tool to its end, as the server's user and in its directory.
func (d *daemon) run(ctx context.Context, program string, args ...string) error {
	if output, err := d.command(ctx, program, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, output)
	}
	return nil
}

// start launches the server and waits until ready succeeds.
func (d *daemon) start(ctx context.Context, ready func(context.Context) error, program string, args ...string) error {
	if d.running() {
		return fmt.Errorf("%s is already running", program)
	}
	log, err := os.Create(d.path("log"))
	if err != nil {
		return err
	}
	cmd := d.command(context.Background(), program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	dieWithParent(cmd.SysProcAttr, d.quit)

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	started, exited := make(chan error), make(chan struct{})
	go func() {
		// The parent that the kernel watches is the thread, so keep it alive.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(exited)
		started <- cmd.Start()
		cancel(errors.Join(errors.New("the server exited"), cmd.Wait()))
	}()
	err = <-started
	d.process, d.exited = cmd.Process, exited
	if err := errors.Join(err, log.Close()); err != nil {
		return err
	}
	if err := poll(ctx, ready); err != nil {
		output, _ := os.ReadFile(log.Name())
		return fmt.Errorf("%s: %w\n%s", program, err, output)
	}
	return nil
}

func (d *daemon) running() bool {
	select {
	case <-d.exited:
		return false
	default:
		return d.process != nil
	}
}

// stop signals the server, if it runs, and waits until it has exited.
func (d *daemon) stop(signal syscall.Signal) error {
	if !d.running() {
		return nil
	}
	if err := d.process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	select {
	case <-d.exited:
		return nil
	case <-time.After(patience):
		return fmt.Errorf("process %d still runs %v after the signal %q", d.process.Pid, patience, signal)
	}
}

// remove ends the server and deletes its files.
func (d *daemon) remove() error {
	return errors.Join(d.stop(d.quit), os.RemoveAll(d.dir))
}

// unprivileged returns the user for servers to run as, because PostgreSQL and
// PgBouncer refuse to run as root.
func unprivileged() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, err
	}
	uid, uidErr := strconv.Atoi(nobody.Uid)
	gid, gidErr := strconv.Atoi(nobody.Gid)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, errors.Join(uidErr, gidErr)
}

// findProgram looks on the PATH, then in the directories that match the
// patterns, preferring the last match.
func findProgram(name string, dirPatterns ...string) (string, error) {
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	for _, pattern := range dirPatterns {
		if paths, _ := filepath.Glob(filepath.Join(pattern, name)); len(paths) > 0 {
			return paths[len(paths)-1], nil
		}
	}
	return "", fmt.Errorf("%s is not installed; `make test` installs it", name)
}

var usedPorts sync.Map

// freePort picks below the range that the kernel gives to clients, so that no
// connection takes a server's port while the server is down.
func freePort() (port string, err error) {
	const lowest, count = 12000, 20000
	for range 100 {
		port = strconv.Itoa(lowest + rand.N(count))
		if _, used := usedPorts.LoadOrStore(port, true); used {
			continue
		}
		var listener net.Listener
		if listener, err = net.Listen("tcp", net.JoinHostPort("127.0.0.1", port)); err == nil {
			return port, listener.Close()
		}
	}
	return "", errors.Join(errors.New("found no free port"), err)
}

// poll calls check until it succeeds, and on giving up returns its last error.
func poll(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		err := check(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return errors.Join(context.Cause(ctx), err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}
