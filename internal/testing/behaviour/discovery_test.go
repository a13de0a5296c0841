package behaviour

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestTheFirstCallDialsEachNodeOnceAndTakesNoRoundTripToLearnWhoItIs(t *testing.T) {
	const roundTrip = 100 * time.Millisecond
	// A first handshake is TCP's, HELLO, and one for all that follows it. These nodes refuse HELLO.
	const handshake = 3
	for _, mayAskID := range []bool{true, false} {
		for seeds, want := range map[int]int{1: 2*handshake + 1, 3: handshake + 1} {
			runInBubble(t, fmt.Sprintf("%d seeds, may ask the ID: %v", seeds, mayAskID), func(t *testing.T) {
				board, nodes := newSwitchboard(), []*poser{startPoser(t, "a"), startPoser(t, "b"), startPoser(t, "c")}
				var addrs []string
				for _, p := range nodes {
					p.tells(primariesOnly(nodes[0].listing, nodes[1].listing, nodes[2].listing)...)
					if !mayAskID {
						p.says("cluster myid", "-NOPERM this user has no permissions to run that command\r\n")
					}
					addrs = append(addrs, p.addr)
					board.SetLatency(p.addr, roundTrip)
				}
				f, start := board.client(t, rig.Open, addrs[:seeds], nil, func(o *redis.ClusterOptions) { o.ClientName = "named" }), time.Now()
				f.requireHits(keysOf("key:", 30)...)
				assert.Equal(t, time.Duration(want)*roundTrip, time.Since(start))
				f.awaitIdle()
				for _, addr := range addrs {
					assert.Equal(t, 1, board.Dials(addr))
				}
			})
		}
	}
}

func TestAStallOfOneNodeCostsTheOthersOneRequestAndNoDial(t *testing.T) {
	for _, distance := range []time.Duration{0, 20 * time.Millisecond, 150 * time.Millisecond} {
		for _, nodesInUse := range []int{1, 2, 6} {
			runInBubble(t, fmt.Sprint(distance, " away, ", nodesInUse, " in use"), func(t *testing.T) {
				board, cluster := newSwitchboard(), rig.Fake(t, 6)
				var keys []string
				for node, addr := range cluster.Addrs() {
					board.SetLatency(addr, distance)
					if node < nodesInUse {
						keys = append(keys, rig.KeysOn(cluster, node, 1, "key:")...)
					}
				}
				f := board.client(t, rig.Open, cluster.Addrs()[:1], nil)
				f.store(keys...)
				repeat(3*time.Second, func() { f.requireHits(keys...) })
				elsewhere := func() (dials, requests int) {
					for node := 1; node < 6; node++ {
						dials, requests = dials+board.Dials(cluster.Addrs()[node]), requests+cluster.CommandCount(node, "cluster")
					}
					return dials, requests
				}
				dialsBefore, requestsBefore := elsewhere()

				require.NoError(t, cluster.Freeze(0))
				time.AfterFunc(400*time.Millisecond, func() { assert.NoError(t, cluster.Resume(0)) })
				repeat(3*time.Second, func() { f.requireHits(keys...) })
				dials, requests := elsewhere()
				assert.Equal(t, dialsBefore, dials)
				assert.LessOrEqual(t, requests, requestsBefore+1)
			})
		}
	}
}

func TestANewNodeAtAnOldAddressIsAdmittedOnceItsPeersListIt(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		board, keys := newSwitchboard(), keysOf("key:", 30)
		a, b, old, successor := startPoser(t, "a"), startPoser(t, "b"), startPoser(t, "old"), startPoser(t, "successor")
		for _, p := range []*poser{a, b, old} {
			p.tells(primariesOnly(a.listing, b.listing, old.listing)...)
		}
		f := board.client(t, rig.Open, []string{a.addr}, nil, func(o *redis.ClusterOptions) { o.ClusterStateReloadInterval = time.Second })
		f.store(keys...)

		// The connection to the old node stays open, as it can through a balancer.
		board.point(old.addr, successor.addr)
		for _, p := range []*poser{a, b, successor} {
			p.tells(primariesOnly(a.listing, b.listing, listing{addr: old.addr, id: successor.id})...)
		}
		repeat(20*time.Second, func() { f.requireHits(keys[:8]...) })
		old.takeServed()
		f.requireHits(keys...)
		assert.Zero(t, old.takeServed())
	})
}

func TestNewChecksAnAddressAfterItsNodeHasFailed(t *testing.T) {
	for _, forgotten := range []bool{false, true} {
		runInBubble(t, fmt.Sprint("forgotten ", forgotten), func(t *testing.T) {
			keys, board, other, old := keysOf("key:", 30), newSwitchboard(), rig.Fake(t, 3), startPoser(t, "forgotten")
			cluster := filledCluster(t, keys)
			ours := listingsOf(t, cluster)
			old.tells(primariesOnly(old.listing, ours[1], ours[2])...)
			f := board.client(t, rig.New, cluster.Addrs(), nil)
			f.store(keys...)

			require.NoError(t, cluster.Stop(0))
			_, err := f.GetMany(within(t, promptly), keys)
			require.Error(t, err)
			if board.point(ours[0].addr, other.Addrs()[0]); forgotten {
				board.point(ours[0].addr, old.addr)
			}
			repeat(8*time.Second, func() {
				results, _ := f.PutMany(within(t, deadline), itemsOf(keys, 0))
				for i, result := range results {
					require.Equal(t, cluster.NodeOf(keys[i]) != 0, result.Status == redisbatch.OK, result.Err)
				}
			})
			board.point(ours[0].addr, ours[0].addr)
			board.ForgetAndReset(ours[0].addr)
			require.NoError(t, cluster.Restart(0))
			f.requireHitsWithin(10*time.Second, keys)
			assert.Zero(t, dataCommands(other)+old.takeServed())
		})
	}
}

// go-redis reloads its table from any node that it knows, a stranger included. Here each node
// tells it of a stranger by CLUSTER SHARDS, which only go-redis sends.
func TestNewTakesNoSuccessorFromGoRedisThatIsAnotherNode(t *testing.T) {
	for id, used := range map[string]bool{"successor": true, "stranger": false} {
		runInBubble(t, id, func(t *testing.T) {
			a, b, heir, keys := startPoser(t, "a"), startPoser(t, "b"), startPoser(t, id), keysOf("key:", 30)
			for _, p := range []*poser{a, b} {
				p.tells(primariesOnly(a.listing, b.listing)...)
			}
			f := newSwitchboard().client(t, rig.New, []string{a.addr}, nil, func(o *redis.ClusterOptions) { o.ClusterStateReloadInterval = time.Second })
			f.store(keys...)

			shard := func(start, end int, node listing) string {
				host, port, _ := net.SplitHostPort(node.addr)
				return proto.Array(proto.String("slots"), proto.Array(proto.Int(start), proto.Int(end)), proto.String("nodes"), proto.Array(proto.Array(
					proto.String("id"), proto.String(node.id), proto.String("endpoint"), proto.String(host), proto.String("port"), ":"+port+"\r\n",
					proto.String("role"), proto.String("master"), proto.String("health"), proto.String("online"))))
			}
			announced := deadListing(t, "successor") // go-redis has no client for this address
			for _, p := range []*poser{a, b, heir} {
				p.tells(primariesOnly(a.listing, announced)...)
				p.says("cluster shards", proto.Array(shard(0, 8191, a.listing), shard(8192, 16383, heir.listing)))
			}
			repeat(5*time.Second, func() { _, _ = f.GetMany(within(t, deadline), keys) })
			assert.Equal(t, used, heir.takeServed() > 0)
		})
	}
}
