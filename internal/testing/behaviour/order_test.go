package behaviour

import (
	"bytes"
	"fmt"
	"net"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

const (
	loadingReply = "LOADING Redis is loading the dataset in memory"
	fullReply    = "OOM command not allowed when used memory > 'maxmemory'."
)

func leaderboard(key string, n int) []redisbatch.Op {
	ops := make([]redisbatch.Op, n)
	for i := range ops {
		ops[i] = redisbatch.Command("ZINCRBY", key, 1, "player")
	}
	return ops
}

func requireCounts(t *testing.T, results []redisbatch.Result) {
	t.Helper()
	for i, result := range results {
		require.Equal(t, strconv.Itoa(i+1), string(result.Reply.Bytes()))
	}
}

func TestAThousandWritesToOneKeyTakeOneRoundTrip(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		f.do(leaderboard("{board}warm", 1000)...)
		f.net.SetLatency(f.addr(f.cluster.NodeOf("board")), time.Millisecond)
		start := time.Now()
		results, err := f.Do(within(t, deadline), leaderboard("board", 1000))
		require.NoError(t, err)
		assert.Less(t, time.Since(start), 2*time.Millisecond)
		requireCounts(t, results)
	})
}

func TestRepeatsTakeOneExchangeWithEachNode(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{Hooks: log.hooks()})
		requireCounts(t, f.do(leaderboard("board", 1000)...))
		assert.Len(t, log.take(), 1)

		// Puts and gets that share a slot would be an MSET and an MGET, were they not repeats.
		var ops []redisbatch.Op
		for round := range 3 {
			for _, key := range append(keysOf("{tag}", 50), keysOf("key", 50)...) {
				ops = append(ops, redisbatch.Put(key, fmt.Append(nil, round), 0), redisbatch.Get(key))
			}
		}
		results := f.do(ops...)
		for i := 1; i < len(results); i += 2 {
			require.Equal(t, strconv.Itoa(i/200), string(results[i].Value))
		}
		assert.Len(t, log.take(), 3)
	})
}

func TestRepeatsThatOverflowAPipelineStillLeaveTogether(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: 10, Hooks: log.hooks()})
		var ops []redisbatch.Op
		for range 3 {
			for _, key := range keysOf("{tag}", 12) {
				ops = append(ops, redisbatch.Increment(key, 1, 0))
			}
		}
		require.NoError(t, cluster.Delay(cluster.NodeOf("tag"), time.Millisecond))
		for i, result := range f.do(ops...) {
			require.Equal(t, strconv.Itoa(1+i/12), string(result.Reply.Bytes()))
		}
		exchanges := log.take()
		require.Len(t, exchanges, 3)
		for _, exchange := range exchanges {
			assert.Equal(t, 12, exchange.Items, "no key's ops are split")
			assert.Equal(t, exchanges[0].Start, exchange.Start)
		}
	})
}

// With New, any batch can wait a round trip for a free pipeline, which would hide the count.
func TestRepeatsTakeNoMoreRoundTripsThanDistinctKeys(t *testing.T) {
	const distance = 10 * time.Millisecond
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		f := newFaultyFixture(t, rig.Open, cluster, &redisbatch.Options{MaxKeysPerPipeline: 10, MaxBytesPerPipeline: 10_000})
		f.net.SetLatency(f.addr(cluster.NodeOf("t")), distance)
		roundTrips := func(n, keys, size int) int {
			ops := make([]redisbatch.Op, n)
			for i := range ops {
				ops[i] = redisbatch.Put(fmt.Sprint("{t}", i%keys), make([]byte, size), 0)
			}
			f.do(ops...) // This makes the connections that the call needs.
			start := time.Now()
			requireAll(t, redisbatch.OK, f.do(ops...))
			return int(time.Since(start) / distance)
		}
		for _, size := range []int{1, 3000} {
			for _, n := range []int{11, 12, 36, 40, 41, 200} {
				distinct := roundTrips(n, n, size)
				for _, keys := range []int{1, 2, 6} {
					assert.LessOrEqual(t, roundTrips(n, keys, size), distinct, "%d puts of %d bytes on %d keys", n, size, keys)
				}
			}
		}
	})
}

// A faultPoint lets commands through one at a time, and runs a fault just before
// a chosen one of those on a journal. It needs virtual time.
type faultPoint struct {
	left  atomic.Int32
	fault func()
}

func (w *faultPoint) tweak(o *redis.ClusterOptions) {
	o.Dialer = faultnet.Tap{Write: w.write}.Around(o.Dialer)
}

func (w *faultPoint) write(conn net.Conn, request []byte) (written int, err error) {
	for written < len(request) && err == nil {
		command := request[written:]
		if end := bytes.Index(command, []byte("\r\n*")); end >= 0 {
			command = command[:end+2]
		}
		if bytes.Contains(command, []byte("journal")) && w.left.Add(-1) == -1 {
			time.Sleep(time.Microsecond) // the node runs what it has been sent
			w.fault()
		}
		var n int
		n, err = conn.Write(command)
		written += n
	}
	return written, err
}

// journalOps appends its own index to the list at key with each w in pattern, and
// reads the list's length with each r.
func journalOps(key, pattern string) []redisbatch.Op {
	ops := make([]redisbatch.Op, len(pattern))
	for i := range ops {
		if ops[i] = redisbatch.Command("LLEN", key); pattern[i] == 'w' {
			ops[i] = redisbatch.Command("RPUSH", key, i)
		}
	}
	return ops
}

// requireTrueJournal holds the results of journalOps against the list, which began with one entry.
func requireTrueJournal(t *testing.T, f *fixture, key, pattern string, results []redisbatch.Result) {
	t.Helper()
	list, err := f.rdb.LRange(t.Context(), key, 1, -1).Result()
	require.NoError(t, err)
	story := fmt.Sprintf("%s: %v left %v", key, statuses(results), list)
	length := 1
	for i, result := range results {
		ran := len(list) > 0 && list[0] == strconv.Itoa(i)
		if ran {
			list, length = list[1:], length+1
		}
		switch result.Status {
		case redisbatch.OK:
			require.Equal(t, pattern[i] == 'w', ran, "op %d of %s", i, story)
			require.Equal(t, strconv.Itoa(length), string(result.Reply.Bytes()), "op %d of %s", i, story)
		case redisbatch.Failed:
			require.False(t, ran, "op %d of %s", i, story)
			require.True(t, redisbatch.Retryable(result.Err), "op %d of %s: %v", i, story, result.Err)
		default:
			require.Equal(t, "Unknown w", fmt.Sprint(result.Status, " ", pattern[i:i+1]), "op %d of %s", i, story)
		}
	}
	require.Empty(t, list, "out of order or twice in %s", story)
}

func TestAKeysOpsStayInOrderWhereverAFaultStrikes(t *testing.T) {
	const pattern = "wrwwrrwrwwwr" // three pipelines
	type scene struct {
		*fixture
		fake       *clustertest.Cluster
		key        string
		node, next int
	}
	refuse := func(n int, reply string) func(scene) error {
		return func(s scene) error { return s.fake.Refuse(s.node, n, reply) }
	}
	for name, fault := range map[string]struct {
		strike    func(scene) error
		invisible bool
	}{
		"MOVED": {func(s scene) error { return s.fake.MoveSlot(redisbatch.Slot(s.key), s.next) }, true},
		"ASK": {func(s scene) error {
			if err := s.fake.BeginMigration(redisbatch.Slot(s.key), s.next); err != nil {
				return err
			}
			return s.fake.MigrateKeys(s.key)
		}, true},
		"LOADING once":     {strike: refuse(1, loadingReply)},
		"LOADING 3 times":  {strike: refuse(3, loadingReply)},
		"full once":        {strike: refuse(1, fullReply)},
		"full for a while": {strike: refuse(9, fullReply)},
		"a lost reply":     {strike: func(s scene) error { return s.fake.LoseReplies(s.node, 1) }},
		"a cut reply":      {strike: func(s scene) error { s.net.CutAfterRead(s.addr(s.node), 2); return nil }},
		"a cut request":    {strike: func(s scene) error { s.net.CutAfterWrite(s.addr(s.node), 9); return nil }},
	} {
		t.Run(name, func(t *testing.T) {
			rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
				var wire faultPoint
				f := newFaultyFixture(t, way, cluster, nil)
				client := way.On(t, cluster, &redisbatch.Options{MaxKeysPerPipeline: 1}, rig.Via(f.net.Dial), wire.tweak)
				failures := 0
				for at := range len(pattern) {
					s := scene{fixture: f, fake: cluster, key: fmt.Sprint("journal", at)}
					s.node = cluster.NodeOf(s.key)
					s.next = (s.node + 1) % 3
					require.NoError(t, f.rdb.RPush(t.Context(), s.key, "first").Err())
					wire.fault = func() { assert.NoError(t, fault.strike(s)) }
					wire.left.Store(int32(at))

					results, err := client.Do(t.Context(), journalOps(s.key, pattern))
					require.Negative(t, wire.left.Load(), "the fault must strike")
					require.NoError(t, cluster.Refuse(s.node, 0, fullReply))
					requireTrueJournal(t, f, s.key, pattern, results)
					if err != nil {
						require.False(t, fault.invisible, "at %d: %v", at, err)
						failures++
					}
				}
				assert.Equal(t, fault.invisible, failures == 0)
			})
		})
	}
}

func TestARefusedOpIsSentAgainUnlessAWriteOvertookIt(t *testing.T) {
	const ok, failed = redisbatch.OK, redisbatch.Failed
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFixture(t, way, cluster, nil)
		for n, test := range []struct {
			pattern  string
			refusals int
			want     []redisbatch.Status
		}{
			{"wrr", 1, []redisbatch.Status{ok, ok, ok}},
			{"wwr", 2, []redisbatch.Status{ok, ok, ok}},
			{"wrw", 1, []redisbatch.Status{failed, ok, ok}},
			{"rwr", 1, []redisbatch.Status{failed, ok, ok}},
			{"wr", 3, []redisbatch.Status{failed, ok}},
		} {
			key := fmt.Sprint("journal", n)
			f.do(redisbatch.Command("RPUSH", key, "first"))
			require.NoError(t, cluster.Refuse(cluster.NodeOf(key), test.refusals, loadingReply))
			results, _ := f.Do(t.Context(), journalOps(key, test.pattern))
			require.Equal(t, test.want, statuses(results), test.pattern)
			requireTrueJournal(t, f, key, test.pattern, results)
			if results[0].Status == failed {
				assert.True(t, redis.IsLoadingError(results[0].Err), results[0].Err)
			}
		}

		// The push meets the string only because the delete was refused.
		f.store("queue")
		require.NoError(t, cluster.Refuse(cluster.NodeOf("queue"), 1, loadingReply))
		requireAll(t, ok, f.do(redisbatch.Delete("queue"), redisbatch.Command("RPUSH", "queue", 1)))
	})
}

func TestALostReplyFailsTheKeysUnsentOpsAndNoOthers(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: 1, MaxParallelism: 1})
		require.NotEqual(t, cluster.NodeOf("journal"), cluster.NodeOf("b"))
		f.do(redisbatch.Command("RPUSH", "journal", "first"))
		require.NoError(t, cluster.LoseReplies(cluster.NodeOf("journal"), 1))
		results, _ := f.Do(t.Context(), append(journalOps("journal", "wrwrwr"), journalOps("b", "ww")...))
		require.Equal(t, "[Unknown Failed Unknown Failed Failed Failed OK OK]", fmt.Sprintf("%v", statuses(results)))
		assert.ErrorContains(t, results[4].Err, "an earlier write to the key has an unknown outcome")
		requireTrueJournal(t, f, "journal", "wrwrwr", results[:6])
	})
}

func TestADeadNodeFailsALongSequenceAtOnce(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: 2, Hooks: log.hooks()})
		require.NoError(t, cluster.Stop(cluster.NodeOf("board")))
		results, _ := f.Do(t.Context(), leaderboard("board", 100))
		requireAll(t, redisbatch.Failed, results)
		assert.Len(t, log.take(), 2, "one exchange for each attempt")
	})
}
