package behaviour

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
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

// watched returns a tweak that records connections in *conns.
func watched(conns **rig.Connections) tweak {
	return func(o *redis.ClusterOptions) { *conns = rig.WatchConnections(o) }
}

func TestOpenDoesNoIOAndCopiesItsOptions(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		options, opts := &redis.ClusterOptions{Addrs: cluster.Addrs()[:1]}, &redisbatch.Options{}
		conns := rig.WatchConnections(options)
		client, err := redisbatch.Open(options, opts)
		require.NoError(t, err)
		defer client.Close()
		time.Sleep(settleTime)
		assert.Zero(t, conns.Dialled())

		options.Addrs[0], options.Dialer = "changed.invalid:1", dialOnly(nil)
		opts.Hooks.CallEnd = func(context.Context, redisbatch.CallEndInfo) { t.Error("the Client shares its Options") }
		_, err = client.GetMany(t.Context(), keysOf("key:", 30))
		assert.NoError(t, err)
	})
}

func TestOpenTakesTheOptionsOfAClusterClient(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		rdb := rig.Client(t, cluster.Addrs())
		client, err := redisbatch.Open(rdb.Options(), nil)
		require.NoError(t, err)
		defer client.Close()
		checkAgainstModel(t, client, rig.Seed(t), "", func(int) {})

		require.NoError(t, rdb.Close())
		_, err = client.GetMany(t.Context(), keysOf("key:", 30))
		assert.NoError(t, err, "the two share no connection")
	})
}

func TestOpenRunsOnConnectAndNamesItsConnections(t *testing.T) {
	rig.Still(t, rig.SharedReal(t), func(t *testing.T, cluster rig.Cluster) {
		var conns *rig.Connections
		var greeted atomic.Int32
		f := newFixture(t, rig.Open, cluster, nil, watched(&conns), func(o *redis.ClusterOptions) {
			o.ClientName = "batches"
			o.OnConnect = func(ctx context.Context, conn *redis.Conn) error {
				greeted.Add(1)
				return conn.Echo(ctx, "hello").Err()
			}
		})
		for range 2 { // After the first, a connection's last command may be CLUSTER SLOTS.
			f.store(keysOf("key:", 30)...)
		}
		assert.GreaterOrEqual(t, int(greeted.Load()), conns.Open())
		for node := range 3 {
			server := plainClient(f.addr(node))
			assert.Regexp(t, `name=batches .*cmd=m?set`, server.ClientList(t.Context()).Val())
			require.NoError(t, server.Close())
		}
	})
}

func TestOpenFailsItemsUnsentWhenTheHandshakeFails(t *testing.T) {
	refusal := errors.New("not today")
	for name, option := range map[string]tweak{
		"OnConnect": func(o *redis.ClusterOptions) {
			o.OnConnect = func(context.Context, *redis.Conn) error { return refusal }
		},
		"CredentialsProviderContext": func(o *redis.ClusterOptions) {
			o.CredentialsProviderContext = func(context.Context) (string, string, error) { return "", "", refusal }
		},
		"ClusterSlots": func(o *redis.ClusterOptions) {
			o.ClusterSlots = func(context.Context) ([]redis.ClusterSlot, error) { return nil, refusal }
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			f := newFixture(t, rig.Open, rig.Fake(t, 3), &redisbatch.Options{RetryBackoff: time.Millisecond}, option)
			results, err := f.PutMany(within(t, promptly), itemsOf(keysOf("key:", 10), 0))
			assert.ErrorIs(t, err, refusal)
			requireAll(t, redisbatch.Failed, results)
		})
	}
}

func TestOpenSpeaksTheChosenProtocol(t *testing.T) {
	cluster := rig.SharedReal(t)
	// RESP3 pairs each member with its score, and RESP2 lists them in turn.
	for protocol, want := range map[int]int{2: 2, 3: 1, 0: 1} {
		f := newFixture(t, rig.Open, cluster, nil, func(o *redis.ClusterOptions) { o.Protocol = protocol })
		results := f.do(redisbatch.Command("ZADD", "z", 1, "member"), redisbatch.Command("ZRANGE", "z", 0, -1, "WITHSCORES"))
		assert.Len(t, results[1].Reply.List(), want, "Protocol %d", protocol)
	}
}

// credentialStream is a StreamingCredentialsProvider that a test steers.
type credentialStream struct {
	mu        sync.Mutex
	current   auth.Credentials
	listeners map[*auth.CredentialsListener]bool
}

func streamOf(user, password string) *credentialStream {
	return &credentialStream{current: auth.NewBasicCredentials(user, password), listeners: map[*auth.CredentialsListener]bool{}}
}

func (s *credentialStream) Subscribe(listener auth.CredentialsListener) (auth.Credentials, auth.UnsubscribeFunc, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners[&listener] = true
	return s.current, func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.listeners, &listener)
		return nil
	}, nil
}

func (s *credentialStream) subscribers() []*auth.CredentialsListener {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.listeners))
}

func (s *credentialStream) publish(user, password string) {
	next := auth.NewBasicCredentials(user, password)
	s.mu.Lock()
	s.current = next
	s.mu.Unlock()
	for _, listener := range s.subscribers() {
		(*listener).OnNext(next)
	}
}

func TestOpenLogsInWithEveryKindOfCredentials(t *testing.T) {
	cluster := rig.SharedReal(t)
	static := addUser(t, cluster, "~open* "+documentedACL)
	for name, login := range map[string]tweak{
		"Username and Password": static,
		"CredentialsProvider": func(o *redis.ClusterOptions) {
			o.CredentialsProvider = func() (string, string) { return "app", "pw" }
		},
		"CredentialsProviderContext": func(o *redis.ClusterOptions) {
			o.CredentialsProviderContext = func(context.Context) (string, string, error) { return "app", "pw", nil }
		},
		"StreamingCredentialsProvider": func(o *redis.ClusterOptions) { o.StreamingCredentialsProvider = streamOf("app", "pw") },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, rig.Open, cluster, nil, login)
			f.store(keysOf("open:", 30)...)
			_, err := f.GetMany(t.Context(), []string{"closed"})
			assert.ErrorContains(t, err, "NOPERM", "the default user may read any key")
		})
	}
}

func TestOpenFollowsStreamingCredentials(t *testing.T) {
	cluster := rig.SharedReal(t)
	addUser(t, cluster, "~* "+documentedACL)
	stream := streamOf("app", "pw")
	f := newFixture(t, rig.Open, cluster, &redisbatch.Options{MaxAttempts: 1}, func(o *redis.ClusterOptions) { o.StreamingCredentialsProvider = stream })
	keys := keysOf("key:", 30)
	f.store(keys...)

	for node := range 3 {
		require.NoError(t, cluster.Admin(node).ACLSetUser(t.Context(), "next", strings.Fields("on >new ~* "+documentedACL)...).Err())
	}
	stream.publish("next", "new")
	addUser(t, cluster, "-@all") // connections that are logged in as the old user stay open, and are of no use
	f.store(keys...)
	f.requireHits(keys...)

	require.NoError(t, f.Close())
	assert.Empty(t, stream.subscribers())
}

func TestOpenFollowsACustomLayout(t *testing.T) {
	servers := []*miniredis.Miniredis{miniredis.RunT(t), miniredis.RunT(t)}
	f := fixtureOf(t, rig.Open, rig.Open.Cluster(t, nil, nil, func(o *redis.ClusterOptions) {
		o.ClusterSlots = func(context.Context) ([]redis.ClusterSlot, error) {
			return []redis.ClusterSlot{
				{End: 8191, Nodes: []redis.ClusterNode{{Addr: servers[0].Addr()}}},
				{Start: 8192, End: redisbatch.NumSlots - 1, Nodes: []redis.ClusterNode{{Addr: servers[1].Addr()}}},
			}, nil
		}
	}))
	keys := keysOf("key:", 100)
	f.store(keys...)
	f.requireHits(keys...)
	for _, key := range keys {
		assert.True(t, servers[redisbatch.Slot(key)/8192].Exists(key), key)
	}
}

func TestOpenKeepsToItsTimeouts(t *testing.T) {
	const timeout = 100 * time.Millisecond
	for name, c := range map[string]struct {
		option tweak
		ops    []redisbatch.Op
		want   []redisbatch.Status
	}{
		"ReadTimeout": {
			func(o *redis.ClusterOptions) { o.ReadTimeout, o.WriteTimeout = timeout, time.Minute },
			[]redisbatch.Op{redisbatch.Put("a", nil, 0), redisbatch.Get("b")}, []redisbatch.Status{redisbatch.Unknown, redisbatch.Failed},
		},
		"WriteTimeout": { // the server stops reading after the first command, and the last never leaves the process
			func(o *redis.ClusterOptions) { o.ReadTimeout, o.WriteTimeout = time.Minute, timeout },
			[]redisbatch.Op{redisbatch.Delete("a"), redisbatch.Put("b", make([]byte, 4<<20), 0), redisbatch.Delete("c")}, []redisbatch.Status{redisbatch.Unknown, redisbatch.Failed, redisbatch.Failed},
		},
		"DialTimeout": {
			func(o *redis.ClusterOptions) {
				o.DialTimeout = timeout
				o.Dialer = func(ctx context.Context, _, _ string) (net.Conn, error) {
					<-ctx.Done()
					return nil, ctx.Err()
				}
			},
			[]redisbatch.Op{redisbatch.Put("a", nil, 0)}, []redisbatch.Status{redisbatch.Failed},
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			stuck := startScripted(t, func([]string) string {
				<-t.Context().Done()
				return hangUp
			})
			f := newSingleFixture(t, rig.Open, stuck.addr, &redisbatch.Options{MaxAttempts: 1, MaxBytesPerPipeline: 64 << 20}, c.option)
			ctx, start := within(t, 2*promptly), time.Now()
			results, err := f.Do(ctx, c.ops)
			require.NoError(t, ctx.Err())
			assert.GreaterOrEqual(t, time.Since(start), timeout)
			assert.Equal(t, c.want, statuses(results))
			assert.True(t, redisbatch.Retryable(err), err)
		})
	}
}

func TestOpenRetiresConnectionsThatAreIdleOrOld(t *testing.T) {
	const limit = 100 * time.Millisecond
	for name, c := range map[string]struct {
		option  tweak
		pause   time.Duration // between calls
		retired bool
	}{
		"by default":               {func(*redis.ClusterOptions) {}, 2 * limit, false},
		"ConnMaxIdleTime":          {func(o *redis.ClusterOptions) { o.ConnMaxIdleTime = limit }, 2 * limit, true},
		"ConnMaxIdleTime, not yet": {func(o *redis.ClusterOptions) { o.ConnMaxIdleTime = time.Minute }, 2 * limit, false},
		"ConnMaxLifetime":          {func(o *redis.ClusterOptions) { o.ConnMaxLifetime = limit }, time.Millisecond, true},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var conns *rig.Connections
			cluster := rig.Fake(t, 1)
			callsOnly := func(o *redis.ClusterOptions) {
				o.ClusterSlots = allSlotsOn(func() string { return cluster.Addrs()[0] })
			}
			f := newFixture(t, rig.Open, cluster, &redisbatch.Options{MaxAttempts: 1}, c.option, callsOnly, watched(&conns))
			f.store("a")
			before := conns.Dialled()
			for start := time.Now(); time.Since(start) < 2*limit; {
				time.Sleep(c.pause)
				f.do(redisbatch.Put("a", nil, 0))
			}
			assert.Equal(t, c.retired, conns.Dialled() > before)
			f.awaitIdle() // A connection is closed in the background.
			assert.Equal(t, 1, conns.Open())
		})
	}
}

func TestOpenKeepsToMaxActiveConns(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		for _, limit := range []int{1, 3} {
			cluster := rig.Fake(t, 1)
			require.NoError(t, cluster.Delay(0, 2*time.Millisecond))
			var conns *rig.Connections
			var most atomic.Int32
			f := newFixture(t, rig.Open, cluster, &redisbatch.Options{MaxAttempts: 1}, watched(&conns), func(o *redis.ClusterOptions) {
				dial := o.Dialer
				o.MaxActiveConns = limit
				o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
					conn, err := dial(ctx, network, addr)
					if open := conns.Open(); open > limit {
						t.Errorf("%d connections with MaxActiveConns %d", open, limit)
					} else if open == limit {
						most.Store(int32(open))
					}
					return conn, err
				}
			})
			var callers sync.WaitGroup
			for caller := range 16 {
				callers.Go(func() {
					for range 10 {
						key := fmt.Sprint(caller)
						// Large and small reads and writes would each like a connection.
						keys := keysOf(key, []int{1, 200}[caller%2])
						_, err := f.Do(t.Context(), [][]redisbatch.Op{readsOf(keys), writesOf(keys, 1)}[caller/2%2])
						assert.NoError(t, err)
						time.Sleep(time.Duration(caller) * time.Millisecond)
					}
				})
			}
			callers.Wait()
			assert.EqualValues(t, limit, most.Load())
		}
	})
}

func TestOpenRefusesAServerThatItDoesNotTrust(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Primaries: 1, TLS: true})
	f := newFixture(t, rig.Open, cluster, nil, func(o *redis.ClusterOptions) { o.TLSConfig = &tls.Config{MinVersion: tls.VersionTLS12} })
	results, err := f.PutMany(t.Context(), itemsOf([]string{"a"}, 0))
	requireAll(t, redisbatch.Failed, results)
	assert.ErrorAs(t, err, new(*tls.CertificateVerificationError))
	assert.False(t, redisbatch.Retryable(err))
}

func TestOpenIgnoresPushesThatItDidNotAskFor(t *testing.T) {
	t.Run("scripted", func(t *testing.T) {
		const push = ">2\r\n$10\r\ninvalidate\r\n*1\r\n$1\r\na\r\n"
		forward := forwardTo(t, miniredis.RunT(t).Addr())
		server := startScripted(t, func(args []string) string { return push + forward(args) + push })
		f := newSingleFixture(t, rig.Open, server.addr, &redisbatch.Options{MaxAttempts: 1})
		keys := keysOf("key:", 10)
		for range 3 {
			f.store(keys...)
			f.requireHits(keys...)
			requireAll(t, redisbatch.OK, f.do(redisbatch.Delete(keys[0]), redisbatch.Expire(keys[1], time.Hour), redisbatch.GetWithTTL(keys[2])))
		}
	})
	t.Run("real", func(t *testing.T) {
		f := newFixture(t, rig.Open, rig.SharedReal(t), &redisbatch.Options{MaxAttempts: 1}, func(o *redis.ClusterOptions) {
			o.Protocol = 3
			o.OnConnect = func(ctx context.Context, conn *redis.Conn) error {
				return conn.Do(ctx, "client", "tracking", "on", "bcast").Err()
			}
		})
		checkAgainstModel(t, f.Client, rig.Seed(t), "", func(int) {})
	})
}

func TestOpenSurvivesACallbackThatPanics(t *testing.T) {
	for name, option := range map[string]func(*redis.ClusterOptions, *tripwire){
		"Dialer": func(o *redis.ClusterOptions, wire *tripwire) {
			o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
				wire.touch()
				return rig.Dial(ctx, network, addr)
			}
		},
		"OnConnect": func(o *redis.ClusterOptions, wire *tripwire) {
			o.OnConnect = func(context.Context, *redis.Conn) error {
				wire.touch()
				return nil
			}
		},
		"CredentialsProvider": func(o *redis.ClusterOptions, wire *tripwire) {
			o.CredentialsProvider = func() (string, string) {
				wire.touch()
				return "", ""
			}
		},
		"ClusterSlots": func(o *redis.ClusterOptions, wire *tripwire) {
			o.ClusterSlots = allSlotsOn(func() string {
				wire.touch()
				return o.Addrs[0]
			})
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var wire tripwire
			opts := &redisbatch.Options{RetryBackoff: time.Millisecond}
			checkPanic(t, newFixture(t, rig.Open, rig.Fake(t, 1), opts, func(o *redis.ClusterOptions) { option(o, &wire) }), &wire)
		})
	}
}

func TestAConnThatPanicsOnTheCallerStrandsNoOtherNodesPipeline(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		var wire tripwire
		f := newFixture(t, rig.Open, rig.Fake(t, 3), nil, func(o *redis.ClusterOptions) {
			o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := rig.Dial(ctx, network, addr)
				if err != nil {
					return nil, err
				}
				return faultnet.Tap{Read: func(conn net.Conn, p []byte) (int, error) {
					wire.touch()
					return conn.Read(p)
				}}.OnSocket(conn), nil
			}
			o.MaxActiveConns = 1 // so that a stranded pipeline would close its node
		})
		f.store(keysOf("other:", 30)...) // on an idle connection, a lone caller does its own I/O
		awaitNoGoroutines(t)
		checkPanic(t, f, &wire)
	})
}

func TestCloseEndsCallsConnectionsAndGoroutines(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		var conns *rig.Connections
		f := newFixture(t, rig.Open, cluster, nil, watched(&conns))
		sick := rig.KeysOn(cluster, 0, 2, "key:")
		f.store(append(keysOf("key:", 30), sick...)...)
		require.NoError(t, cluster.Freeze(0))
		done := make(chan []redisbatch.Result)
		go func() {
			results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Put(sick[0], nil, 0), redisbatch.Get(sick[1])})
			done <- results
		}()
		time.Sleep(3 * settleTime) // by now a probe hangs in its handshake too

		start := time.Now()
		require.NoError(t, f.Close())
		results := <-done
		assert.Equal(t, []redisbatch.Status{redisbatch.Unknown, redisbatch.Failed}, statuses(results))
		for _, result := range results {
			assert.ErrorIs(t, result.Err, redis.ErrClosed)
		}
		awaitNoGoroutines(t)
		assert.Zero(t, conns.Open())
		assert.Less(t, time.Since(start), promptly)

		dialled := conns.Dialled()
		results, err := f.GetMany(t.Context(), keysOf("key:", 30))
		assert.ErrorIs(t, err, redis.ErrClosed)
		requireAll(t, redisbatch.Failed, results)
		assert.NoError(t, f.Close(), "a second time")
		assert.Equal(t, dialled, conns.Dialled())
	})
}

func TestCloseMayComeAtAnyMoment(t *testing.T) {
	cluster := clustertest.Run(t, 3)
	random := rand.New(rand.NewPCG(rig.Seed(t), 0))
	for range 30 {
		f := newFixture(t, rig.Open, cluster, nil)
		var callers sync.WaitGroup
		for range 4 {
			callers.Go(func() {
				var err error
				for err == nil {
					_, err = f.PutMany(t.Context(), itemsOf(keysOf("key:", 10), 0))
				}
				assert.ErrorIs(t, err, redis.ErrClosed)
			})
		}
		time.Sleep(time.Duration(random.IntN(5000)) * time.Microsecond)
		require.NoError(t, f.Close())
		callers.Wait()
	}
	awaitNoGoroutines(t)
}

func TestOpenStartsBesideAFrozenSeed(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		keys := slices.Concat(rig.KeysOn(cluster, 1, 5, "key:"), rig.KeysOn(cluster, 2, 5, "key:"))
		newFixture(t, rig.Open, cluster, nil).store(keys...)
		require.NoError(t, cluster.Freeze(0))
		for turn := range 9 {
			f := newFixture(t, rig.Open, cluster, nil, func(o *redis.ClusterOptions) {
				o.Addrs = slices.Concat(o.Addrs[turn%3:], o.Addrs[:turn%3])
			})
			results, err := f.GetMany(within(t, promptly/2), keys)
			require.NoError(t, err)
			requireValues(t, keys, results)
		}
	})
}

// atSeedHost returns addr with the seed's name for its host.
func atSeedHost(addr string) string {
	_, port, _ := net.SplitHostPort(addr)
	return net.JoinHostPort("seed.invalid", port)
}

func TestOpenFindsAClusterThatHasMovedBehindItsSeed(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		clusters := []*clustertest.Cluster{rig.Fake(t, 3), rig.Fake(t, 3)}
		keys := keysOf("key:", 30)
		newFixture(t, rig.Open, clusters[1], nil).store(keys...)
		var current atomic.Int32
		faults := faultnet.Dialer{Base: rig.Dial}
		const seed = "seed.invalid:1"
		f := newFixture(t, rig.Open, clusters[0], nil, func(o *redis.ClusterOptions) {
			o.Addrs = []string{seed}
			o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
				if addr == seed {
					addr = clusters[current.Load()].Addrs()[0]
				}
				return faults.Dial(ctx, network, strings.Replace(addr, "seed.invalid", "127.0.0.1", 1))
			}
		})
		f.store(keys...)

		current.Store(1)
		for _, addr := range clusters[0].Addrs() {
			faults.DropPackets(addr)
		}
		for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
			results, err := f.GetMany(within(t, deadline), keys)
			require.Less(t, time.Since(start), 10*time.Second, err) // a silent cluster is not given up at once
			if err == nil {
				requireValues(t, keys, results)
				t.Logf("served after %v", time.Since(start))
				break
			}
		}
	})
}

func TestOpenReachesNodesThatAnnounceLoopbackAtTheSeedsHost(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		reachable := map[string]string{}
		for _, addr := range cluster.Addrs() {
			reachable[atSeedHost(addr)] = addr
		}
		f := newFixture(t, rig.Open, cluster, &redisbatch.Options{MaxAttempts: 1}, func(o *redis.ClusterOptions) {
			o.Addrs, o.Dialer = []string{atSeedHost(o.Addrs[0])}, dialOnly(reachable)
		})
		f.store(keysOf("key:", 30)...)
		checkMidMigration(t, f, (cluster.NodeOf("t")+1)%3)
	})
}

func TestOpenDialsAgainWhenAnAddressLeadsToAnotherServer(t *testing.T) {
	const name = "primary.invalid:1"
	for code, refusal := range map[string]string{
		"READONLY": "-READONLY You can't write against a read only replica.\r\n",
		"MOVED":    fmt.Sprintf("-MOVED %d %s\r\n", redisbatch.Slot("after"), name),
	} {
		runInBubble(t, code, func(t *testing.T) {
			var replaced atomic.Bool
			successor := startMiniredis(t)
			old := startScripted(t, func(args []string) string {
				switch {
				case replaced.Load():
					return refusal
				case args[0] == "set":
					return "+OK\r\n"
				}
				time.Sleep(20 * time.Millisecond) // so that a write meanwhile needs a second connection
				return misses(args)
			})
			f := fixtureOf(t, rig.Open, rig.Open.Cluster(t, []string{name}, &redisbatch.Options{RetryBackoff: time.Millisecond}, func(o *redis.ClusterOptions) {
				if code == "MOVED" {
					o.ClusterSlots = allSlotsOn(func() string { return name })
				}
				o.Dialer = func(ctx context.Context, network, _ string) (net.Conn, error) { // as a DNS name would lead to it
					if replaced.Load() {
						return rig.Dial(ctx, network, successor.addr)
					}
					return rig.Dial(ctx, network, old.addr)
				}
			}))
			var reader sync.WaitGroup
			reader.Go(func() { _, _ = f.GetMany(t.Context(), []string{"before"}) })
			f.store("before")
			reader.Wait()

			replaced.Store(true)
			requireAll(t, redisbatch.OK, f.do(redisbatch.Put("after", nil, 0)))
			assert.True(t, successor.Exists("after"))
		})
	}
}

func TestOpenTakesAHandshakeThatIsLongerThanReadTimeout(t *testing.T) {
	const timeout = 200 * time.Millisecond
	for name, option := range map[string]tweak{
		"slow credentials": func(o *redis.ClusterOptions) {
			o.CredentialsProvider = func() (string, string) {
				time.Sleep(2 * timeout)
				return "", ""
			}
		},
		"many round trips": func(o *redis.ClusterOptions) {
			o.OnConnect = func(ctx context.Context, conn *redis.Conn) (err error) {
				for start := time.Now(); err == nil && time.Since(start) < 2*timeout; time.Sleep(timeout / 10) {
					err = conn.Ping(ctx).Err()
				}
				return err
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachWayInBubble(t, func(t *testing.T, way rig.Way) {
				f := newFixture(t, way, rig.Fake(t, 1), nil, option, func(o *redis.ClusterOptions) { o.ReadTimeout = timeout })
				requireAll(t, redisbatch.OK, f.do(redisbatch.Put("a", nil, 0)))
			})
		})
	}
}

func TestOpenGivesUpASilentHandshakeAfterReadTimeout(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		server := startScripted(t, misses)
		defer server.freeze()()
		f := newSingleFixture(t, rig.Open, server.addr, &redisbatch.Options{MaxAttempts: 1}, func(o *redis.ClusterOptions) {
			o.ReadTimeout = 100 * time.Millisecond
		})
		results, err := f.PutMany(within(t, promptly), itemsOf([]string{"a"}, 0))
		assert.ErrorContains(t, err, "did not answer the handshake")
		requireAll(t, redisbatch.Failed, results)
	})
}

func TestCloseEndsThePauseBeforeAnotherAttempt(t *testing.T) {
	for name, option := range map[string]tweak{
		"of an item":        func(*redis.ClusterOptions) {},
		"to load the slots": func(o *redis.ClusterOptions) { o.Dialer = dialOnly(nil) },
	} {
		runInBubble(t, name, func(t *testing.T) {
			loading := startScripted(t, always("-LOADING Redis is loading the dataset in memory\r\n"))
			f := newSingleFixture(t, rig.Open, loading.addr, &redisbatch.Options{RetryBackoff: time.Minute}, option)
			time.AfterFunc(settleTime, func() { _ = f.Close() })
			results, err := f.PutMany(within(t, promptly), itemsOf([]string{"a"}, 0))
			assert.ErrorIs(t, err, redis.ErrClosed)
			requireAll(t, redisbatch.Failed, results)
		})
	}
}
