package goredis

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
)

var (
	errNoReply  = errors.New("a go-redis hook ended the pipeline without its replies")
	errNodeLeft = errors.New("the node has left the cluster, and go-redis has closed its client")
)

const (
	longestTimeout = 365 * 24 * time.Hour // so that its multiples do not overflow

	maxSweep  = 16
	sweepWait = 100 * time.Millisecond // a PING that finds no idle connection may hang in a dial
)

// MaxConns returns how many pipelines go-redis can run at once on one node, given
// its options of these names. Those that find its pipeline pool full use the main one.
func MaxConns(poolSize, maxActiveConns, pipelinePoolSize int) int {
	if maxActiveConns > 0 {
		poolSize = min(poolSize, maxActiveConns)
	}
	return poolSize + max(cmp.Or(pipelinePoolSize, redis.DefaultPipelinePoolSize), 0)
}

// A sender is the [lane.Sender] of one node.
type sender struct {
	addr    string
	client  func() *redis.Client // nil if go-redis has none for the node
	cluster *Cluster             // nil for a single server

	doubted atomic.Bool // the node has failed, so its address may lead to another server by now
}

func (s *sender) Send(p *lane.Pipeline) (lane.Outcome, error) {
	growStack()
	client := s.client()
	if client == nil {
		return relay(s.cluster.cluster, p)
	}
	if s.cluster != nil && s.doubted.Load() {
		if err := s.readmit(client); err != nil {
			p.Unsent(0, 0)
			return lane.Down, err
		}
		s.doubted.Store(false)
	}
	run := newRun(p, s.addr)
	defer run.end()
	outcome, err := run.outcome(run.execute(withTimeouts(client, p.Timeouts())))
	switch {
	case errors.Is(err, redis.ErrClosed) && s.cluster != nil && s.cluster.clients.nodeLeft(client):
		return lane.Down, errNodeLeft
	case outcome == lane.Down && run.unsent && turnedAway(client, err):
		outcome = lane.Recalled
	case outcome == lane.Down, outcome == lane.Recalled:
		s.doubted.Store(true)
	}
	return outcome, errorreply.Scrub(err)
}

// turnedAway reports whether err, with which no connection could be had, is the refusal of a
// server that client has other connections to. A server at its limit of clients does that.
func turnedAway(client *redis.Client, err error) bool {
	return !isDialError(err) && !isTimeout(err) && pipelinePool(client).TotalConns > 0
}

// pipelinePool returns the figures of the pool that go-redis tries first for a pipeline.
func pipelinePool(client *redis.Client) *redis.PoolStats {
	stats := client.PoolStats()
	return cmp.Or((*redis.PoolStats)(stats.PipelineStats), stats)
}

// readmit checks who is at the node's address. The check may take an idle connection that
// DropIdle has not reached, so a hang-up counts only once those have been used up.
func (s *sender) readmit(client *redis.Client) error {
	for idle := min(client.PoolStats().IdleConns, maxSweep); ; idle-- {
		err := s.cluster.admit(client, s.addr)
		if err == nil || idle == 0 {
			return err
		}
		if outcome, _ := classify(err, true, false); outcome != lane.Recalled {
			return err
		}
	}
}

// growStack gives a new goroutine the stack that go-redis will need, while there
// is little on it to move. Left to grow by itself it is copied several times,
// which is a tenth of the cost of a small call.
//
//go:noinline
func growStack() {
	var frame [8 << 10]byte
	runtime.KeepAlive(&frame)
}

// withTimeouts returns a client whose timeouts, which cover a whole pipeline, are so many times as long.
func withTimeouts(client *redis.Client, times int) *redis.Client {
	opts := client.Options()
	if times == 1 || opts.ReadTimeout <= 0 || opts.WriteTimeout <= 0 {
		return client
	}
	return client.WithTimeout(min(max(opts.ReadTimeout, opts.WriteTimeout), longestTimeout) * time.Duration(times))
}

// DropIdle cannot close go-redis's idle connections, so it sends a PING on each.
// A dead one then fails or hangs under its PING, and not under a call.
func (s *sender) DropIdle() {
	client := s.client()
	if client == nil {
		return
	}
	idle := min(int(pipelinePool(client).IdleConns), maxSweep)
	taken := make(chan struct{}, idle)
	write := make(chan struct{})
	defer close(write)
	for range idle {
		go func() {
			ctx := context.Background()
			cmd := heldPing{write: write, taken: sync.OnceFunc(func() { taken <- struct{}{} })}
			cmd.Cmd = redis.NewCmd(ctx, "ping", "redisbatch")
			defer cmd.taken()
			_ = callback.Protect(func() error {
				_, err := client.Pipelined(ctx, func(pipe redis.Pipeliner) error { return pipe.Process(ctx, &cmd) })
				return err
			})
		}()
	}
	timeout := time.After(sweepWait)
	for range idle {
		select {
		case <-taken:
		case <-timeout:
			return
		}
	}
}

// A heldPing keeps its connection until every other has taken one. It could otherwise
// hand back a live connection for the next to take, and a dead one would stay in the pool.
type heldPing struct {
	*redis.Cmd
	taken func()
	write <-chan struct{}
}

// Args is called when the command has a connection, and is about to be written.
func (c *heldPing) Args() []any {
	c.taken()
	<-c.write
	return c.Cmd.Args()
}

// classify names the failure of a pipeline. released says that go-redis or a hook
// has looked at a command, and heard that some of a reply has come.
func classify(err error, released, heard bool) (outcome lane.Outcome, unsent bool) {
	_, handshake := errors.AsType[redis.Error](err) // our commands' error replies are never errors to go-redis
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case errors.Is(err, resp.ErrProtocol):
		return lane.Broken, false

	// These come only before a connection is had, so they prove that nothing was
	// sent even if a hook has looked at the commands.
	case !heard && (isDialError(err) || handshake || untrusted):
		return lane.Down, true
	case !heard && (errors.Is(err, redis.ErrPoolTimeout) || errors.Is(err, redis.ErrPoolExhausted)):
		return lane.Broken, true

	case isTimeout(err), isHangUp(err) && !released:
		return lane.Down, !released
	case isHangUp(err):
		return lane.Recalled, false
	}
	return lane.Broken, !released
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}

func isDialError(err error) bool {
	opErr, ok := errors.AsType[*net.OpError](err)
	return ok && opErr.Op == "dial"
}

func isHangUp(err error) bool {
	_, fromNetwork := errors.AsType[net.Error](err)
	return fromNetwork || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}
