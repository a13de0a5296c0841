package redisbatch

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/direct"
	"github.com/redisbatch/redisbatch/internal/sentinel"
	"github.com/redisbatch/redisbatch/internal/target"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// closeGrace is how long Close lets calls go on.
const closeGrace = time.Second

var errClosed = fmt.Errorf("redisbatch: %w", redis.ErrClosed)

// Open returns a Client with connections of its own, configured by go-redis's cluster
// options. It is faster and sturdier than [New]. Addrs holds some of a cluster's nodes,
// or one standalone server. An address is host:port, a host alone for port 6379, several
// of those with commas, or the absolute path of a unix socket.
//
// Open does no I/O, and copies what it is given. opts may be nil. Call
// [Client.Close] when you are done.
//
// It obeys Addrs, ClusterSlots, ClusterStateReloadInterval, Dialer, TLSConfig,
// every kind of credentials, OnConnect, ClientName, Protocol, ReadOnly,
// DialTimeout, ReadTimeout, WriteTimeout, ConnMaxIdleTime, ConnMaxLifetime and
// MaxActiveConns. ReadTimeout and WriteTimeout bound silence, not a whole transfer.
func Open(cluster *redis.ClusterOptions, opts *Options) (*Client, error) {
	if cluster == nil {
		return nil, errors.New("redisbatch: the *redis.ClusterOptions are nil: pass some with an address in Addrs")
	}
	return open(target.FromCluster, cluster, opts)
}

// OpenURL is [Open] for a URL in go-redis's format:
//
//	redis://user:password@host:6379/3?read_timeout=2s
//	rediss://host1:6379,host2:6379                     TLS; ?addr= adds a seed too
//	unix:///run/redis.sock?db=3
//	redis://sentinel1:26379,sentinel2:26379/3?master_name=main&password=secret
//
// With master_name, the hosts and the login before them are Sentinel's, and the
// options username and password are the servers'. No error quotes a password.
// [OpenUniversal] says more about databases and Sentinel.
func OpenURL(url string, opts *Options) (*Client, error) { return open(target.FromURL, url, opts) }

// OpenUniversal is [Open] for go-redis's universal options, and also obeys DB,
// MasterName and Sentinel's credentials. It finds out for itself whether an address
// is a cluster's. If a server cannot select DB, every call to it fails and says so.
//
// With MasterName, Addrs are the Sentinels. From its first call until Close, the
// Client listens to each of them, and moves to a new primary as soon as any of them
// has chosen it.
func OpenUniversal(o *redis.UniversalOptions, opts *Options) (*Client, error) {
	if o == nil {
		return nil, errors.New("redisbatch: the *redis.UniversalOptions are nil: pass some with an address in Addrs")
	}
	return open(target.FromUniversal, o, opts)
}

func open[T any](read func(T) (target.Target, error), config T, opts *Options) (*Client, error) {
	to, err := read(config)
	if err != nil {
		return nil, fmt.Errorf("redisbatch: %w", err)
	}
	resolved, err := opts.withDefaults()
	if err != nil {
		return nil, err
	}
	nodes := &to.Nodes
	if resolved.ReadFromReplicas && !nodes.ReadOnly && !nodes.RouteByLatency && !nodes.RouteRandomly {
		return nil, errors.New("redisbatch: Options.ReadFromReplicas needs ReadOnly set in go-redis's options, " +
			"or read_only=true in the URL (replica_only=true for Sentinel)")
	}
	c := &Client{opts: resolved, direct: direct.NewSource(nodes), viaSentinel: to.Sentinel != nil}
	var source topology.Source = c.direct
	if c.viaSentinel {
		source = sentinel.New(c.direct.Context(), source, to.Sentinel, resolved.ReadFromReplicas)
	}
	reloadInterval := cmp.Or(nodes.ClusterStateReloadInterval, time.Minute)
	c.table = topology.New(source, resolved.tableConfig(c.direct.ReadTimeout(), c.direct.WriteTimeout(), reloadInterval, nodes.MaxActiveConns))
	return c, nil
}

// Close closes the connections of a Client from [Open]. New calls fail at once with
// [redis.ErrClosed]. Those under way get up to a second to finish; after that their
// items fail likewise, and a write that was already sent is Unknown. A [Client.Scan]
// is not waited for. Calling Close again, or on a Client from [New], does nothing.
func (c *Client) Close() error {
	if c.direct == nil {
		return nil
	}
	// A call counts itself before it looks at closing, so none slips between the two.
	c.closing.Store(true)
	for start := time.Now(); c.running.Load() > 0 && time.Since(start) < closeGrace; {
		time.Sleep(time.Millisecond)
	}
	c.table.Close(redis.ErrClosed)
	return c.direct.Close()
}
