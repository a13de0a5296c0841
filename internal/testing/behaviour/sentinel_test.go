package behaviour

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func startSentinelGroup(t *testing.T) (group *realcluster.Sentinel, url string) {
	t.Helper()
	rig.RequireServer(t)
	group, err := realcluster.StartSentinel()
	require.NoError(t, err)
	t.Cleanup(group.Close)
	return group, "redis://" + group.Addrs()[0] + "/3?master_name=" + realcluster.MasterName
}

// database3 returns a plain client of that database on server.
func database3(t *testing.T, server *realcluster.Server) *redis.Client {
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr(), DB: 3})
	t.Cleanup(func() { _ = rdb.Close() })
	return rdb
}

func TestSentinelServesTheDatabaseThatWasAskedForAndItsReplicas(t *testing.T) {
	t.Parallel()
	group, url := startSentinelGroup(t)
	requireOnlyDatabase3(openURL(t, url, nil), group.Primary().Admin())
	f := openUniversal(t, &redis.UniversalOptions{Addrs: group.Addrs(), MasterName: realcluster.MasterName, DB: 3}, nil)
	requireOnlyDatabase3(f, group.Primary().Admin())
	checkAgainstModel(t, f.Client, rig.Seed(t), "model:", func(int) {})

	var log exchangeLog
	f = openURL(t, url+"&replica_only=true", &redisbatch.Options{ReadFromReplicas: true, Hooks: log.hooks()})
	f.do(redisbatch.Put("key", valueOf("key"), 0))
	require.True(t, rig.Eventually(func() bool {
		log.take()
		f.requireHits("key")
		exchanges := log.take()
		return len(exchanges) == 1 && exchanges[0].Addr == group.Replica().Addr()
	}), "the replica alone answers a read")
	isReplica := map[string]bool{}
	for _, node := range f.Stats() {
		isReplica[node.Addr] = node.Replica
	}
	assert.Equal(t, map[string]bool{group.Primary().Addr(): false, group.Replica().Addr(): true}, isReplica)

	_, err := openURL(t, url+"-typo", nil).GetMany(t.Context(), []string{"key"})
	assert.ErrorContains(t, err, "no master is named primary-typo")
	assert.False(t, redisbatch.Retryable(err), err)
}

// After a planned failover the old primary answers as if nothing had happened, and a
// frozen one keeps its connections open.
func TestSentinelTakesCallsScansAndTrackersThroughAFailover(t *testing.T) {
	t.Parallel()
	for name, disable := range map[string]func(*realcluster.Server) error{
		"planned": func(*realcluster.Server) error { return nil },
		"killed":  (*realcluster.Server).Stop,
		"frozen":  (*realcluster.Server).Freeze,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			group, url := startSentinelGroup(t)
			var log exchangeLog
			f, ctx := openURL(t, url, &redisbatch.Options{Hooks: log.hooks()}), t.Context()
			keys := keysOf("key:", 500)
			f.do(redisbatch.Put("counter", []byte("0"), 0))
			_, err := f.PutMany(ctx, itemsOf(keys, 0))
			require.NoError(t, err)

			var changes atomic.Int32
			tracker, err := f.Track(redisbatch.TrackOptions{Prefix: "hot:", OnChange: func([]string) { changes.Add(1) }})
			require.NoError(t, err)
			var watch redisbatch.Watch
			isWatched := func() bool {
				watch = tracker.Watch("hot:a")
				return watch.Valid(time.Now())
			}
			require.True(t, rig.Eventually(isWatched))
			successor := database3(t, group.Replica())
			require.True(t, rig.Eventually(func() bool { return successor.DBSize(ctx).Val() == int64(len(keys)+1) }))

			requireScanned(t, keys, scanAll(f, redisbatch.ScanOptions{Match: "key:*", Count: 20}, func(page int) {
				if page == 3 {
					require.NoError(t, errors.Join(disable(group.Primary()), group.Failover()))
				}
			}))
			require.True(t, rig.Eventually(func() bool {
				log.take()
				_, err := f.GetMany(ctx, []string{"counter"})
				return err == nil && log.take()[0].Addr == group.Primary().Addr()
			}))
			f.do(redisbatch.Increment("counter", 1, 0))
			assert.Equal(t, "1", successor.Get(ctx, "counter").Val())
			if name == "planned" {
				assert.Equal(t, "0", database3(t, group.Replica()).Get(ctx, "counter").Val(), "the old primary took no write")
			}

			require.True(t, rig.Eventually(func() bool { return !watch.Valid(time.Now()) }))
			require.True(t, rig.Eventually(func() bool { return successor.Incr(ctx, "hot:a").Err() == nil && changes.Load() > 0 && isWatched() }))
		})
	}
}

func TestAColdClientFollowsMostSentinelsAndTheNewestEpochAmongThem(t *testing.T) {
	for name, c := range map[string]struct {
		sentinels int
		first     func(s *sentinelScene) sentinelView // of the nearest Sentinel
		want      string                              // "" for an error that names both
	}{
		"one of three names the replica": {3, func(s *sentinelScene) sentinelView { return viewOf(s.next, s.old, 1) }, "old"},
		"one of two names the replica":   {2, func(s *sentinelScene) sentinelView { return viewOf(s.next, s.old, 1) }, ""},
		"one of three is a stranger":     {3, strangersView, "old"},
		"one of two is a stranger":       {2, strangersView, ""},
		"one of three has promoted it":   {3, promotedView, "next"},
		"one of two has promoted it":     {2, promotedView, "next"},
	} {
		runInBubble(t, name, func(t *testing.T) {
			s := startSentinelScene(t, c.sentinels)
			s.sentinels[0].believes(c.first(s))
			for _, addr := range s.addrs()[1:] {
				s.SetLatency(addr, 100*time.Millisecond)
			}
			f := s.open()
			if c.want != "" {
				repeat(10*time.Second, func() { require.Equal(t, c.want, whoAnswers(f)) })
				s.sentinels[0].mu.Lock()
				defer s.sentinels[0].mu.Unlock()
				assert.LessOrEqual(t, s.sentinels[0].queries, 15, "about one a second")
				return
			}
			results, err := f.PutMany(t.Context(), itemsOf([]string{"key"}, 0))
			requireAll(t, redisbatch.Failed, results)
			assert.True(t, redisbatch.Retryable(err))
			for _, addr := range s.addrs() {
				assert.ErrorContains(t, err, addr)
			}
		})
	}
}

func strangersView(s *sentinelScene) sentinelView {
	return viewOf(startRoleServer(s.t, "stranger", false), startRoleServer(s.t, "stranger's replica", true), 4)
}

func promotedView(s *sentinelScene) sentinelView {
	s.next.setReplica(false)
	return viewOf(s.next, s.old, 2)
}

func TestAClientLeavesForAnotherDeploymentOnlyWhenItsOwnHasGone(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		s := startSentinelScene(t, 3)
		f := s.open()
		require.Equal(t, "old", whoAnswers(f))
		stranger := strangersView(s)
		for _, sentinel := range s.sentinels {
			sentinel.believes(stranger)
			repeat(10*time.Second, func() { require.Equal(t, "old", whoAnswers(f)) })
		}
		s.DropPackets(s.old.addr)
		time.Sleep(3 * time.Second)
		s.Heal(s.old.addr)
		repeat(10*time.Second, func() { require.Equal(t, "old", whoAnswers(f), "a short silence is not enough") })

		s.DropPackets(s.old.addr)
		time.Sleep(10 * time.Second)
		assert.Equal(t, "stranger", whoAnswers(f))
	})
}

func TestAClientGoesBackToAnOlderEpochOnlyOnTheWordOfMostSentinels(t *testing.T) {
	for _, seeds := range []int{3, 1} {
		runInBubble(t, fmt.Sprint(seeds, " seeds"), func(t *testing.T) {
			s := startSentinelScene(t, 3)
			addrs := s.addrs()
			f := s.open(addrs[:seeds]...)
			require.Equal(t, "old", whoAnswers(f))
			s.failOver(0, 1)
			time.Sleep(time.Millisecond)
			require.Equal(t, "next", whoAnswers(f))

			// The first address now leads to the one that has not heard, as a balancer's may.
			s.point(addrs[0], addrs[2])
			s.ForgetAndReset(addrs[0])
			if seeds > 1 {
				s.DropPackets(addrs[0])
			}
			s.DropPackets(addrs[1])
			repeat(70*time.Second, func() { require.Equal(t, "next", whoAnswers(f)) })

			// Sentinels that are set up anew count from 0.
			for _, sentinel := range s.sentinels {
				s.Heal(sentinel.addr)
				sentinel.believes(viewOf(s.old, s.next, 0))
			}
			if seeds == 1 { // One is no majority of three, until the server itself agrees.
				repeat(10*time.Second, func() { require.Equal(t, "next", whoAnswers(f)) })
				s.next.setReplica(true)
			}
			time.Sleep(40 * time.Second) // the stand-ins' time
			assert.Equal(t, "old", whoAnswers(f))
		})
	}
}

func TestWritesStopWhileAReplicaIsPromotedAndNoReadMovesBeforeItIs(t *testing.T) {
	for _, finishes := range []bool{true, false} {
		runInBubble(t, fmt.Sprint("finishes ", finishes), func(t *testing.T) {
			s := startSentinelScene(t, 3)
			f := s.open()
			require.Equal(t, redisbatch.OK, tryPut(f).Status)
			s.old.takeCounts()
			view := viewOf(s.old, s.next, 1)
			view.chosen = s.next.addr
			s.sentinels[2].believes(view)
			time.Sleep(time.Millisecond)
			start := time.Now()

			refused := tryPut(f)
			assert.Equal(t, redisbatch.Failed, refused.Status)
			assert.ErrorContains(t, refused.Err, "promoting")
			assert.True(t, redisbatch.Retryable(refused.Err))
			assert.Equal(t, "old", whoAnswers(f))
			if finishes { // Sentinel has yet to notice.
				s.next.setReplica(false)
				time.Sleep(25 * time.Millisecond)
				repeat(5*time.Second, func() {
					require.Equal(t, redisbatch.OK, tryPut(f).Status)
					require.Equal(t, "next", whoAnswers(f))
				})
				_, writes := s.old.takeCounts()
				assert.Zero(t, writes)
				return
			}
			repeat(10*time.Second, func() {
				require.True(t, tryPut(f).Status == redisbatch.OK || time.Since(start) < 2*time.Second)
				require.Equal(t, "old", whoAnswers(f))
			})
		})
	}
}

func TestAUserWhoMayAskOnlyForThePrimaryFollowsMostSentinels(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		s := startSentinelScene(t, 3)
		for _, sentinel := range s.sentinels {
			sentinel.onlyNames = true
		}
		f := s.open()
		require.Equal(t, "old", whoAnswers(f))
		for informed, want := range []string{"old", "next", "next"} {
			s.failOver(informed)
			time.Sleep(time.Second)
			assert.Equal(t, want, whoAnswers(f))
		}
	})
}

func TestASilentSentinelCostsLittleAndItsPeerStandsIn(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		s := startSentinelScene(t, 4)
		addrs := s.addrs()
		s.DropPackets(addrs[0])
		start := time.Now()
		assert.Equal(t, "old", whoAnswers(s.open(addrs[:2]...)))
		assert.Equal(t, time.Second, time.Since(start), "the other of two could still make a tie")
		f := s.open(addrs[:3]...)
		assert.Equal(t, "old", whoAnswers(f))
		assert.Equal(t, time.Second, time.Since(start), "two of three are enough")

		s.DropPackets(addrs[1])
		s.DropPackets(addrs[2])
		s.failOver(3)
		time.Sleep(7 * time.Second)
		assert.Equal(t, "next", whoAnswers(f))

		s.DropPackets(addrs[3])
		time.Sleep(time.Minute)
		assert.Equal(t, "next", whoAnswers(f), "without any Sentinel the last primary stays")
	})
}

func TestSentinelsThatAreAllDownAreNamedAndWaitedFor(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		s := startSentinelScene(t, 1)
		addr := s.addrs()[0]
		s.point(addr, deadListing(t, "").addr)
		f := s.open()
		_, err := f.GetMany(t.Context(), []string{"key"})
		assert.ErrorContains(t, err, addr+": asking Sentinel: dial")
		assert.True(t, redisbatch.Retryable(err), err)
		s.point(addr, addr)
		time.Sleep(time.Second)
		assert.Equal(t, "old", whoAnswers(f))

		require.NoError(t, f.Close())
		time.Sleep(time.Millisecond)
		assert.Zero(t, f.goroutines())
		assert.Zero(t, s.OpenConns(addr))
	})
}

// By default Sentinel takes a primary for dead after 30 s.
func TestAScanOutwaitsASlowSentinelFailover(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		old, promoted := startScripted(t, misses), startMiniredis(t)
		keys := keysOf("key:", 10)
		for _, key := range keys {
			require.NoError(t, promoted.Set(key, "v"))
		}
		s := startSentinelScene(t, 1)
		s.sentinels[0].believes(sentinelView{primary: old.addr, replicas: []string{promoted.addr}, epoch: 1})
		f := s.open()
		assert.Equal(t, []redisbatch.Status{redisbatch.NotFound}, statuses(f.do(redisbatch.Get(keys[0]))))
		defer old.freeze()()
		start := time.Now()
		time.AfterFunc(35*time.Second, func() { s.sentinels[0].believes(sentinelView{primary: promoted.addr, epoch: 2}) })
		requireScanned(t, keys, scanAll(f, redisbatch.ScanOptions{}, nil))
		assert.Less(t, time.Since(start), 42*time.Second, "the failover, a second to hear of it, and one read timeout")
	})
}
