package redisbatch

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/rig"
)

// A jam holds pipelines in a go-redis hook, on a cluster of one node.
type jam struct {
	*fixture
	held    atomic.Int32
	release chan struct{} // one pipeline for each send, and all once closed
	callers sync.WaitGroup
}

// newJam holds the pipelines that holds picks.
func newJam(t *testing.T, holds func(cmds []redis.Cmder) bool) *jam {
	j := &jam{fixture: newFixture(t, clustertest.Run(t, 1), nil), release: make(chan struct{})}
	j.hookNodes(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
		if holds(cmds) {
			j.held.Add(1)
			<-j.release
		}
		if cmds[0].(*command).chunk != cmds[len(cmds)-1].(*command).chunk {
			assert.Nil(t, ctx.Value(contextKey{}), "a shared pipeline has no caller's context")
		}
		return next(ctx, cmds)
	})
	return j
}

func (j *jam) await(condition func() bool) {
	j.t.Helper()
	require.Eventually(j.t, condition, promptly, time.Millisecond)
}

// fillLanes keeps every lane of one size busy with a read of keys.
func (j *jam) fillLanes(keys []string) {
	for lane := range int32(maxLanes) {
		j.callers.Go(func() {
			_, err := j.GetMany(j.t.Context(), keys)
			assert.NoError(j.t, err)
		})
		j.await(func() bool { return j.held.Load() == lane+1 })
	}
}

func (j *jam) queued() int {
	l := &j.topology.owners[0].Load().small
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.queue)
}

func TestQueuedCallsShareAPipelineAndOneMayLeaveIt(t *testing.T) {
	j := newJam(t, func([]redis.Cmder) bool { return true })
	j.fillLanes([]string{"filler"})

	keys := keysOf("key:", 20)
	leaving, leave := context.WithCancel(context.WithValue(t.Context(), contextKey{}, "first"))
	left := make(chan []Result)
	go func() {
		results, _ := j.PutMany(leaving, []Item{{Key: "never"}})
		left <- results
	}()
	j.await(func() bool { return j.queued() == 1 })
	for _, key := range keys {
		j.callers.Go(func() {
			_, err := j.PutMany(t.Context(), itemsOf([]string{key}, 0))
			assert.NoError(t, err)
		})
	}
	j.await(func() bool { return j.queued() == 1+len(keys) })

	j.release <- struct{}{}
	j.await(func() bool { return j.held.Load() == maxLanes+1 })
	assert.Zero(t, j.queued(), "one pipeline took them all")
	leave()
	requireAll(t, Failed, <-left)
	close(j.release)
	j.callers.Wait()

	j.requireHits(keys...)
	requireAll(t, NotFound, j.do(Get("never")))
}

func TestSmallCallsDoNotWaitBehindLargeOnes(t *testing.T) {
	j := newJam(t, func(cmds []redis.Cmder) bool { return len(cmds) > 100 })
	j.fillLanes(keysOf("large:", 1000))

	_, err := j.GetMany(within(t, promptly), keysOf("small:", 16))
	require.NoError(t, err)
	close(j.release)
	j.callers.Wait()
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
