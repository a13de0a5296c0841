package behaviour

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// settleTime lets a new goroutine's call get as far as it can, in virtual time.
const settleTime = 100 * time.Millisecond

// putOneByOne starts a call for each key, and returns a func that waits for them
// to succeed. They start apart, so that they take every free pipeline.
func putOneByOne(ctx context.Context, f *fixture, keys []string) (wait func()) {
	var callers sync.WaitGroup
	for _, key := range keys {
		callers.Go(func() {
			_, err := f.PutMany(ctx, itemsOf([]string{key}, 0))
			assert.NoError(f.t, err)
		})
		time.Sleep(5 * time.Millisecond)
	}
	time.Sleep(settleTime)
	return callers.Wait
}

// putAndLeave starts a call, and returns a func that cancels it.
func putAndLeave(ctx context.Context, f *fixture, key string) (leave func() []redisbatch.Result) {
	ctx, cancel := context.WithCancel(ctx)
	left := make(chan []redisbatch.Result, 1)
	go func() {
		results, _ := f.PutMany(ctx, []redisbatch.Item{{Key: key}})
		left <- results
	}()
	time.Sleep(settleTime)
	return func() []redisbatch.Result {
		cancel()
		return <-left
	}
}

// delayFar makes the reply for the key "far" late. A Client that stores it first
// takes the node for a distant one, so a short freeze leaves its window open and
// what has queued up leaves in one pipeline.
func delayFar(args []string) {
	if args[1] == "far" {
		time.Sleep(6 * settleTime)
	}
}

func TestQueuedCallsShareAPipelineAndOneMayLeaveTheQueue(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		server := startScripted(t, func(args []string) string {
			assert.NotContains(t, args, "never")
			delayFar(args)
			return "+OK\r\n"
		})
		// With New, a far node gets as many pipelines as the pool allows, and its default size depends on the machine.
		f := newSingleFixture(t, way, server.addr, nil, func(o *redis.ClusterOptions) { o.PoolSize = 6 })
		f.store(map[rig.Way]string{rig.Open: "near", rig.New: "far"}[way]) // Open queues nothing for a far node until it is silent.
		resume := server.freeze()
		wait := putOneByOne(t.Context(), f, keysOf("key:", 40))
		assert.Equal(t, []redisbatch.Status{redisbatch.Failed}, statuses(putAndLeave(t.Context(), f, "never")()))
		resume()
		wait()
		assert.Less(t, server.pipelines.Load(), int32(20))
	})
}

func TestSmallCallsDoNotWaitBehindLargeOnes(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		held, release := context.WithCancel(t.Context())
		defer release()
		f := newSingleFixture(t, way, startScripted(t, func(args []string) string {
			if strings.HasPrefix(args[1], "large:") {
				<-held.Done()
			}
			return misses(args)
		}).addr, nil)
		var callers sync.WaitGroup
		for range 20 {
			callers.Go(func() {
				_, err := f.GetMany(t.Context(), keysOf("large:", 1000))
				assert.NoError(t, err)
			})
		}
		time.Sleep(settleTime)

		_, err := f.GetMany(within(t, promptly), keysOf("small:", 16))
		assert.NoError(t, err)
		release()
		callers.Wait()
	})
}

func TestConcurrentCallersGetTheirOwnAnswers(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		seed := rig.Seed(t)
		var callers sync.WaitGroup
		for caller := range uint64(8) {
			callers.Go(func() {
				t.Run(fmt.Sprint(caller), func(t *testing.T) {
					checkAgainstModel(t, f.Client, seed+caller, fmt.Sprint(caller, ":"), func(int) {})
				})
			})
		}
		callers.Wait()
	})
}

// startWithSlowKeys starts a server that holds back the reply for a key that
// begins with "slow" until hurry is called or t ends.
func startWithSlowKeys(t *testing.T) (server *scripted, hurry func()) {
	t.Helper()
	slow, hurry := context.WithCancel(t.Context())
	return startScripted(t, func(args []string) string {
		delayFar(args)
		if strings.HasPrefix(args[1], "slow") {
			<-slow.Done()
		}
		return "+OK\r\n"
	}), hurry
}

func TestACallReturnsWhileTheRestOfItsPipelineIsSlow(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		server, hurry := startWithSlowKeys(t)
		f := newSingleFixture(t, way, server.addr, nil)
		f.store("far")
		resume := server.freeze()
		// These two queue up behind the others, and then leave in one pipeline.
		waitForOthers := putOneByOne(t.Context(), f, keysOf("other:", 20))
		waitForFast := putOneByOne(within(t, 2*promptly), f, []string{"fast"})
		waitForSlow := putOneByOne(t.Context(), f, []string{"slow"})
		start := time.Now()
		resume()
		waitForOthers()
		waitForFast()
		assert.Less(t, time.Since(start), promptly)
		hurry()
		waitForSlow()
	})
}

func TestAReplyCountsWhileTheRestOfItsCallIsSlow(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		server, _ := startWithSlowKeys(t)
		f := newSingleFixture(t, way, server.addr, nil)
		f.store("warm")
		results, _ := f.Do(within(t, deadline), []redisbatch.Op{redisbatch.PutIfAbsent("fast", nil, 0), redisbatch.PutIfAbsent("slow", nil, 0)})
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Unknown}, statuses(results))
	})
}
