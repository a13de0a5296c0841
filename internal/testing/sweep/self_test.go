package sweep

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// fairWeather is a scenario in which nothing should fail.
var fairWeather = scenario{
	seed: 1, distance: 10 * time.Millisecond, laterDistance: 10 * time.Millisecond, clients: 1,
	length: 2 * time.Second, rate: 200, load: 0.1, deadline: 200 * time.Millisecond, keys: 1, size: 20,
}

// A spoiled is the reference with every so many calls failed on purpose.
type spoiled struct {
	client
	every int
	err   error
	calls chan int // holds the count so far
}

func spoil(every int, err error) func(*world) client {
	return func(w *world) client {
		s := spoiled{newPlain(w), every, err, make(chan int, 1)}
		s.calls <- 0
		return s
	}
}

func (s spoiled) do(ctx context.Context, c call) error {
	n := <-s.calls + 1
	s.calls <- n
	if n%s.every == 0 {
		return s.err
	}
	return s.client.do(ctx, c)
}

func TestTheVerdictCatches(t *testing.T) {
	overload := fairWeather
	overload.load, overload.rate = 2, 400
	require.True(t, overload.goodputIsAttainable())
	for name, c := range map[string]struct {
		scenario scenario
		client   func(*world) client
		fault    string
	}{
		"2% shed":                {fairWeather, spoil(50, redisbatch.ErrShed), "worse by"},
		"a healthy node skipped": {fairWeather, spoil(50, redisbatch.ErrSkipped), "worse by"},
		"one wrong value":        {fairWeather, spoil(300, errWrongValue), "wrong value"},
		"a collapse":             {overload, newPlain, "goodput 0%"},
	} {
		t.Run(name, func(t *testing.T) {
			faults := compare(t, c.scenario, c.client).faults()
			require.Len(t, faults, 1)
			assert.Contains(t, faults[0], c.fault)
		})
	}
}

// Chance must not decide a verdict, so other jitter alone stays within the tolerance.
func TestTheReferenceIsNoWorseThanItself(t *testing.T) {
	for seed := *first; seed < *first+*scenarios/4; seed++ {
		if s := draw(seed); s.jitter > 0 {
			c := comparison{scenario: s, calls: s.schedule(), ours: run(t, s, seed+1, newPlain), reference: run(t, s, seed, newPlain)}
			assert.LessOrEqual(t, float64(c.excess()), tolerance*float64(len(c.calls)), c.String())
		}
	}
}

func TestTheReferenceConnectsSoonerThanGoRedis(t *testing.T) {
	s := fairWeather
	s.load = 1e-9
	rig.Bubble(t, func(t *testing.T) {
		w := &world{scenario: s, t: t, cluster: startCluster(t, s.size)}
		w.net = newNetwork(w.cluster, 1)
		w.lay()

		start := time.Now()
		rdb := rig.Client(t, w.cluster.addrs[:1], rig.Via(w.net.Dial), func(o *redis.ClusterOptions) { o.Protocol, o.MaintNotificationsConfig = 3, nil })
		require.NoError(t, rdb.Get(t.Context(), keysOn[1][0]).Err())
		theirs := time.Since(start)

		start = time.Now()
		reference := newPlain(w)
		defer reference.close()
		require.NoError(t, reference.do(t.Context(), call{keys: [nodes]int{1: 1}}))
		assert.Equal(t, int(theirs/s.distance)-2, int(time.Since(start)/s.distance), "go-redis also asks for COMMAND, and for the slots by themselves")
	})
}
