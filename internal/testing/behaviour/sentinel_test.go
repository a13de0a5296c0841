package behaviour

import (
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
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

// A scriptedSentinel names the primary that it is told to. It confirms no
// subscription, and sends each one notice when notices is closed.
type scriptedSentinel struct {
	*scripted
	mu             sync.Mutex
	notices        chan struct{}
	primary, peer  string
	chosen         string // the replica that it is about to promote
	epoch, queries int
}

func startScriptedSentinel(t *testing.T, primary string, epoch int) *scriptedSentinel {
	s := &scriptedSentinel{primary: primary, epoch: epoch, notices: make(chan struct{})}
	s.scripted = startScripted(t, func(args []string) string {
		if args[0] == "subscribe" {
			select {
			case <-s.notices:
			case <-t.Context().Done():
			}
			return proto.Strings("message", args[1], "")
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		switch strings.ToLower(args[0] + " " + args[1]) {
		case "sentinel master":
			flags := map[bool]string{false: "master", true: "master,failover_in_progress"}[s.chosen != ""]
			return proto.Strings("config-epoch", strconv.Itoa(s.epoch), "flags", flags)
		case "sentinel replicas":
			host, port, _ := net.SplitHostPort(s.chosen)
			return proto.Array(proto.Strings("ip", host, "port", port, "flags", "slave,promoted"))
		case "sentinel get-master-addr-by-name":
			s.queries++
			host, port, _ := net.SplitHostPort(s.primary)
			return proto.Strings(host, port)
		case "sentinel sentinels":
			if host, port, err := net.SplitHostPort(s.peer); err == nil {
				return proto.Array(proto.Strings("ip", host, "port", port, "flags", "sentinel"))
			}
			return proto.Array()
		}
		return "-ERR unknown command\r\n"
	})
	return s
}

func (s *scriptedSentinel) change(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
}

// sentinelScene has two servers, each of which answers a GET with its name.
type sentinelScene struct{ old, promoted *scripted }

func startSentinelScene(t *testing.T) sentinelScene {
	return sentinelScene{startScripted(t, always(proto.String("old"))), startScripted(t, always(proto.String("promoted")))}
}

func openScriptedSentinels(t *testing.T, sentinels ...*scriptedSentinel) *fixture {
	o := &redis.UniversalOptions{MasterName: "main", Dialer: rig.Dial}
	for _, s := range sentinels {
		o.Addrs = append(o.Addrs, s.addr)
	}
	return openUniversal(t, o, nil)
}

func whoAnswers(f *fixture) string { return string(f.do(redisbatch.Get("key"))[0].Value) }

func TestOfSentinelsThatDisagreeTheHighestEpochIsBelieved(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		scene := startSentinelScene(t)
		stale, informed := startScriptedSentinel(t, scene.old.addr, 1), startScriptedSentinel(t, scene.promoted.addr, 2)
		time.AfterFunc(50*time.Millisecond, informed.freeze()) // The stale one answers first.
		f := openScriptedSentinels(t, stale, informed)
		for range 20 {
			require.Equal(t, "promoted", whoAnswers(f))
			time.Sleep(time.Second / 2)
		}

		// Sentinels that are set up anew count from 0.
		for _, s := range []*scriptedSentinel{stale, informed} {
			s.change(func() { s.primary, s.epoch = scene.old.addr, 0 })
		}
		time.Sleep(time.Second + time.Millisecond)
		assert.Equal(t, "old", whoAnswers(f))
		stale.change(func() { assert.LessOrEqual(t, stale.queries, 15, "about one a second") })
	})
}

func TestTheChosenReplicaIsUsedAtOnceAndLeftIfTheFailoverIsAbandoned(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		scene := startSentinelScene(t)
		other, leader := startScriptedSentinel(t, scene.old.addr, 1), startScriptedSentinel(t, scene.old.addr, 1)
		f := openScriptedSentinels(t, other, leader)
		require.Equal(t, "old", whoAnswers(f))
		time.Sleep(time.Second / 2)
		leader.change(func() { leader.chosen = scene.promoted.addr })
		close(leader.notices)
		time.Sleep(time.Millisecond)
		assert.Equal(t, "promoted", whoAnswers(f))

		leader.change(func() { leader.chosen = "" })
		time.Sleep(time.Second)
		assert.Equal(t, "old", whoAnswers(f))
	})
}

func TestASilentSentinelCostsLittleAndItsPeerStandsIn(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		scene := startSentinelScene(t)
		frozen, listed, unlisted := startScriptedSentinel(t, "", 0), startScriptedSentinel(t, scene.old.addr, 1), startScriptedSentinel(t, scene.promoted.addr, 2)
		listed.change(func() { listed.peer = unlisted.addr })
		defer frozen.freeze()()
		f, start := openScriptedSentinels(t, frozen, listed), time.Now()
		assert.Equal(t, "old", whoAnswers(f))
		assert.Less(t, time.Since(start), deadline)

		defer listed.freeze()()
		time.Sleep(7 * time.Second)
		assert.Equal(t, "promoted", whoAnswers(f))

		defer unlisted.freeze()()
		time.Sleep(time.Minute)
		assert.Equal(t, "promoted", whoAnswers(f), "without any Sentinel the last primary stays")
		require.NoError(t, f.Close())
		time.Sleep(time.Millisecond)
		assert.Zero(t, f.goroutines())
	})
}

func TestSentinelsThatAreAllDownAreNamedAndWaitedFor(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		s := startScriptedSentinel(t, startSentinelScene(t).old.addr, 1)
		var up atomic.Bool
		f := openUniversal(t, &redis.UniversalOptions{MasterName: "main", Addrs: []string{s.addr}, Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			if !up.Load() {
				return dialOnly(nil)(ctx, network, addr)
			}
			return rig.Dial(ctx, network, addr)
		}}, nil)
		_, err := f.GetMany(t.Context(), []string{"key"})
		assert.ErrorContains(t, err, s.addr+": asking Sentinel")
		assert.True(t, redisbatch.Retryable(err), err)
		up.Store(true)
		time.Sleep(time.Second)
		assert.Equal(t, "old", whoAnswers(f))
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
		s := startScriptedSentinel(t, old.addr, 1)
		f := openScriptedSentinels(t, s)
		assert.Equal(t, []redisbatch.Status{redisbatch.NotFound}, statuses(f.do(redisbatch.Get(keys[0]))))
		defer old.freeze()()
		start := time.Now()
		time.AfterFunc(35*time.Second, func() { s.change(func() { s.primary, s.epoch = promoted.addr, 2 }) })
		requireScanned(t, keys, scanAll(f, redisbatch.ScanOptions{}, nil))
		assert.Less(t, time.Since(start), 42*time.Second, "the failover, a second to hear of it, and one read timeout")
	})
}
