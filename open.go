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

const (
	// closeGrace is how long Close lets calls go on.
	closeGrace = time.Second

	// defaultReload is go-redis's ClusterStateReloadInterval. It is too long for a
	// ClusterSlots function, whose servers may never redirect.
	defaultReload = time.Minute
)

var errClosed = fmt.Errorf("redisbatch: %w", redis.ErrClosed)

// Open returns a Client with connections of its own, configured by go-redis's cluster
// options. It is faster and sturdier than [New]. Addrs holds some of a cluster's nodes,
// or one standalone server. An address is host:port, a host alone for port 6379, several
// of those with commas, or the absolute path of a unix socket.
//
// Open does no I/O, and copies what it is given. opts may be nil. Call
// [Client.Close] when you are done.
//
// It obeys Addrs, ClusterSlots, ClusterStateReloadInterval, Dialer, TLSConfig, NewClient,
// every kind of credentials, OnConnect, ClientName, Protocol, DisableIdentity, IdentitySuffix,
// DialTimeout, ReadTimeout, WriteTimeout, ConnMaxIdleTime, ConnMaxLifetime and its jitter, and
// MaxActiveConns. ReadTimeout and WriteTimeout bound silence, not a whole transfer.
//
//   - NewClient is called for each connection.
//   - MaxActiveConns bounds the connections to each node, apart from those of [Client.Track].
//     A low bound lets a large call delay a small one.
//   - A login is abandoned after 5 s, or ReadTimeout if that is longer. A user without a
//     password logs in as that user.
//   - Without a ServerName, a certificate may be for the host dialled, the hostname that the
//     node announces, or a URL's first host.
//   - ClusterSlots is called every second while calls flow, unless ClusterStateReloadInterval
//     differs from go-redis's default.
//
// ReadOnly, RouteByLatency and RouteRandomly only permit [Options.ReadFromReplicas], and move
// no read by themselves. The other options have no effect.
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
// valkey:// and valkeys:// are accepted too. With master_name, the hosts and the login
// before them are Sentinel's, and the options username and password are the servers'.
// No error quotes a password. [OpenUniversal] says more about databases and Sentinel.
func OpenURL(url string, opts *Options) (*Client, error) { return open(target.FromURL, url, opts) }

// OpenUniversal is [Open] for go-redis's universal options, and also obeys DB,
// MasterName and Sentinel's credentials. It finds out for itself whether an address
// is a cluster's. If a server cannot select DB, every call to it fails and says so.
//
// With MasterName, Addrs are the Sentinels. From its first call until Close, the
// Client listens to each of them, and follows the primary that most of them name. It
// moves to a replica of that primary as soon as one of them has promoted it.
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
	c := &Client{opts: resolved, direct: direct.NewSource(nodes), viaSentinel: to.Sentinels != nil}
	var source topology.Source = c.direct
	if c.viaSentinel {
		source = sentinel.New(c.direct, to, resolved.ReadFromReplicas)
	}
	reloadInterval := cmp.Or(nodes.ClusterStateReloadInterval, defaultReload)
	if nodes.ClusterSlots != nil && reloadInterval == defaultReload {
		reloadInterval = time.Second
	}
	cfg := resolved.tableConfig(c.direct.ReadTimeout(), c.direct.WriteTimeout(), reloadInterval, nodes.MaxActiveConns)
	cfg.Unredirected = nodes.ClusterSlots != nil
	c.table = topology.New(source, cfg)
	c.direct.Table = c.table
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
	c.active.Close(closeGrace)
	c.table.Close(redis.ErrClosed)
	return c.direct.Close()
}
