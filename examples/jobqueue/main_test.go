package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestTheServiceDoesItsJobsAndLeavesNoKey(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		var out strings.Builder
		require.NoError(t, run(t.Context(), &out, "redis://"+cluster.Addrs()[0], listener, 50))
		assert.Contains(t, out.String(), "50 jobs queued, 50 done\n")
		assert.Zero(t, rig.Client(t, cluster.Addrs()).DBSize(t.Context()).Val())
	})
}

func TestReadinessFollowsTheNodesAndTheShutdown(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		serving, stop := context.WithCancel(t.Context())
		handler := readiness(serving, rig.Open.On(t, cluster, nil).Client)
		expect := func(code int, text string) {
			t.Helper()
			w := httptest.NewRecorder()
			handler(w, httptest.NewRequest(http.MethodGet, "/readyz", nil))
			assert.Equal(t, code, w.Code)
			assert.Contains(t, w.Body.String(), text)
		}
		expect(http.StatusOK, "")
		require.NoError(t, cluster.Freeze(1))
		expect(http.StatusServiceUnavailable, cluster.Addrs()[1])
		require.NoError(t, cluster.Resume(1))
		expect(http.StatusOK, "")
		stop()
		expect(http.StatusServiceUnavailable, "shutting down")
	})
}

func TestAWorkerThatIsStoppedFinishesItsJobAndADeadOnesJobComesBack(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		q, ctx := newQueue(rig.Open.On(t, rig.Fake(t, 3), nil).Client, "q", time.Minute), t.Context()
		require.NoError(t, q.add(ctx, []job{{"1", "one"}, {"2", "two"}, {"1", "again"}}))
		stopping, stop := context.WithCancel(ctx)
		q.work(stopping, func(job) { stop() }, func(err error) { t.Error(err) })

		for _, step := range []struct {
			after time.Duration
			want  job
		}{{0, job{"2", "two"}}, {time.Minute - time.Second, job{}}, {time.Second, job{"2", "two"}}, {0, job{}}} {
			time.Sleep(step.after)
			got, _, err := q.take(ctx)
			require.NoError(t, err)
			assert.Equal(t, step.want, got)
		}
	})
}

func TestNoJobIsLostOrRepeatedWhileTheSlotMovesKeyByKey(t *testing.T) {
	cluster := rig.SharedReal(t)
	workWhileMoving(t, cluster, func(q *queue, move, to int) error {
		slot := redisbatch.Slot(q.keys[0])
		err := cluster.BeginMigration(slot, to)
		for i := range q.keys { // Each key takes its turn at going first.
			time.Sleep(5 * time.Millisecond)
			err = errors.Join(err, cluster.MigrateKeys(q.keys[(move+i)%len(q.keys)]))
		}
		return errors.Join(err, cluster.MoveSlot(slot, to))
	})
	assert.Positive(t, cluster.ErrorCount(0, "TRYAGAIN")+cluster.ErrorCount(1, "TRYAGAIN")+cluster.ErrorCount(2, "TRYAGAIN"))
}

func TestNoJobIsLostOrRepeatedWhileTheSlotMovesAtomically(t *testing.T) {
	cluster := rig.SharedReal(t)
	if !cluster.SupportsAtomicMigration() {
		t.Skip("the server has no atomic slot migration")
	}
	workWhileMoving(t, cluster, func(q *queue, _, to int) error { return cluster.MoveSlotAtomically(redisbatch.Slot(q.keys[0]), to) })
}

// workWhileMoving adds and does jobs without a rest, while the queue's slot moves six
// times. No lease can end meanwhile, so every job must be done exactly once.
func workWhileMoving(t *testing.T, cluster *realcluster.Cluster, move func(q *queue, move, to int) error) {
	q := newQueue(rig.Open.On(t, cluster, nil).Client, "q", time.Hour)
	var (
		seen        sync.Map
		added, done atomic.Int64
		moved       atomic.Bool
		running     sync.WaitGroup
	)
	ctx, stop := context.WithCancel(t.Context())
	defer running.Wait()
	defer stop()
	for range 4 {
		running.Go(func() {
			q.work(ctx, func(j job) {
				_, repeated := seen.LoadOrStore(j.id, true)
				assert.False(t, repeated, j.id)
				assert.Equal(t, "payload "+j.id, j.payload)
				done.Add(1)
			}, func(err error) { t.Error(err) })
		})
	}
	adding := make(chan struct{})
	running.Go(func() {
		defer close(adding)
		for ; !moved.Load() && ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
			jobs := make([]job, 3)
			for i := range jobs {
				id := strconv.FormatInt(added.Add(1), 10)
				jobs[i] = job{id, fmt.Sprint("payload ", id)}
			}
			assert.NoError(t, q.add(t.Context(), jobs))
		}
	})
	for i := range 6 {
		before := done.Load()
		require.True(t, rig.Eventually(func() bool { return done.Load() > before+10 }))
		require.NoError(t, move(q, i, (cluster.NodeOf(q.keys[0])+1)%3))
	}
	moved.Store(true)
	<-adding
	require.True(t, rig.Eventually(func() bool { return done.Load() >= added.Load() }), "%d jobs were added", added.Load())
	stop()
	running.Wait()
	assert.Equal(t, added.Load(), done.Load())
	for node := range 3 {
		assert.Zero(t, cluster.Admin(node).DBSize(t.Context()).Val(), "no part of a job is left")
	}
	t.Logf("%d jobs", done.Load())
}
