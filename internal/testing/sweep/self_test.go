package sweep

import (
	"context"
	"testing"
	"time"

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
		"2% shed":                {fairWeather, spoil(50, redisbatch.ErrShed), "over 1%"},
		"a healthy node skipped": {fairWeather, spoil(50, redisbatch.ErrSkipped), "over 1%"},
		"one wrong value":        {fairWeather, spoil(300, errWrongValue), "wrong value"},
		"a collapse":             {overload, newPlain, "low goodput"},
	} {
		t.Run(name, func(t *testing.T) {
			var sum tally
			sum.add(compare(t, c.scenario, c.client))
			faults := sum.faults(true)
			require.Len(t, faults, 1)
			assert.Contains(t, faults[0], c.fault)
		})
	}
}

// Chance must not decide a verdict, so other jitter alone stays within 1%.
func TestTheReferenceIsNoWorseThanItself(t *testing.T) {
	for seed := *first; seed < *first+*scenarios/4; seed++ {
		if s := draw(seed); s.jitter > 0 {
			c := comparison{scenario: s, calls: s.schedule(), ours: run(t, s, seed+1, newPlain), reference: run(t, s, seed, newPlain)}
			assert.LessOrEqual(t, c.worseBy(), 0.01, c.String())
		}
	}
}

func TestTheReferenceLogsInWithOneRoundTripAndOutlivesAReset(t *testing.T) {
	s := fairWeather
	s.load = 1e-9
	rig.Bubble(t, func(t *testing.T) {
		w := &world{scenario: s, t: t, cluster: startCluster(t, s.size)}
		w.net = newNetwork(w.cluster, 1)
		w.lay()
		reference := newPlain(w)
		defer reference.close()
		read, start := call{keys: [nodes]int{1}}, time.Now()
		require.NoError(t, reference.do(t.Context(), read))
		assert.Equal(t, 3, int(time.Since(start)/s.distance), "the dial, the login and the read")

		w.net.ForgetAndReset(w.cluster.addrs[0])
		require.NoError(t, reference.do(t.Context(), read))
		w.net.ForgetAndReset(w.cluster.addrs[0])
		write := call{keys: read.keys, write: true}
		require.ErrorIs(t, reference.do(t.Context(), write), errBroken)
		require.NoError(t, reference.do(t.Context(), write))
	})
}
