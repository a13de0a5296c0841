package sentinel

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// A watcher listens to one Sentinel, through go-redis. While that one is down, it
// listens to one of the others that it has been told of.
type watcher struct {
	opts     *redis.FailoverOptions
	replicas bool
	tell     func(report)
	peers    []topology.Endpoint
}

func (w *watcher) run(ctx context.Context, addr string) {
	for {
		err := lane.Protect(func() error { return w.follow(ctx, addr) })
		w.tell(report{err: &topology.Error{Addr: addr, Err: fmt.Errorf("asking Sentinel: %w", errorreply.Scrub(err, w.opts.SentinelPassword))}})
		if len(w.peers) > 0 {
			standIn, cancel := context.WithTimeout(ctx, standInTime)
			_ = lane.Protect(func() error { return w.follow(standIn, w.peers[rand.IntN(len(w.peers))].Addr) })
			cancel()
		}
		if !sleep(ctx, interval) {
			return
		}
	}
}

// follow asks the Sentinel at addr after each of its notices, until it fails.
func (w *watcher) follow(ctx context.Context, addr string) error {
	o := w.opts
	client := redis.NewSentinelClient(&redis.Options{
		Addr: addr, Dialer: o.Dialer, TLSConfig: o.TLSConfig, OnConnect: o.OnConnect, ClientName: o.ClientName,
		Username: o.SentinelUsername, Password: o.SentinelPassword, AuthEmptyPassword: o.SentinelAuthEmptyPassword,
		DialTimeout: o.DialTimeout, ReadTimeout: validity, MaxRetries: -1, DialerRetries: 1, DisableIdentity: true,
		ReadBufferSize: 4 << 10, WriteBufferSize: 4 << 10,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	})
	notices := client.Subscribe(ctx)
	hangUp := func() { _, _ = client.Close(), notices.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()

	for first := true; ; first = false {
		r, err := w.ask(ctx, client)
		if err != nil {
			return err
		}
		w.tell(r)
		if first {
			// The Sentinel that leads a failover names the new primary from the first of
			// these on. The confirmation counts as a notice, so none is missed before it.
			if err := notices.Subscribe(ctx, "+promoted-slave", "+switch-master"); err != nil {
				return err
			}
			if peers, err := client.Sentinels(ctx, o.MasterName).Result(); err == nil {
				w.peers = working(peers)
			}
		}
		if _, err := notices.ReceiveTimeout(ctx, interval); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
	}
}

func (w *watcher) ask(ctx context.Context, client *redis.SentinelClient) (r report, err error) {
	// The epoch is read first, so that the address is at least as new. A user who may
	// not read it, or the replicas, does without.
	name := w.opts.MasterName
	state, err := client.Master(ctx, name).Result()
	if _, refused := errors.AsType[redis.Error](err); err != nil && !refused {
		return r, err
	}
	r.epoch, _ = strconv.ParseUint(state["config-epoch"], 10, 64)
	addr, err := client.GetMasterAddrByName(ctx, name).Result()
	if errors.Is(err, redis.Nil) || err == nil && len(addr) != 2 {
		err = errorreply.Verbatim("ERR no master is named " + name)
	}
	if err != nil {
		return r, err
	}
	primary := topology.Endpoint{Addr: net.JoinHostPort(addr[0], addr[1])}
	r.at, r.nodes = time.Now(), []topology.Endpoint{primary}
	if w.replicas {
		// For some seconds after a failover, replicas still follow the old primary.
		r.nodes = append(r.nodes, working(slices.DeleteFunc(client.Replicas(ctx, name).Val(), func(replica map[string]string) bool {
			return replica["master-link-status"] != "ok" || replica["master-port"] != addr[1] || replica["master-host"] != addr[0]
		}))...)
	}
	return r, nil
}

// working returns those of the listed servers that Sentinel can reach.
func working(listed []map[string]string) (servers []topology.Endpoint) {
	for _, server := range listed {
		if flags := server["flags"]; !strings.Contains(flags, "down") && !strings.Contains(flags, "disconnected") {
			servers = append(servers, topology.Endpoint{Addr: net.JoinHostPort(server["ip"], server["port"])})
		}
	}
	return servers
}
