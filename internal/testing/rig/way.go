package rig

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
)

// A Way is one of the constructors of a redisbatch.Client.
type Way string

// The ways to make a Client.
const (
	Open Way = "Open"
	New  Way = "New"
)

// Ways returns every Way, or the one that REDISBATCH_WAY names. It panics on
// any other value, rather than test something that was not asked for.
func Ways() []Way {
	all := []Way{Open, New}
	switch chosen := Way(os.Getenv("REDISBATCH_WAY")); {
	case chosen == "":
		return all
	case slices.Contains(all, chosen):
		return []Way{chosen}
	default:
		panic(fmt.Sprintf("REDISBATCH_WAY is %q, want one of %v", chosen, all))
	}
}

// EachWay runs f as a subtest for each of [Ways].
func EachWay(t *testing.T, f func(t *testing.T, way Way)) {
	t.Helper()
	for _, way := range Ways() {
		t.Run(string(way), func(t *testing.T) { f(t, way) })
	}
}

// A Batch is a Client that is closed when its test ends. The test then fails if
// one of the Client's connections stays open.
type Batch struct {
	*redisbatch.Client

	// Borrowed is the go-redis client that New was given, or nil for Open.
	Borrowed redis.UniversalClient
}

// Shut closes whatever owns the Client's connections.
func (b Batch) Shut() error {
	if b.Borrowed != nil {
		return b.Borrowed.Close()
	}
	return b.Close()
}

// Cluster returns a Client on the cluster at addrs. Its go-redis options are as
// described at [Client].
func (w Way) Cluster(t testing.TB, addrs []string, opts *redisbatch.Options, tweak ...func(*redis.ClusterOptions)) Batch {
	t.Helper()
	return w.connect(t, clusterOptions(addrs, tweak), opts, func(o *redis.ClusterOptions) redis.UniversalClient {
		return redis.NewClusterClient(o)
	})
}

// On is [Way.Cluster] with the addresses and the Dialer of c. To put faults between
// the two, pass Via(faults.Dial) for a faultnet.Dialer whose Base is c.Dial.
func (w Way) On(t testing.TB, c Cluster, opts *redisbatch.Options, tweak ...func(*redis.ClusterOptions)) Batch {
	t.Helper()
	return w.Cluster(t, c.Addrs(), opts, slices.Insert(slices.Clone(tweak), 0, Via(c.Dial))...)
}

// Single returns a Client on a server that is not a cluster node. For New, tweak
// can set only the dialer, the protocol and the read and write timeouts.
func (w Way) Single(t testing.TB, addr string, opts *redisbatch.Options, tweak ...func(*redis.ClusterOptions)) Batch {
	t.Helper()
	return w.connect(t, clusterOptions([]string{addr}, tweak), opts, func(o *redis.ClusterOptions) redis.UniversalClient {
		return redis.NewClient(&redis.Options{
			Addr: addr, Dialer: o.Dialer, Protocol: o.Protocol, ReadTimeout: o.ReadTimeout, WriteTimeout: o.WriteTimeout,
			PoolSize: o.PoolSize, MaintNotificationsConfig: o.MaintNotificationsConfig,
		})
	})
}

func (w Way) connect(t testing.TB, o *redis.ClusterOptions, opts *redisbatch.Options, borrow func(*redis.ClusterOptions) redis.UniversalClient) Batch {
	t.Helper()
	conns := WatchConnections(o)
	var (
		b   Batch
		err error
	)
	if w == Open {
		b.Client, err = redisbatch.Open(o, opts)
	} else {
		endDialsWithTest(t, o)
		b.Borrowed = borrow(o)
		b.Client, err = redisbatch.New(b.Borrowed, opts)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = b.Shut() // the test may have closed it
		if !Eventually(func() bool { return conns.Open() == 0 }) {
			t.Errorf("%d connections are open after the client was closed", conns.Open())
		}
	})
	return b
}

// endDialsWithTest cancels o's dials when t ends. Closing a go-redis client does
// not, and it goes on dialling an address that hangs for 25 s.
func endDialsWithTest(t testing.TB, o *redis.ClusterOptions) {
	dial := o.Dialer
	if dial == nil {
		return
	}
	ended, end := context.WithCancel(context.Background())
	t.Cleanup(end)
	o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(ended, cancel)()
		return dial(ctx, network, addr)
	}
}
