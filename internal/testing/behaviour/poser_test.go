package behaviour

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A poser is a cluster node whose view a test dictates, such as one that its cluster
// has forgotten. It never redirects: it acknowledges any write, and has valueOf(key)
// for any key.
type poser struct {
	listing

	mu      sync.Mutex
	replies map[string]string // raw, by a command's first two words in lower case
	served  int               // reads and writes
}

// A listing is a node as CLUSTER SLOTS shows it.
type listing struct{ addr, id, hostname string }

func startPoser(t *testing.T, id string) *poser {
	p := newPoser(id)
	p.addr = listen(t, p.serve)
	return p
}

func newPoser(id string) *poser {
	return &poser{listing: listing{id: id}, replies: map[string]string{
		"cluster myid": proto.String(id), "cluster shards": "-ERR unknown subcommand\r\n",
	}}
}

func (p *poser) serve(conn net.Conn) {
	for r := bufio.NewReader(conn); ; {
		args, err := readCommand(r)
		if err != nil {
			return
		}
		if _, err := io.WriteString(conn, p.answer(args)); err != nil {
			return
		}
	}
}

func (p *poser) answer(args []string) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if reply, ok := p.replies[strings.ToLower(strings.Join(args[:min(len(args), 2)], " "))]; ok {
		return reply
	}
	if reply, ok := routineReplies[args[0]]; ok {
		return reply
	}
	switch args[0] {
	case "readwrite":
		return "+OK\r\n"
	case "info":
		return "-NOPERM this user has no permissions to run that command\r\n"
	case "get":
		p.served++
		return proto.String(string(valueOf(args[1])))
	case "mget":
		p.served++
		var values []string
		for _, key := range args[1:] {
			values = append(values, string(valueOf(key)))
		}
		return proto.Strings(values...)
	}
	p.served++
	return "+OK\r\n"
}

func (p *poser) says(command, reply string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.replies[command] = reply
}

// tells has p divide the slots among shards, as rig.Fake would. A shard's primary comes first.
func (p *poser) tells(shards ...[]listing) {
	var ranges []string
	for i, shard := range shards {
		fields := []string{proto.Int(i * redisbatch.NumSlots / len(shards)), proto.Int((i+1)*redisbatch.NumSlots/len(shards) - 1)}
		for _, node := range shard {
			host, port, _ := net.SplitHostPort(node.addr)
			fields = append(fields, proto.Array(proto.String(host), ":"+port+"\r\n", proto.String(node.id), proto.Strings("hostname", node.hostname)))
		}
		ranges = append(ranges, proto.Array(fields...))
	}
	p.says("cluster slots", proto.Array(ranges...))
}

// takeServed returns how many reads and writes p has served since it was last called.
func (p *poser) takeServed() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	served := p.served
	p.served = 0
	return served
}

// primariesOnly makes a shard of each node.
func primariesOnly(nodes ...listing) (shards [][]listing) {
	for _, node := range nodes {
		shards = append(shards, []listing{node})
	}
	return shards
}

// listingsOf returns the nodes of a cluster.
func listingsOf(t *testing.T, c rig.Cluster) (nodes []listing) {
	for _, addr := range c.Addrs() {
		client := redis.NewClient(&redis.Options{Addr: addr, Dialer: c.Dial})
		id, err := client.ClusterMyID(t.Context()).Result()
		require.NoError(t, err)
		require.NoError(t, client.Close())
		nodes = append(nodes, listing{addr: addr, id: id})
	}
	return nodes
}

// deadListing returns a node at an address where nothing listens.
func deadListing(t *testing.T, id string) listing {
	listener, err := rig.Listen()
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	return listing{addr: listener.Addr().String(), id: id}
}

// A switchboard is a network on which a test can point an address at another server,
// as DNS and schedulers do. Its faults apply to the address that was dialled.
type switchboard struct {
	faultnet.Dialer
	routes sync.Map
}

func newSwitchboard() *switchboard {
	s := new(switchboard)
	s.Base = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if to, ok := s.routes.Load(addr); ok {
			addr = fmt.Sprint(to)
		}
		return rig.Dial(ctx, network, addr)
	}
	return s
}

func (s *switchboard) point(addr, at string) { s.routes.Store(addr, at) }

// client returns a Client that dials through s.
func (s *switchboard) client(t *testing.T, way rig.Way, seeds []string, opts *redisbatch.Options, tweaks ...tweak) *fixture {
	f := fixtureOf(t, way, way.Cluster(t, seeds, opts, append(tweaks, rig.Via(s.Dial))...))
	f.net = &s.Dialer
	return f
}

// repeat calls f every 50 ms for d.
func repeat(d time.Duration, f func()) {
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		f()
	}
}

// requireHitsWithin reads keys until all are found, which may take up to limit.
func (f *fixture) requireHitsWithin(limit time.Duration, keys []string) {
	f.t.Helper()
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		results, err := f.GetMany(within(f.t, deadline), keys)
		require.LessOrEqual(f.t, time.Since(start), limit, err)
		if err == nil {
			requireValues(f.t, keys, results)
			f.t.Logf("served after %v", time.Since(start))
			return
		}
	}
}
