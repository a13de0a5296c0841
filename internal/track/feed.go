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

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

var (
	errSilent         = fmt.Errorf("the node is silent: %w", os.ErrDeadlineExceeded)
	errNewCredentials = errors.New("the credentials have changed")
	errReplica        = errors.New("the server is a replica")
)

// A feed keeps a tracking connection to one address, and replaces it when it fails.
type feed struct {
	tracker *Tracker
	addr    string
	stop    context.CancelFunc

	// Tracker.mu guards these.
	contact     *contact            // It is nil until a connection's first heartbeat.
	heardAt     time.Time           // When the last answered heartbeat was sent; zero without a contact.
	view        []topology.NodeInfo // From the last CLUSTER NODES; nil if the server is no cluster node.
	version     int                 // The Tracker's, when CLUSTER NODES was last sent.
	unreachable bool                // Its last connection failed, and not by a refusal.
}

// run tells OnError of the first failure since the feed last worked, and of the first refusal.
func (f *feed) run(ctx context.Context) {
	var backoff time.Duration
	var refusedBefore bool
	for ctx.Err() == nil {
		err := callback.Protect(func() error { return f.serve(ctx) })
		planned := errors.Is(err, errNewCredentials) || ctx.Err() != nil
		reply, refused := errors.AsType[redis.Error](err)
		refused = refused && !errorreply.Transient(reply.Error())
		if f.tracker.recordLoss(f, !planned && !refused) {
			backoff = 0
			refusedBefore = false
		}
		if planned {
			continue
		}
		if backoff == 0 || (refused && !refusedBefore) {
			refusedBefore = refused
			f.onError(err)
		}
		limit := maxBackoff
		if refused {
			limit = maxRefusedBackoff
		}
		backoff = min(max(2*backoff, minBackoff), limit)
		sleep(ctx, backoff)
	}
}

func (f *feed) onError(err error) { f.tracker.onError(&topology.Error{Addr: f.addr, Err: err}) }

// serve tracks on one connection, and returns why it has ended.
func (f *feed) serve(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(net.ErrClosed)
	cfg := &f.tracker.cfg
	counts := &cfg.Table.Node(f.addr).Tracking
	counts.Dials.Add(1)
	session, err := cfg.Dialer.DialRESP3(ctx, f.addr)
	if err != nil {
		return err
	}
	counts.Conns.Add(1)
	defer counts.Conns.Add(-1)
	c := &conn{socket: session.Socket, ctx: ctx, fail: fail, replies: make(chan []resp.Value, 1)}
	f.tracker.running.Go(func() { callback.Run(func() error { return c.read(f.onPush) }, fail) })

	// go-redis falls back on RESP2 silently, and a server accepts CLIENT
	// TRACKING there but sends no notices. So RESP3 is asked for again.
	if _, err := c.ask("hello", "3"); err != nil {
		return err
	}
	track := []string{"client", "tracking", "on", "bcast"}
	if cfg.Prefix != "" {
		track = append(track, "prefix", cfg.Prefix)
	}
	if _, err := c.ask(track...); err != nil {
		return err
	}

	var roundTrip time.Duration
	clustered := !cfg.Table.Single()
	for first := true; session.Generation == cfg.Dialer.Generation(); first = false {
		sent := time.Now()
		if clustered {
			err = f.clusterHeartbeat(c, sent, roundTrip)
			// ClusterOptions.ClusterSlots may list servers that are no cluster nodes.
			clustered = err == nil || !strings.Contains(err.Error(), "cluster support disabled")
		}
		if !clustered {
			err = f.standaloneHeartbeat(c, sent, first)
		}
		if err != nil {
			return err
		}
		roundTrip = time.Since(sent)
		sleep(ctx, heartbeat)
	}
	return errNewCredentials
}

// clusterHeartbeat sends one heartbeat to a cluster node. roundTrip is how long the last took.
// If HELLO fails, CLUSTER NODES either says what has changed or fails too.
func (f *feed) clusterHeartbeat(c *conn, sent time.Time, roundTrip time.Duration) error {
	if !f.tracker.needsView(f, roundTrip) && c.checkPrimary() == nil {
		f.tracker.recordRole(f, sent)
		return nil
	}
	reply, err := c.ask("cluster", "nodes")
	if err != nil {
		return err
	}
	view, err := topology.ParseNodes(resp.Text(reply), f.addr)
	if err == nil {
		f.tracker.recordView(f, sent, view)
	}
	return err
}

// standaloneHeartbeat sends one heartbeat to a server that is no cluster node.
//
// Its address may be a name or a balancer that follows failovers, while connections
// stay with the server that they were made to. So a feed gives up a connection to a
// replica. And with its first heartbeat on a new one it retires the Client's
// connections, which may lead to a former primary whose values no notice would outdate.
func (f *feed) standaloneHeartbeat(c *conn, sent time.Time, first bool) error {
	if err := c.checkPrimary(); err != nil {
		return err
	}
	if first {
		f.tracker.cfg.Table.Node(f.addr).DropIdle()
	}
	f.tracker.recordView(f, sent, nil)
	return nil
}

// onPush handles a notice of changed keys. A null in their place stands for all.
func (f *feed) onPush(push []resp.Value) {
	if len(push) < 3 || string(push[1].Data) != "invalidate" || f.tracker.ctx.Err() != nil {
		return
	}
	if push[2].Kind != resp.List {
		f.tracker.endContact(f)
		return
	}
	keys := make([]string, len(push)-3)
	for i := range keys {
		keys[i] = string(push[3+i].Data)
	}
	err := callback.Protect(func() error {
		f.tracker.cfg.OnChange(keys)
		return nil
	})
	if err != nil {
		f.tracker.endContact(f)
		f.onError(fmt.Errorf("OnChange: %w", err))
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
