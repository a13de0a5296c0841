package behaviour

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestHooksDescribeACall(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		var (
			started   redisbatch.CallStartInfo
			exchanges []redisbatch.ExchangeInfo
			ended     redisbatch.CallEndInfo
		)
		cluster := rig.Fake(t, 3)
		f := newFixture(t, way, cluster, &redisbatch.Options{Hooks: redisbatch.Hooks{
			CallStart: func(ctx context.Context, info redisbatch.CallStartInfo) context.Context {
				started, exchanges = info, nil
				return context.WithValue(ctx, contextKey{}, "span")
			},
			Exchange: func(ctx context.Context, info redisbatch.ExchangeInfo) {
				assert.Equal(t, "span", ctx.Value(contextKey{}))
				exchanges = append(exchanges, info)
			},
			CallEnd: func(ctx context.Context, info redisbatch.CallEndInfo) {
				assert.Equal(t, "span", ctx.Value(contextKey{}))
				ended = info
			},
		}})
		f.do(redisbatch.Put("{t}a", []byte("12345"), 0), redisbatch.Put("{t}c", nil, 0))
		require.NoError(t, cluster.Delay(cluster.NodeOf("t"), 5*time.Millisecond))

		start := time.Now()
		_, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Get("{t}a"), redisbatch.Get("{t}b"), redisbatch.PutIfAbsent("{t}c", []byte("123"), 0), {}})

		assert.Equal(t, redisbatch.CallStartInfo{Method: "Do", Items: 4}, started)
		require.Len(t, exchanges, 1)
		exchange := exchanges[0]
		assert.True(t, slices.IsSorted([]time.Duration{1, exchange.QueueWait, exchange.Duration - 5*time.Millisecond, ended.Duration, time.Since(start)}))
		assert.WithinRange(t, exchange.Start, start, time.Now())
		assert.Equal(t, redisbatch.ExchangeInfo{
			Addr: f.addr(cluster.NodeOf("t")), Attempt: 1, Items: 3, Commands: 2, Statuses: redisbatch.StatusCounts{OK: 1, NotFound: 1, Conflict: 1},
			Peer: exchange.Peer, Start: exchange.Start, QueueWait: exchange.QueueWait, Duration: exchange.Duration,
		}, exchange)
		assert.Equal(t, redisbatch.CallEndInfo{
			Method: "Do", Items: 4, Statuses: redisbatch.StatusCounts{OK: 1, NotFound: 1, Conflict: 1, Failed: 1},
			BytesSent: 3*4 + 3, BytesReceived: 5, Duration: ended.Duration, Err: err,
		}, ended)
	})
}

func TestHooksSeeRetriesAndAbandonedExchanges(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		var log exchangeLog
		cluster := rig.Fake(t, 3)
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{RetryBackoff: time.Millisecond, Hooks: log.hooks()})
		keys := rig.KeysOn(cluster, 0, 5, "key:")
		f.store(keys...)
		log.take()

		f.net.CutAfterRead(f.addr(0), midReply)
		f.requireHits(keys...)
		exchanges := log.take()
		require.Len(t, exchanges, 2)
		assert.Error(t, exchanges[0].Err)
		assert.Equal(t, [3]int{1, 5, 0}, [3]int{exchanges[0].Attempt, exchanges[0].Retries, exchanges[0].Statuses.OK})
		assert.Equal(t, [3]int{2, 0, 5}, [3]int{exchanges[1].Attempt, exchanges[1].Retries, exchanges[1].Statuses.OK})

		require.NoError(t, cluster.Freeze(0))
		_, err := f.DeleteMany(within(t, deadline), keys)
		require.Error(t, err)
		exchanges = log.take()
		require.Len(t, exchanges, 1)
		assert.ErrorIs(t, exchanges[0].Err, context.DeadlineExceeded)
		assert.Equal(t, redisbatch.StatusCounts{Unknown: 5}, exchanges[0].Statuses)
	})
}

func TestAnExchangeNamesItsCommandAndPeer(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		var log exchangeLog
		const name = "server.invalid:1"
		server := startScripted(t, forwardTo(t, startMiniredis(t).addr))
		f := newSingleFixture(t, way, name, &redisbatch.Options{Hooks: log.hooks()}, func(o *redis.ClusterOptions) {
			o.Dialer = dialOnly(map[string]string{name: server.addr})
		})
		for want, ops := range map[string][]redisbatch.Op{
			"GET":    {redisbatch.Get("a")},
			"MGET":   {redisbatch.Get("a"), redisbatch.Get("b")},
			"SET":    {redisbatch.Put("a", nil, time.Hour), redisbatch.PutIfAbsent("b", nil, 0)},
			"STRLEN": {redisbatch.Command("strlen", "a"), redisbatch.Command("STRLEN", "b")},
			"":       {redisbatch.Put("a", nil, 0), redisbatch.Delete("b")},
		} {
			f.do(ops...)
			exchanges := log.take()
			require.Len(t, exchanges, 1)
			assert.Equal(t, want, exchanges[0].Command)
			assert.Equal(t, name, exchanges[0].Addr)
			assert.Equal(t, map[rig.Way]string{rig.Open: server.addr}[way], exchanges[0].Peer)
			assert.Zero(t, exchanges[0].DB)
		}
	})
}

func TestNewReportsTheDatabaseOfAnExchange(t *testing.T) {
	var log exchangeLog
	server := miniredis.RunT(t)
	borrow(t, redis.NewClient(&redis.Options{Addr: server.Addr(), DB: 3}), &redisbatch.Options{Hooks: log.hooks()}).store("a")
	assert.Equal(t, 3, log.take()[0].DB)
	assert.True(t, server.DB(3).Exists("a"))
}

func TestJoinedHooksAllRunAndKeepTheirContexts(t *testing.T) {
	type mark string
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		var events []string
		named := func(name mark) redisbatch.Hooks {
			note := func(ctx context.Context, event string) {
				events = append(events, fmt.Sprint(event, " ", ctx.Value(name)))
			}
			return redisbatch.Hooks{
				CallStart: func(ctx context.Context, _ redisbatch.CallStartInfo) context.Context {
					ctx = context.WithValue(ctx, name, name)
					note(ctx, "start")
					return ctx
				},
				Exchange: func(ctx context.Context, _ redisbatch.ExchangeInfo) { note(ctx, "exchange") },
				CallEnd:  func(ctx context.Context, _ redisbatch.CallEndInfo) { note(ctx, "end") },
			}
		}
		careless := redisbatch.Hooks{CallStart: func(context.Context, redisbatch.CallStartInfo) context.Context { return nil }}
		hooks := []redisbatch.Hooks{named("a"), {}, careless, named("b")}
		joined := redisbatch.JoinHooks(hooks...)
		clear(hooks)
		newFixture(t, way, rig.Fake(t, 1), &redisbatch.Options{Hooks: joined}).do(redisbatch.Get("key"))
		assert.Equal(t, []string{"start a", "start b", "exchange a", "exchange b", "end b", "end a"}, events)
	})
	assert.Zero(t, redisbatch.JoinHooks(redisbatch.Hooks{}, redisbatch.Hooks{}), "a hook that nobody set still costs nothing")
}

func TestAPanicInTheClientsHooksLeavesItUsable(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		var wire tripwire
		for name, hooks := range map[string]redisbatch.Hooks{
			"CallStart": {CallStart: func(ctx context.Context, _ redisbatch.CallStartInfo) context.Context {
				wire.touch()
				return ctx
			}},
			"Exchange": {Exchange: func(context.Context, redisbatch.ExchangeInfo) { wire.touch() }},
			"CallEnd":  {CallEnd: func(context.Context, redisbatch.CallEndInfo) { wire.touch() }},
		} {
			runInBubble(t, name, func(t *testing.T) {
				wire.trips.Store(0)
				f := newFixture(t, way, rig.Fake(t, 3), &redisbatch.Options{Hooks: hooks})
				f.store(keysOf("warm:", 30)...)
				checkPanic(t, f, &wire)
				awaitNoGoroutines(t)
			})
		}
	})
}
