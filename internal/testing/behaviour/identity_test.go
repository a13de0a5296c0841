package behaviour

import (
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// filledCluster returns a cluster in memory that holds keys.
func filledCluster(t *testing.T, keys []string) *clustertest.Cluster {
	cluster := rig.Fake(t, 3)
	f := newFixture(t, rig.Open, cluster, nil)
	f.store(keys...)
	require.NoError(t, f.Close())
	cluster.ResetCounts()
	return cluster
}

// dataCommands counts the reads and writes that have reached a cluster of three.
func dataCommands(c rig.Cluster) (n int) {
	for _, name := range []string{"get", "mget", "set", "mset", "eval", "evalsha", "unlink"} {
		n += total(c.CommandCount, name)
	}
	return n + total(c.ErrorCount, "MOVED")
}

func TestADeadPrimarysAddressThatLeadsElsewhereGetsNoCommand(t *testing.T) {
	// Each starts a server, and returns its address and a count of its reads and writes.
	strangers := map[string]func(t *testing.T, ours []listing) (string, func() int){
		"another cluster": func(t *testing.T, _ []listing) (string, func() int) {
			other := rig.Fake(t, 3)
			return other.Addrs()[0], func() int { return dataCommands(other) }
		},
		"a single server": func(t *testing.T, _ []listing) (string, func() int) {
			server := startScripted(t, always("+OK\r\n"))
			return server.addr, func() int { return int(server.pipelines.Load()) }
		},
		"a forgotten node": func(t *testing.T, ours []listing) (string, func() int) {
			p := startPoser(t, "forgotten")
			p.tells(primariesOnly(p.listing, ours[1], ours[2])...)
			return p.addr, p.takeServed
		},
		"a forgotten node that hides its ID": func(t *testing.T, ours []listing) (string, func() int) {
			p := startPoser(t, "forgotten")
			p.says("cluster myid", "-NOPERM this user has no permissions to run that command\r\n")
			p.tells(primariesOnly(listing{addr: ours[0].addr, id: p.id}, ours[1], ours[2])...)
			return p.addr, p.takeServed
		},
		"a node without a cluster": func(t *testing.T, _ []listing) (string, func() int) {
			p := startPoser(t, "new")
			p.tells()
			return p.addr, p.takeServed
		},
	}
	for name, start := range strangers {
		for _, warm := range []bool{true, false} {
			runInBubble(t, fmt.Sprintf("%s, warm %v", name, warm), func(t *testing.T) {
				keys, board := keysOf("key:", 30), newSwitchboard()
				cluster := filledCluster(t, keys)
				stranger, served := start(t, listingsOf(t, cluster))
				f := board.client(t, rig.Open, cluster.Addrs(), nil)
				if warm {
					f.store(keys...)
				}
				for _, addr := range cluster.Addrs()[1:] { // the stranger always answers first
					board.SetLatency(addr, 5*time.Millisecond)
				}
				require.NoError(t, cluster.Stop(0))
				board.point(cluster.Addrs()[0], stranger)

				repeat(8*time.Second, func() {
					results, _ := f.PutMany(within(t, deadline), itemsOf(keys, 0))
					for i, result := range results {
						require.Equal(t, cluster.NodeOf(keys[i]) != 0, result.Status == redisbatch.OK, result.Err)
						require.Equal(t, result.Status != redisbatch.OK, redisbatch.Retryable(result.Err), result.Err)
					}
				})
				require.NoError(t, cluster.RestartAt(0, ""))
				f.requireHitsWithin(time.Second, keys)
				assert.Zero(t, served())
			})
		}
	}
}

// A redirect can be on its way, or be given by a node that has yet to hear of the move.
func TestARedirectToAnAddressThatANodeHasLeftLeadsToNoForgottenNode(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		keys, board := keysOf("key:", 30), newSwitchboard()
		cluster := filledCluster(t, keys)
		ours, forgotten := listingsOf(t, cluster), startPoser(t, "forgotten")
		forgotten.tells(primariesOnly(forgotten.listing, ours[1], ours[2])...)
		f := board.client(t, rig.Open, cluster.Addrs(), nil)
		f.requireHits(keys...)
		require.NoError(t, cluster.Stop(0))
		board.point(ours[0].addr, forgotten.addr)
		require.NoError(t, cluster.RestartAt(0, ""))
		f.requireHitsWithin(time.Second, keys)

		key := rig.KeysOn(cluster, 1, 1, "late:")[0]
		require.NoError(t, cluster.Refuse(1, 1, fmt.Sprint("MOVED ", redisbatch.Slot(key), " ", ours[0].addr)))
		_, _ = f.PutMany(t.Context(), itemsOf([]string{key}, 0))
		assert.Zero(t, forgotten.takeServed())
		time.Sleep(time.Second)
		f.store(key)
	})
}

func TestAStallDoesNotMoveAClientToTheClusterOfARetiredSeed(t *testing.T) {
	for _, c := range []struct {
		ownSeeds int
		stall    time.Duration
	}{{3, 500 * time.Millisecond}, {1, 500 * time.Millisecond}, {0, 500 * time.Millisecond}, {0, 3 * time.Second}, {1, time.Minute}, {3, time.Minute}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			eachWayInBubble(t, func(t *testing.T, way rig.Way) {
				if way == rig.New && c.stall > 5*time.Second {
					t.Skip("after so long New goes by go-redis's table")
				}
				const retired = "127.0.0.9:1"
				keys, board, other := keysOf("key:", 30), newSwitchboard(), rig.Fake(t, 3)
				cluster := filledCluster(t, keys)
				board.point(retired, cluster.Addrs()[0])
				f := board.client(t, way, append(cluster.Addrs()[:c.ownSeeds], retired), nil)
				f.store(keys...)

				board.point(retired, other.Addrs()[0])
				board.ForgetAndReset(retired)
				for node := range 3 {
					require.NoError(t, cluster.Freeze(node))
				}
				repeat(c.stall, func() { _, _ = f.GetMany(within(t, deadline), keys) })
				for node := range 3 {
					require.NoError(t, cluster.Resume(node))
				}
				f.requireHitsWithin(time.Second, keys)
				repeat(3*time.Second, func() { f.requireHits(keys...) })
				assert.Zero(t, dataCommands(other))
			})
		})
	}
}

func TestAColdClientBelievesMostOfItsSeeds(t *testing.T) {
	views := map[string]func(t *testing.T, self listing, ours []listing) []listing{
		"dead addresses": func(t *testing.T, _ listing, _ []listing) []listing {
			return []listing{deadListing(t, "a"), deadListing(t, "b"), deadListing(t, "c")}
		},
		"our nodes at dead addresses": func(t *testing.T, _ listing, ours []listing) []listing {
			return []listing{deadListing(t, ours[0].id), deadListing(t, ours[1].id), deadListing(t, ours[2].id)}
		},
		"itself among our nodes": func(_ *testing.T, self listing, ours []listing) []listing { return []listing{self, ours[1], ours[2]} },
		"itself alone":           func(_ *testing.T, self listing, _ []listing) []listing { return []listing{self} },
	}
	for name, view := range views {
		for _, distance := range []time.Duration{time.Millisecond, 150 * time.Millisecond} {
			runInBubble(t, fmt.Sprint(name, ", ", distance), func(t *testing.T) {
				keys, board, nearest := keysOf("key:", 30), newSwitchboard(), startPoser(t, "forgotten")
				cluster := filledCluster(t, keys)
				nearest.tells(primariesOnly(view(t, nearest.listing, listingsOf(t, cluster))...)...)
				for _, addr := range cluster.Addrs() {
					board.SetLatency(addr, distance)
				}
				f := board.client(t, rig.Open, append(cluster.Addrs(), nearest.addr), &redisbatch.Options{MaxAttempts: 1})
				f.store(keys...)

				// Nor is it believed later, when it alone answers.
				for node := range 3 {
					require.NoError(t, cluster.Freeze(node))
				}
				repeat(3*time.Second, func() { _, _ = f.PutMany(within(t, deadline), itemsOf(keys, 0)) })
				for node := range 3 {
					require.NoError(t, cluster.Resume(node))
				}
				time.Sleep(time.Second)
				f.requireHits(keys...)
				assert.Zero(t, nearest.takeServed())
			})
		}
	}
}

func TestAClientThatBeganWithAForgottenNodesLayoutRecovers(t *testing.T) {
	for _, otherSeedIsUp := range []bool{true, false} {
		runInBubble(t, fmt.Sprint("the other seed is up: ", otherSeedIsUp), func(t *testing.T) {
			keys, board, forgotten := keysOf("key:", 30), newSwitchboard(), startPoser(t, "forgotten")
			cluster := filledCluster(t, keys)
			ours := listingsOf(t, cluster)
			forgotten.tells(primariesOnly(forgotten.listing, deadListing(t, ours[1].id), deadListing(t, ours[2].id))...)
			board.SetLatency(ours[0].addr, time.Millisecond)
			f := board.client(t, rig.Open, []string{forgotten.addr, ours[0].addr}, nil)
			if !otherSeedIsUp {
				require.NoError(t, cluster.Stop(0))
				_, _ = f.GetMany(t.Context(), keys)
				require.Positive(t, forgotten.takeServed(), "the only seed that answers is believed")
				require.NoError(t, cluster.Restart(0))
				f.requireHitsWithin(2*time.Second, keys)
				forgotten.takeServed()
			}
			f.requireHits(keys...)
			assert.Zero(t, forgotten.takeServed(), "the cluster's other primaries break the tie")
		})
	}
}

func TestOneNodesOddLayoutDoesNotReplaceOneThatWorks(t *testing.T) {
	for name, spoil := range map[string]func(*testing.T, listing) listing{
		"unknown hosts":  func(_ *testing.T, peer listing) listing { return listing{addr: "?:6379", id: peer.id} },
		"dead addresses": func(t *testing.T, peer listing) listing { return deadListing(t, peer.id) },
	} {
		t.Run(name, func(t *testing.T) {
			eachWayInBubble(t, func(t *testing.T, way rig.Way) {
				nodes := []*poser{startPoser(t, "a"), startPoser(t, "b"), startPoser(t, "c")}
				for _, p := range nodes {
					p.tells(primariesOnly(nodes[0].listing, nodes[1].listing, nodes[2].listing)...)
				}
				keys := keysOf("key:", 30)
				f := newSwitchboard().client(t, way, []string{nodes[0].addr}, &redisbatch.Options{MaxAttempts: 1}, func(o *redis.ClusterOptions) {
					o.ClusterStateReloadInterval = 300 * time.Millisecond
				})
				f.store(keys...)
				nodes[0].tells(primariesOnly(nodes[0].listing, spoil(t, nodes[1].listing), spoil(t, nodes[2].listing))...)
				repeat(10*time.Second, func() { f.requireHits(keys...) })
			})
		})
	}
}

func TestAColdClientPrefersALayoutThatItCanDial(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		board, a, b := newSwitchboard(), startPoser(t, "a"), startPoser(t, "b")
		a.tells(primariesOnly(a.listing, listing{addr: "?:6379", id: b.id})...)
		b.tells(primariesOnly(a.listing, b.listing)...)
		board.SetLatency(b.addr, 10*time.Millisecond)
		board.client(t, rig.Open, []string{a.addr, b.addr}, &redisbatch.Options{MaxAttempts: 1}).requireHits(keysOf("key:", 30)...)
	})
}

func TestARebuiltClusterIsFollowed(t *testing.T) {
	const name = "127.0.0.9:1" // stands for a DNS name
	for _, c := range []struct {
		how          string
		sameAddrs    bool
		silent, rare bool
		limit        time.Duration
	}{
		{how: "at the same addresses", sameAddrs: true, limit: time.Second},
		{how: "behind a name", limit: 10 * time.Second},
		{how: "behind a name, with silence at the old addresses", silent: true, limit: 10 * time.Second},
		{how: "behind a name, after one call", silent: true, rare: true},
	} {
		t.Run(c.how, func(t *testing.T) {
			eachWayInBubble(t, func(t *testing.T, way rig.Way) {
				if way == rig.New && c.silent {
					t.Skip("go-redis waits out each silent node before it asks a seed")
				}
				keys, board, old := keysOf("key:", 30), newSwitchboard(), rig.Fake(t, 3)
				rebuilt, seeds := filledCluster(t, keys), []string{name}
				if c.sameAddrs {
					seeds = old.Addrs()
				}
				board.point(name, old.Addrs()[0])
				f := board.client(t, way, seeds, nil)
				f.store(keys...)

				board.point(name, rebuilt.Addrs()[0])
				for node, addr := range old.Addrs() {
					if c.silent {
						board.DropPackets(addr)
					}
					require.NoError(t, old.Stop(node))
					if c.sameAddrs { // in another order, so that the old layout is wrong
						require.NoError(t, rebuilt.Stop((node+1)%3))
						require.NoError(t, rebuilt.RestartAt((node+1)%3, addr))
					}
				}
				if c.rare {
					_, err := f.GetMany(within(t, time.Second), keys)
					require.Error(t, err)
					time.Sleep(9 * time.Second)
				}
				f.requireHitsWithin(c.limit, keys)
			})
		})
	}
}

func TestNodesThatChangeAddressesAreFollowedAtOnce(t *testing.T) {
	const name = "127.0.0.9:1"
	for _, swapped := range []bool{true, false} {
		runInBubble(t, fmt.Sprint("swapped ", swapped), func(t *testing.T) {
			keys, board, cluster := keysOf("key:", 30), newSwitchboard(), rig.Fake(t, 3)
			board.point(name, cluster.Addrs()[0])
			f := board.client(t, rig.Open, []string{name}, nil)
			f.store(keys...)

			addrs := cluster.Addrs()
			for node, addr := range addrs {
				if !swapped {
					board.DropPackets(addr)
					addrs[node] = ""
				}
				require.NoError(t, cluster.Stop(node))
			}
			for node := range 3 {
				require.NoError(t, cluster.RestartAt(node, addrs[(node+1)%3]))
			}
			board.point(name, cluster.Addrs()[0])
			f.requireHitsWithin(2*time.Second, keys)
		})
	}
}

func TestASingleServerThatBecomesAClusterIsFollowedAndBack(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		const name = "127.0.0.9:1"
		keys, board, single := keysOf("key:", 30), newSwitchboard(), startScripted(t, newPoser("").answer)
		cluster := filledCluster(t, keys)
		board.point(name, single.addr)
		f := board.client(t, rig.Open, []string{name}, nil)
		f.requireHits(keys...)

		board.point(name, cluster.Addrs()[0])
		board.ForgetAndReset(name)
		f.requireHits(keys...)
		f.awaitIdle()
		cluster.ResetCounts()
		f.store(keys...)
		assert.Zero(t, total(cluster.ErrorCount, "MOVED")+total(cluster.ErrorCount, "CROSSSLOT"))

		board.point(name, single.addr)
		cluster.Close()
		f.requireHitsWithin(10*time.Second, keys)
	})
}
