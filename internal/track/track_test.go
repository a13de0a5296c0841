package track_test

import (
	"context"
	"os"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/auth"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// patience bounds a wait for something that must happen, also on a slow machine.
const patience = time.Minute

// everywhere runs test in virtual time and on real servers. That a Watch stays
// valid can be checked only in virtual time, as a slow machine rightly ends it.
func everywhere(t *testing.T, test func(t *testing.T, cluster rig.Cluster, virtual bool)) {
	t.Run("virtual", func(t *testing.T) { rig.Bubble(t, func(t *testing.T) { test(t, rig.Fake(t, 3), true) }) })
	t.Run("real", func(t *testing.T) { test(t, rig.SharedReal(t), false) })
}

// A fixture is a Tracker of the prefix "app:", and what it has reported.
type fixture struct {
	*redisbatch.Tracker
	t       *testing.T
	client  *redisbatch.Client
	changes chan string
	errs    chan error
	during  atomic.Pointer[func()] // runs in the next OnChange
}

func track(t *testing.T, addrs []string, tweaks ...func(*redis.ClusterOptions)) *fixture {
	f := &fixture{t: t, client: rig.Open.Cluster(t, addrs, nil, tweaks...).Client, changes: make(chan string, 1000), errs: make(chan error, 1000)}
	var err error
	f.Tracker, err = f.client.Track(redisbatch.TrackOptions{
		Prefix: "app:",
		OnChange: func(keys []string) {
			if during := f.during.Swap(nil); during != nil {
				(*during)()
			}
			for _, key := range keys {
				f.changes <- key
			}
		},
		OnError: func(err error) {
			f.errs <- err
			panic("OnError may panic too")
		},
	})
	require.NoError(t, err)
	return f // closing the Client must close the Tracker, and the rig checks for connections
}

func receive[T any](t *testing.T, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		require.FailNow(t, "nothing was reported")
	}
	return v
}

func (f *fixture) watch(key string) (w redisbatch.Watch) {
	f.t.Helper()
	require.Eventually(f.t, func() bool {
		w = f.Watch(key)
		return w.Valid(time.Now())
	}, patience, time.Millisecond)
	return w
}

func (f *fixture) ends(w redisbatch.Watch) {
	f.t.Helper()
	require.Eventually(f.t, func() bool { return !w.Valid(time.Now()) }, patience, time.Millisecond)
}

func (f *fixture) put(key string) {
	_, err := f.client.PutMany(f.t.Context(), []redisbatch.Item{{Key: key}})
	require.NoError(f.t, err)
}

// reports checks that a write to key is the next change, and returns its Watch.
func (f *fixture) reports(key string) redisbatch.Watch {
	f.t.Helper()
	w := f.watch(key)
	f.put(key)
	assert.Equal(f.t, key, receive(f.t, f.changes))
	return w
}

func TestChangesUnderThePrefixAreReportedFromEveryPrimary(t *testing.T) {
	everywhere(t, func(t *testing.T, cluster rig.Cluster, virtual bool) {
		f := track(t, cluster.Addrs()[:1], func(o *redis.ClusterOptions) { o.Protocol = 2 })
		var watches []redisbatch.Watch
		for node := range 3 {
			other := rig.KeysOn(cluster, node, 1, "other:")[0]
			f.put(other)
			watches = append(watches, f.reports(rig.KeysOn(cluster, node, 1, "app:")[0]))
			assert.False(t, f.Watch(other).Valid(time.Now()))
		}
		if !virtual {
			return
		}
		time.Sleep(1200 * time.Millisecond)
		for _, w := range watches {
			assert.True(t, w.Valid(time.Now()), "heartbeats keep it valid")
			assert.False(t, w.Valid(time.Now().Add(time.Second)), "for a second at most")
		}
		assert.Empty(t, f.errs)
	})
}

func TestOnlyTheWatchesOfASlotThatMovesEnd(t *testing.T) {
	everywhere(t, func(t *testing.T, cluster rig.Cluster, virtual bool) {
		f, keys := track(t, cluster.Addrs()), rig.KeysOn(cluster, 0, 2, "app:")
		moved, stayed := f.watch(keys[0]), f.watch(keys[1])
		for _, to := range []int{1, 0} { // the key is missing, so the servers report nothing
			last := f.watch(keys[0])
			require.NoError(t, cluster.MoveSlot(redisbatch.Slot(keys[0]), to))
			f.ends(last)
			if virtual {
				time.Sleep(600 * time.Millisecond)
			}
		}
		f.reports(keys[0])
		assert.False(t, moved.Valid(time.Now()))
		if virtual {
			assert.True(t, stayed.Valid(time.Now()))
		}
	})
}

func TestAMigratingSlotNeedsItsTargetTracked(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		faults := faultnet.Dialer{Base: cluster.Dial}
		f := track(t, cluster.Addrs(), func(o *redis.ClusterOptions) { o.Dialer = faults.Dial })
		before := f.watch("app:k")
		added, err := cluster.AddPrimary()
		require.NoError(t, err)
		require.NoError(t, cluster.BeginMigration(redisbatch.Slot("app:k"), added))
		f.ends(before)
		during := f.reports("app:k") // a new key goes to the target

		faults.DropPackets(cluster.Addrs()[added])
		f.ends(during)
		var failure *redisbatch.NodeError
		require.ErrorAs(t, receive(t, f.errs), &failure)
		assert.Equal(t, cluster.Addrs()[added], failure.Addr)
		assert.False(t, f.Watch("app:k").Valid(time.Now()))
	})
}

func TestAManualFailoverIsFollowedWithNoCallBeingMade(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Replicas: 1, TLS: true})
	f := track(t, cluster.Addrs(), func(o *redis.ClusterOptions) { o.TLSConfig = cluster.TLSConfig() })
	before, primary := f.watch("app:k"), cluster.NodeOf("app:k")
	replica := cluster.ReplicaOf(primary)
	require.NoError(t, cluster.Admin(replica).ClusterFailover(t.Context()).Err())
	require.NoError(t, cluster.AwaitPromotion(replica))
	f.ends(before)
	require.Eventually(t, func() bool {
		tracked := func(node int) string {
			return cluster.Admin(node).InfoMap(t.Context(), "clients").Item("Clients", "tracking_clients")
		}
		return tracked(primary) == "0" && tracked(replica) == "1"
	}, patience, 10*time.Millisecond)
	f.reports("app:k")
}

func standalone(t *testing.T, args ...string) *realcluster.Server {
	rig.RequireServer(t)
	server, err := realcluster.StartStandalone(args...)
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server
}

func TestServersThatAreNoClusterAreTracked(t *testing.T) {
	t.Parallel()
	a, b := standalone(t), standalone(t)
	track(t, []string{a.Addr()}).reports("app:single")

	var swapped atomic.Bool
	f := track(t, nil, func(o *redis.ClusterOptions) {
		o.ClusterStateReloadInterval = 100 * time.Millisecond
		o.ClusterSlots = func(context.Context) ([]redis.ClusterSlot, error) {
			addr := map[bool]string{false: a.Addr(), true: b.Addr()}[swapped.Load()]
			return []redis.ClusterSlot{{End: 16383, Nodes: []redis.ClusterNode{{Addr: addr}}}}, nil
		}
	})
	before := f.reports("app:k")
	swapped.Store(true)
	f.ends(before)
	f.reports("app:k")
}

func TestAServerWithoutRESP3IsNotTrusted(t *testing.T) {
	t.Parallel()
	f := track(t, []string{standalone(t, "--rename-command", "HELLO", "").Addr()})
	assert.ErrorContains(t, receive(t, f.errs), "HELLO 3")
	assert.False(t, f.Watch("app:k").Valid(time.Now()))
	f.put("app:k")
}

// stream is a provider of credentials that can send new ones.
type stream struct{ listener atomic.Value }

func (s *stream) Subscribe(l auth.CredentialsListener) (auth.Credentials, auth.UnsubscribeFunc, error) {
	s.listener.Store(l)
	return auth.NewBasicCredentials("first", "password"), func() error { return nil }, nil
}

func TestNewCredentialsReplaceTheConnection(t *testing.T) {
	t.Parallel()
	server, provider := standalone(t), new(stream)
	for _, user := range []string{"first", "second"} {
		require.NoError(t, server.Admin().ACLSetUser(t.Context(), user, "on", ">password", "~*", "+@all", "-ping").Err())
	}
	f := track(t, []string{server.Addr()}, func(o *redis.ClusterOptions) { o.StreamingCredentialsProvider = provider })
	before := f.watch("app:k")
	provider.listener.Load().(auth.CredentialsListener).OnNext(auth.NewBasicCredentials("second", "password"))
	f.ends(before)
	f.watch("app:k")
	var users []string
	for client := range strings.Lines(server.Admin().ClientList(t.Context()).Val()) {
		if strings.Contains(client, " flags=t") { // it tracks
			users = append(users, regexp.MustCompile(`user=\w+`).FindString(client))
		}
	}
	assert.Contains(t, users, "user=second")
	require.NoError(t, server.Admin().ACLDelUser(t.Context(), "first").Err()) // that closes its connections
	f.reports("app:k")
	for len(f.errs) > 0 {
		assert.ErrorIs(t, <-f.errs, os.ErrDeadlineExceeded, "only a slow machine may cost the new connection")
	}
}

func TestAnOnChangeThatGoesWrongEndsTheWatchesAndNotTheTracker(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		f := track(t, rig.Fake(t, 3).Addrs())
		for text, wrong := range map[string]func(){
			"panic":     func() { panic("oh no") },
			"goroutine": runtime.Goexit,
			"silent":    func() { <-t.Context().Done() },
		} {
			before := f.watch("app:k")
			f.during.Store(&wrong)
			f.put("app:k")
			f.ends(before)
			assert.ErrorContains(t, receive(t, f.errs), text)
			f.reports("app:k")
		}
	})
}

func TestClosingATrackerOrItsClientLeavesNothing(t *testing.T) {
	for _, closeClient := range []bool{false, true} {
		rig.Bubble(t, func(t *testing.T) {
			cluster := rig.Fake(t, 3)
			faults := faultnet.Dialer{Base: cluster.Dial}
			goroutines := rig.OwnGoroutines(t)
			f := track(t, cluster.Addrs(), func(o *redis.ClusterOptions) { o.Dialer = faults.Dial })
			w := f.watch("app:k")
			if closeClient {
				require.NoError(t, f.client.Close())
				f.ends(w)
				_, err := f.client.Track(redisbatch.TrackOptions{OnChange: func([]string) {}})
				assert.ErrorIs(t, err, redis.ErrClosed)
			}
			require.NoError(t, f.Close())
			assert.False(t, w.Valid(time.Now()))
			assert.False(t, f.Watch("app:k").Valid(time.Now()))
			assert.Eventually(t, func() bool { return goroutines() == 0 }, patience, 10*time.Millisecond)
			assert.Empty(t, f.errs)
		})
	}
}

func TestTrackSaysWhatItNeeds(t *testing.T) {
	addrs, opts := clustertest.Run(t, 1).Addrs(), redisbatch.TrackOptions{OnChange: func([]string) {}}
	_, err := rig.New.Cluster(t, addrs, nil).Track(opts)
	assert.ErrorContains(t, err, "with Open")
	_, err = rig.Open.Cluster(t, addrs, nil).Track(redisbatch.TrackOptions{})
	assert.ErrorContains(t, err, "OnChange")
}
