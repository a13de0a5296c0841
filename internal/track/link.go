package track

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

var (
	errSilent         = fmt.Errorf("the node is silent: %w", os.ErrDeadlineExceeded)
	errNewCredentials = errors.New("the credentials have changed")
	errReplica        = errors.New("the server is a replica")
	errNoCluster      = errors.New("the server is no cluster node")
	errExited         = errors.New("OnChange ended its goroutine")
)

// A link keeps a tracking connection to one address, and replaces it when it fails.
type link struct {
	tracker *Tracker
	addr    string
	stop    context.CancelFunc

	// Tracker.mu guards these.
	contact     *contact          // nil until a connection's first heartbeat
	heardAt     time.Time         // when the last heartbeat that was answered was sent; zero without a contact
	members     []topology.Member // from the last CLUSTER NODES; nil if the server is no cluster node
	version     int               // the Tracker's, when CLUSTER NODES was last sent
	unreachable bool              // its last connection failed, and not by a refusal
}

func startLink(t *Tracker, addr string) *link {
	ctx, stop := context.WithCancel(t.ctx)
	l := &link{tracker: t, addr: addr, stop: stop}
	t.running.Go(func() { l.run(ctx) })
	return l
}

func (l *link) run(ctx context.Context) {
	var pause time.Duration
	var reported, refusalReported bool // since it last worked
	for ctx.Err() == nil {
		err := lane.Protect(func() error { return l.serve(ctx) })
		planned := errors.Is(err, errNewCredentials) || ctx.Err() != nil
		reply, refused := errors.AsType[redis.Error](err)
		refused = refused && !errorreply.Transient(reply.Error())
		if l.tracker.lost(l, !planned && !refused) {
			pause, reported, refusalReported = 0, false, false
		}
		if planned {
			continue
		}
		if !reported || refused && !refusalReported {
			reported, refusalReported = true, refused
			l.report(err)
		}
		if pause = max(2*pause, firstRetry); refused {
			pause = min(pause, lastRefusedRetry)
		} else {
			pause = min(pause, lastRetry)
		}
		sleep(ctx, pause)
	}
}

func (l *link) report(err error) { l.tracker.report(&topology.Error{Addr: l.addr, Err: err}) }

// serve tracks on one connection, and returns why it has ended.
func (l *link) serve(ctx context.Context) error {
	cfg := &l.tracker.cfg
	counts := &cfg.Table.Node(l.addr).Tracking
	counts.Dials.Add(1)
	session, err := cfg.Dialer.DialRESP3(ctx, l.addr)
	if err != nil {
		return err
	}
	counts.Conns.Add(1)
	defer counts.Conns.Add(-1)
	c := openConn(ctx, &l.tracker.running, session.Socket, l.notice)
	defer c.fail(net.ErrClosed)

	// go-redis falls back on RESP2 silently, and a server accepts CLIENT
	// TRACKING there but sends no notices. So RESP3 is asked for again.
	if _, err := c.ask("hello", "3"); err != nil {
		return fmt.Errorf("HELLO 3: %w", err)
	}
	track := []string{"client", "tracking", "on", "bcast"}
	if cfg.Prefix != "" {
		track = append(track, "prefix", cfg.Prefix)
	}
	if _, err := c.ask(track...); err != nil {
		return fmt.Errorf("CLIENT TRACKING: %w", err)
	}

	var roundTrip time.Duration
	clustered, first := !cfg.Table.Single(), true
	for ; session.Generation == cfg.Dialer.Generation(); sleep(c.ctx, heartbeat) {
		sent := time.Now()
		if clustered {
			err = l.beatInCluster(c, roundTrip)
			clustered = !errors.Is(err, errNoCluster)
		}
		if !clustered {
			err = l.beatAlone(c, first)
		}
		if err != nil {
			return err
		}
		roundTrip, first = time.Since(sent), false
	}
	return errNewCredentials
}

// beatInCluster sends one heartbeat to a cluster node. roundTrip is how long the last took.
func (l *link) beatInCluster(c *conn, roundTrip time.Duration) error {
	sent := time.Now()
	if !l.tracker.needsMembers(l, roundTrip) {
		switch err := checkPrimary(c); {
		case err == nil:
			l.tracker.heardRole(l, sent)
			return nil
		case !errors.Is(err, errReplica):
			return err
		}
	}
	reply, err := c.ask("cluster", "nodes")
	switch {
	case err != nil && strings.Contains(err.Error(), "cluster support disabled"):
		return errNoCluster // ClusterOptions.ClusterSlots may list such servers
	case err != nil:
		return fmt.Errorf("CLUSTER NODES: %w", err)
	}
	members, err := topology.ParseMembers(string(reply[0].Data), l.addr)
	if err == nil {
		l.tracker.heardMembers(l, sent, members)
	}
	return err
}

// beatAlone sends one heartbeat to a server that is no cluster node.
//
// Its address may be a name or a balancer that follows failovers, while connections
// stay with the server that they were made to. So a link gives up a connection to a
// replica. And with its first heartbeat on a new one it retires the Client's
// connections, which may lead to a former primary whose values no notice would outdate.
func (l *link) beatAlone(c *conn, first bool) error {
	sent := time.Now()
	if err := checkPrimary(c); err != nil {
		return err
	}
	if first {
		l.tracker.cfg.Table.Node(l.addr).DropIdle()
	}
	l.tracker.heardMembers(l, sent, nil)
	return nil
}

// checkPrimary asks for the server's role with HELLO, which every user may send.
func checkPrimary(c *conn) error {
	reply, err := c.ask("hello", "3")
	if err != nil {
		return fmt.Errorf("HELLO 3: %w", err)
	}
	for i := 1; i+1 < len(reply); i++ {
		if string(reply[i].Data) == "role" && string(reply[i+1].Data) == "replica" {
			return errReplica
		}
	}
	return nil
}

// notice handles a push. A null in place of the keys stands for all of them.
func (l *link) notice(push []resp.Value) {
	if len(push) < 3 || string(push[1].Data) != "invalidate" {
		return
	}
	if push[2].Kind != resp.List {
		l.tracker.reset(l)
		return
	}
	keys := make([]string, len(push)-3)
	for i := range keys {
		keys[i] = string(push[3+i].Data)
	}
	err := lane.Protect(func() error {
		if l.tracker.ctx.Err() == nil {
			l.tracker.cfg.OnChange(keys)
		}
		return nil
	})
	if err != nil {
		l.tracker.reset(l)
		l.report(fmt.Errorf("OnChange: %w", err))
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
