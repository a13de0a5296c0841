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
			// The confirmation counts as a notice, so none is missed before it.
			if err := notices.Subscribe(ctx, "+selected-slave", "+promoted-slave", "+switch-master"); err != nil {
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
	var replicas []map[string]string
	if w.replicas || strings.Contains(state["flags"], "failover_in_progress") {
		replicas = client.Replicas(ctx, name).Val()
	}
	// Sentinel names a replica up to a second after it has promoted it, and the writes
	// that the old primary takes meanwhile are lost. So go to it as soon as it is chosen:
	// until it is promoted it refuses writes, which loses none.
	if i := slices.IndexFunc(replicas, func(replica map[string]string) bool { return strings.Contains(replica["flags"], "promoted") }); i >= 0 {
		addr, r.epoch = []string{replicas[i]["ip"], replicas[i]["port"]}, r.epoch+1
	}
	// For some seconds after a failover, replicas still follow the old primary.
	replicas = slices.DeleteFunc(replicas, func(replica map[string]string) bool {
		return !w.replicas || replica["master-link-status"] != "ok" || replica["master-host"] != addr[0] || replica["master-port"] != addr[1]
	})
	r.at, r.nodes = time.Now(), append([]topology.Endpoint{{Addr: net.JoinHostPort(addr[0], addr[1])}}, working(replicas)...)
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
