package realcluster

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

var errPortTaken = errors.New("another program took the port")

// Binary returns the path of the server to run: the environment variable
// REDISBATCH_SERVER, or else redis-server on PATH.
func Binary() (string, error) {
	name := os.Getenv("REDISBATCH_SERVER")
	if name == "" {
		name = "redis-server"
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("no server binary (install redis-server or set REDISBATCH_SERVER): %w", err)
	}
	return filepath.Abs(path)
}

// A recipe says how to run a server.
type recipe struct {
	config   string   // the configuration file, apart from the address
	args     []string // further command-line arguments
	readyLog string   // what the log says once it listens; "" for a data server
	tls      *tls.Config
	password string
}

// Server is one server process on a loopback port. Its methods are safe for
// concurrent use.
type Server struct {
	recipe      recipe
	dir         string
	port        int
	reservation io.Closer
	admin       *redis.Client

	mu      sync.Mutex
	process *os.Process // nil while stopped
	exited  chan struct{}
	frozen  bool
	starts  int
	closed  bool
}

// StartStandalone starts one server that is not part of a cluster. args are
// further command-line arguments. The caller must call Close.
func StartStandalone(args ...string) (*Server, error) { return startServer(recipe{args: args}) }

func startServer(r recipe) (*Server, error) {
	for attempt := 1; ; attempt++ {
		s := &Server{recipe: r}
		err := s.prepare()
		if err == nil {
			err = s.Restart()
		}
		if err == nil {
			return s, nil
		}
		s.Close()
		if !errors.Is(err, errPortTaken) || attempt == 5 {
			return nil, err
		}
	}
}

// prepare gives s its port, its directory, its configuration and its client.
func (s *Server) prepare() (err error) {
	if s.port, s.reservation, err = reservePort(); err != nil {
		return err
	}
	if s.dir, err = os.MkdirTemp("", "realcluster-"); err != nil {
		return err
	}
	s.admin = redis.NewClient(&redis.Options{
		Addr:                     s.Addr(),
		TLSConfig:                s.recipe.tls,
		Password:                 s.recipe.password,
		Protocol:                 2,
		ReadTimeout:              patience,
		MaxRetries:               -1,
		DialerRetries:            1,
		DisableIdentity:          true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	})
	config := fmt.Sprintf("bind %s\nport %d\n", host, s.port)
	if s.recipe.tls != nil {
		config = fmt.Sprintf("bind %s\nport 0\ntls-port %d\n", host, s.port)
	}
	if s.recipe.readyLog == "" {
		config += "save \"\"\nappendonly no\nrepl-diskless-sync yes\nrepl-diskless-sync-delay 0\n"
	}
	if s.recipe.password != "" {
		config += fmt.Sprintf("requirepass %q\n", s.recipe.password)
	}
	return os.WriteFile(filepath.Join(s.dir, "server.conf"), []byte(config+s.recipe.config), 0o600)
}

// Addr returns the server's host:port.
func (s *Server) Addr() string { return host + ":" + strconv.Itoa(s.port) }

// Admin returns a RESP2 client that never retries and waits out a brief freeze.
// It is closed along with the server.
func (s *Server) Admin() *redis.Client { return s.admin }

// Restart starts a stopped server again at the same address, without its keys.
func (s *Server) Restart() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return fmt.Errorf("server %s is closed", s.Addr())
	case s.process != nil:
		return fmt.Errorf("server %s is running; stop it first", s.Addr())
	}
	// A replica leaves the snapshot that it was sent on disk.
	if err := os.RemoveAll(filepath.Join(s.dir, "dump.rdb")); err != nil {
		return err
	}
	if err := s.spawn(); err != nil {
		return fmt.Errorf("start server %s: %w", s.Addr(), err)
	}
	s.starts++
	if err := s.awaitListening(); err != nil {
		s.kill()
		return fmt.Errorf("start server %s: %w", s.Addr(), err)
	}
	return nil
}

func (s *Server) logPath() string { return filepath.Join(s.dir, "server.log") }

func (s *Server) spawn() error {
	binary, err := Binary()
	if err != nil {
		return err
	}
	log, err := os.Create(s.logPath())
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	cmd := exec.Command(binary, append([]string{filepath.Join(s.dir, "server.conf")}, s.recipe.args...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = s.dir, log, log, dieWithParent()
	started, exited := make(chan error), make(chan struct{})
	go func() {
		// Linux kills the child when the thread that started it ends, so
		// this goroutine keeps that thread for as long as the child lives.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // it only ever ends by being killed, or says why in its log
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	s.process, s.exited = cmd.Process, exited
	return nil
}

// awaitListening watches the log rather than the port, where some other
// program might answer.
func (s *Server) awaitListening() error {
	ready := s.recipe.readyLog
	if ready == "" {
		ready = "eady to accept connections"
	}
	return await("the server to listen", func() error {
		exited := false
		select {
		case <-s.exited:
			exited = true
		default:
		}
		log, err := os.ReadFile(s.logPath())
		switch {
		case err != nil:
			return fatal{err}
		case exited && bytes.Contains(log, []byte("Address already in use")):
			return fatal{errPortTaken}
		case exited:
			return fatal{fmt.Errorf("it exited:\n%s", log)}
		case !bytes.Contains(log, []byte(ready)):
			return fmt.Errorf("its log says:\n%s", log)
		}
		return nil
	})
}

// Stop kills the server with SIGKILL and waits for it to end. Stopping a
// stopped server does nothing.
func (s *Server) Stop() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kill()
	return nil
}

func (s *Server) kill() {
	if s.process != nil {
		_ = s.process.Kill() // fails only if it has ended already
		<-s.exited
	}
	s.process, s.frozen = nil, false
}

// Freeze suspends the server with SIGSTOP.
func (s *Server) Freeze() error { return s.setFrozen(true) }

// Resume ends a freeze.
func (s *Server) Resume() error { return s.setFrozen(false) }

func (s *Server) setFrozen(frozen bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.process == nil {
		return fmt.Errorf("server %s is stopped", s.Addr())
	}
	s.frozen = frozen
	return setSuspended(s.process, frozen)
}

// responsive reports whether the server is neither stopped nor frozen.
func (s *Server) responsive() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.process != nil && !s.frozen
}

func (s *Server) wasEverStopped() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.process == nil || s.starts > 1
}

// Close kills the server and removes its files. Calling it again does nothing.
func (s *Server) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	s.closed = true
	if s.admin != nil {
		_ = s.admin.Close()
	}
	s.kill()
	if s.reservation != nil {
		_ = s.reservation.Close()
	}
	_ = os.RemoveAll(s.dir)
}

// do runs an administrative command whose reply does not matter.
func (s *Server) do(args ...any) error {
	if err := s.admin.Do(context.Background(), args...).Err(); err != nil {
		return fmt.Errorf("%v on %s: %w", args[:min(len(args), 4)], s.Addr(), err)
	}
	return nil
}
